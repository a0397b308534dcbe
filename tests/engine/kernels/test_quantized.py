"""Weights that stay as a checkpoint quantized them, on the native sets and in the reference."""

from dataclasses import replace

import pytest
import torch

from engine.kernels import packing, weights
from engine.kernels.batch import Batch
from engine.kernels.interface import Norm, Routing
from engine.kernels.library import Library
from engine.kernels.native import NativeKernels
from engine.kernels.reference import TorchKernels
from engine.kernels.weights import Scheme
from engine.plan import Row
from tests.support.parts import SCHEMES, part_of, random_order, random_part
from tests.support.runners import BF16_SETS

REFERENCE = TorchKernels()
every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def assert_near(result, expected, tolerance):
    atol = tolerance * float(expected.abs().max())
    torch.testing.assert_close(result, expected, rtol=0, atol=atol)


def assert_agree(kernels, scheme, op):
    """Errors come only from rounding the activations: to int8, to bf16, or not at all."""
    tolerance = 3e-2 if scheme.bits == 4 else 2e-2 if kernels.name in BF16_SETS else 1e-5
    assert_near(op(kernels), op(REFERENCE), tolerance)


def whole_numbers(tokens, inputs):
    """Activations that neither bf16 nor int8 rounds."""
    x = torch.randint(-127, 128, (tokens, inputs)).float()
    x[:, ::16] = 127
    return x


def embed(kernels, matrix, tokens):
    cache = torch.zeros(1, 1, 1, 2, 128, 2, dtype=torch.bfloat16)
    return kernels.embed(Batch.of([Row(tokens, 0, [bytes(4)], 1)], cache), matrix)


@pytest.mark.parametrize(
    ("scheme", "codes", "scale", "zero", "expected"),
    [
        (SCHEMES["fp8 blocks"], [0x01, 0x38, 0xFE], 2, None, [2**-8, 2, -896]),
        (SCHEMES["mxfp4"], [1, 7, 13], 125, None, [0.125, 1.5, -0.75]),
        (SCHEMES["int4"], [0, 8, 15], 0.5, None, [-4, 0, 3.5]),
        (SCHEMES["int4 with zeros"], [0, 8, 15], 2, 3, [-6, 10, 24]),
        (SCHEMES["int8"], [0, 128, 255], 1, None, [-128, 0, 127]),
    ],
)
def test_codes_stand_for_what_their_formats_define(scheme, codes, scale, zero, expected):
    zeros = None if zero is None else torch.tensor([[zero]], dtype=torch.uint8)
    codes = torch.tensor([[*codes, 1]], dtype=torch.uint8)
    scales, order = torch.tensor([[scale]], dtype=scheme.scale_type), torch.tensor([2, 1, 0, -1])
    assert part_of(scheme, codes, scales, zeros, order).widen().tolist() == [expected[::-1]]


@every_scheme
@pytest.mark.parametrize("ordered", [False, True])
def test_embedding_gives_back_every_weight_exactly(kernels, scheme, ordered):
    part = random_part(scheme, 70, 333, random_order(333) if ordered else None)
    for k in (kernels, REFERENCE):
        assert torch.equal(embed(k, k.pack(part), list(range(70))), part.widen())


def test_subnormal_float16_scales_keep_their_value(kernels):
    scales = torch.tensor([[2**-24], [-(2**-15)], [2**-14]], dtype=torch.float16)
    part = part_of(SCHEMES["int8"], torch.full((3, 1), 129, dtype=torch.uint8), scales)
    assert torch.equal(embed(kernels, kernels.pack(part), [0, 1, 2]), scales.float())


@every_scheme
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 129, 5), (4, 256, 32), (31, 333, 37)])
def test_a_product_is_that_of_the_widened_weights(kernels, scheme, shape, monkeypatch):
    for module in (packing, weights):
        monkeypatch.setattr(module, "PIECE", 1)  # so that these small parts come in pieces too
    tokens, inputs, outputs = shape
    x, parts = whole_numbers(tokens, inputs), [random_part(scheme, outputs, inputs) for _ in "qkv"]
    expected = x @ torch.cat([part.widen() for part in parts]).T
    for k in (kernels, REFERENCE):
        assert_near(k.linear(x, k.pack(*parts, quantization="int8")), expected, 1e-5)


@pytest.mark.parametrize("name_of_scheme", ["mxfp4", "int4", "int4 with zeros"])
@pytest.mark.parametrize("vnni", [False, True])
def test_the_largest_sums_of_four_bits_do_not_overflow(name, name_of_scheme, vnni):
    kernels = NativeKernels(Library(name, 1, vnni=vnni))
    scheme = replace(SCHEMES[name_of_scheme], group=None, scale_type=torch.float32)
    codes = torch.arange(16, dtype=torch.uint8)[:, None]
    zeros = 15 - codes if scheme.zeros else None
    part = part_of(scheme, codes.expand(16, 256), torch.ones(16, 1), zeros)
    x = torch.tensor([[127.0], [-127.0], [0.0]]).repeat(1, 256)
    assert torch.equal(kernels.linear(x, kernels.pack(part)), x @ part.widen().T)


@every_scheme
def test_an_ordered_gate_agrees_with_the_reference(kernels, scheme):
    order, x, bias = random_order(200), torch.randn(9, 200), torch.randn(82)
    parts = [random_part(scheme, 41, 200, order) for _ in range(2)]
    norm, residual = Norm(torch.randn(200), 1e-2), torch.randn(9, 41)

    def op(k):
        matrix = k.pack(*parts, bias=bias, activation="silu")
        return k.linear(x, matrix, norm=norm, residual=residual)

    assert_agree(kernels, scheme, op)


@every_scheme
def test_each_head_has_its_own_order_and_bias(kernels, scheme):
    heads = [[random_part(scheme, 37, 50, random_order(50))] for _ in range(3)]
    x, bias = torch.randn(7, 3 * 56), torch.randn(3, 37)
    assert_agree(kernels, scheme, lambda k: k.linear_heads(x, k.pack_stack(heads, 3, bias=bias)))


@every_scheme
def test_experts_agree_and_ignore_the_batch(kernels, scheme):
    gate_ups = [[random_part(scheme, 48, 72) for _ in range(2)] for _ in range(5)]
    downs = [[random_part(scheme, 72, 48, random_order(48))] for _ in range(5)]

    def op(k, x):
        gate_up, down = k.pack_stack(gate_ups, 5, activation="silu"), k.pack_stack(downs, 5)
        return k.experts(x[:, :72], x[:, 72:], Routing(top_k=2), gate_up, down)

    x = torch.randn(40, 77)
    assert_agree(kernels, scheme, lambda k: op(k, x))
    assert torch.equal(op(kernels, x[7:8]), op(kernels, x)[7:8])


@every_scheme
def test_a_row_ignores_its_batch_the_threads_and_vnni(name, kernels, threaded, scheme):
    part, x = random_part(scheme, 40, 2100), torch.randn(150, 2100)
    matrix, plain = kernels.pack(part), NativeKernels(Library(name, 1, vnni=False))
    whole = kernels.linear(x, matrix)
    for other in (threaded, plain):
        assert torch.equal(other.linear(x, matrix), whole)
    for size in [*range(1, 17), 25]:
        assert torch.equal(kernels.linear(x[-size:], matrix), whole[-size:])


def test_rounded_activations_cost_little_beside_four_bit_weights(kernels):
    """Rounding weights to four bits changes a product by about a tenth."""
    part, x = random_part(SCHEMES["int4"], 64, 1024), torch.randn(8, 1024)
    x[:, 5] = 50  # an outlier
    expected = x @ part.widen().T
    assert (kernels.linear(x, kernels.pack(part)) - expected).norm() < 0.02 * expected.norm()


@every_scheme
def test_a_scheme_foretells_the_packed_size(kernels, scheme):
    part = random_part(scheme, 96, 2880)
    for k in (kernels, REFERENCE):
        assert k.pack(part).nbytes == scheme.nbytes(96, 2880)


def test_parts_that_no_kernel_can_join_are_refused(kernels):
    fp8, int4 = (random_part(SCHEMES[name], 8, 32) for name in ("fp8 rows", "int4"))
    ordered = [random_part(int4.scheme, 8, 32, random_order(32)) for _ in range(2)]
    for parts in [(fp8, int4), (fp8, torch.ones(8, 32)), ordered]:
        with pytest.raises(ValueError, match="quantized alike, and in one order"):
            kernels.pack(*parts)
    with pytest.raises(ValueError, match="stack must be alike"):
        kernels.pack_stack([[fp8], [int4]], 2)
    with pytest.raises(ValueError, match="each of the 32 inputs once"):
        kernels.pack(replace(int4, order=torch.arange(1, 33)))
    with pytest.raises(ValueError, match="multiple of 16"):
        Scheme("int4", 24, torch.float16)
