import pytest
import torch

from engine.kernels.batch import Batch
from engine.kernels.interface import Norm, Routing
from engine.kernels.library import Library
from engine.kernels.native import NativeKernels
from engine.kernels.reference import TorchKernels
from engine.plan import Row
from tests.support.runners import BF16_SETS

REFERENCE = TorchKernels()
both_precisions = pytest.mark.parametrize("quantization", [None, "int8"])


def assert_agree(kernels, op, quantization=None):
    """Errors come only from rounding the activations: to int8, to bf16, or not at all."""
    tolerance = 3e-2 if quantization else 1e-2 if kernels.name in BF16_SETS else 1e-5
    expected = op(REFERENCE)
    atol = tolerance * float(expected.abs().max())
    torch.testing.assert_close(op(kernels), expected, rtol=0, atol=atol)


def weight(outputs, inputs):
    return torch.randn(outputs, inputs) / inputs**0.5


@both_precisions
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 7, 5), (13, 65, 33), (5, 576, 96), (99, 3001, 70)]
)
def test_linear_agrees_with_the_reference(kernels, shape, quantization):
    tokens, inputs, outputs = shape
    x = torch.randn(tokens, inputs + 3)[:, 3:]
    parts = weight(outputs, inputs), weight(inputs, 3).T, weight(outputs, inputs).bfloat16()
    bias, residual = torch.randn(2 * outputs + 3), torch.randn(tokens, 2 * outputs + 3)
    norm = Norm(torch.randn(inputs), 1e-2)

    def op(k):
        matrix = k.pack(*parts, bias=bias, quantization=quantization)
        return k.linear(x, matrix, norm=norm, residual=residual)

    assert_agree(kernels, op, quantization)


@both_precisions
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("size", [1, 1000])
def test_a_gated_matrix_agrees_with_the_reference(kernels, activation, size, quantization):
    x, gate, up = torch.randn(14, 50) * size, weight(41, 50), weight(41, 50)

    def op(k):
        return k.linear(x, k.pack(gate, up, activation=activation, quantization=quantization))

    assert_agree(kernels, op, quantization)


@both_precisions
@pytest.mark.parametrize("rest", [0, 6])
def test_each_head_meets_its_own_matrix(kernels, rest, quantization):
    x, heads = torch.randn(15, 3 * (20 + rest)), [[weight(37, 20)] for _ in range(3)]

    def op(k):
        return k.linear_heads(x, k.pack_stack(heads, 3, quantization=quantization))

    assert_agree(kernels, op, quantization)


@both_precisions
def test_embedding_reads_the_rows_of_a_packed_matrix(kernels, quantization):
    table = weight(9000, 75)
    cache = torch.zeros(1, 1, 1, 2, 16, 2, dtype=torch.bfloat16)
    batch = Batch.of([Row([0, 8999, 31, 32, 7777], 0, [bytes(4)], 1)], cache)
    rows = [
        k.embed(batch, k.pack(table, quantization=quantization), 3) for k in (kernels, REFERENCE)
    ]
    assert torch.equal(*rows)
    torch.testing.assert_close(rows[0], table[batch.tokens] * 3, rtol=0, atol=0.01)


def rows_of(kernels, matrix):
    cache = torch.zeros(1, 1, 1, 2, 128, 2, dtype=torch.bfloat16)
    batch = Batch.of([Row(list(range(matrix.outputs)), 0, [bytes(4)], 1)], cache)
    return kernels.embed(batch, matrix)


def test_bf16_weights_of_any_size_are_held_exactly(kernels):
    """Twelve bits hold a window of 16 exponents, so some weights lie just outside each window."""
    exponents = torch.arange(-124, 128, 9).repeat_interleave(256)[None, :-3]
    spread = torch.randint(16, (96, exponents.shape[1]))
    spread[32:64] += torch.rand(spread[:32].shape) < 0.01
    values = (1 + torch.randint(128, spread.shape) / 128) * torch.randn(spread.shape).sign()
    table = (values * 2.0 ** (exponents + 8 - spread).clamp(-126, 127)).bfloat16()
    table[64:][torch.rand(table[64:].shape) < 0.002] = 0
    table[70, 5], table[71, -1] = torch.inf, -torch.inf
    assert torch.equal(rows_of(kernels, kernels.pack(table)), table.float())


@pytest.mark.parametrize("tokens", [1, 12, 30, 50])
def test_a_product_meets_each_weight_exactly(kernels, tokens):
    w = weight(64, 1100).bfloat16()
    w[torch.rand(w.shape) < 0.004] *= 1e-9  # outside the window, in about two units of five
    matrix, x = kernels.pack(w), torch.eye(1100)
    assert torch.equal(
        torch.cat([kernels.linear(rows, matrix) for rows in x.split(tokens)]), w.T.float()
    )


def test_ordinary_weights_take_twelve_bits_where_the_set_compresses(name, kernels):
    first, second = (kernels.pack(weight(64, 2048)) for _ in range(2))
    bits = 12.05 if name in BF16_SETS else 16
    assert 8 * first.nbytes / (64 * 2048) == pytest.approx(bits, abs=0.1)
    assert second.data.data_ptr() == first.data.data_ptr() + first.data.nbytes


def test_rms_norm_agrees_with_torch(kernels):
    x, residual, scale = torch.randn(70, 83), torch.randn(70, 83), torch.randn(83)
    expected = residual + torch.nn.functional.rms_norm(x, [83], scale, 0.1)
    for k in (kernels, REFERENCE):
        torch.testing.assert_close(k.rms_norm(x, Norm(scale, 0.1), residual=residual), expected)


ROUTINGS = [
    Routing(top_k=2),
    Routing(top_k=3, normalize=True, scale=2.5),
    Routing(top_k=3, groups=4, top_groups=2),
    Routing(
        top_k=4,
        scoring="sigmoid",
        bias=torch.linspace(-0.8, 0.3, 20),
        groups=5,
        top_groups=2,
        group_top=2,
        normalize=True,
    ),
]


def mixture(routing, quantization):
    gate_ups = [(weight(24, 40), weight(24, 40)) for _ in range(20)]
    downs = [[weight(40, 24)] for _ in range(20)]

    def build(k):
        gate_up = k.pack_stack(gate_ups, 20, activation="silu", quantization=quantization)
        down = k.pack_stack(downs, 20, quantization=quantization)
        return lambda x: k.experts(x[:, :40], x[:, 40:], routing, gate_up, down, residual=x[:, :40])

    return build


@both_precisions
@pytest.mark.parametrize("routing", ROUTINGS)
def test_experts_agree_with_the_reference(kernels, routing, quantization):
    build, x = mixture(routing, quantization), torch.randn(50, 60)
    x[0, 40:] = 0  # a tie
    assert_agree(kernels, lambda k: build(k)(x), quantization)


@both_precisions
def test_biased_and_clamped_experts_are_gpt_oss_s(kernels, quantization):
    gate_ups = (weight(3 * 48, 40) * 4).bfloat16().float().view(3, 2, 24, 40)
    downs = weight(3 * 40, 24).bfloat16().float().view(3, 1, 40, 24)
    inner_bias, outer_bias = torch.randn(3, 48) * 3, torch.randn(3, 40) * 9
    x, logits = torch.randn(30, 40), torch.randn(30, 3)

    def op(k, quantization=quantization):
        named = {"activation": "clamped_swiglu", "quantization": quantization}
        gate_up = k.pack_stack(map(list, gate_ups), 3, bias=inner_bias, **named)
        down = k.pack_stack(map(list, downs), 3, bias=outer_bias, quantization=quantization)
        return k.experts(x, logits, Routing(top_k=3), gate_up, down)

    gate, up = (x @ gate_ups.flatten(1, 2).mT + inner_bias[:, None]).chunk(2, 2)
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    products = (gate * torch.sigmoid(1.702 * gate) * (up + 1)) @ downs[:, 0].mT
    expected = ((products + outer_bias[:, None]) * logits.softmax(1).T[..., None]).sum(0)
    torch.testing.assert_close(op(REFERENCE, None), expected, rtol=0, atol=1e-4)
    assert_agree(kernels, op, quantization)


def test_the_parts_from_stacks_with_some_of_the_experts_add_up_to_the_mixture(kernels):
    gate_ups = [[weight(24, 40), weight(24, 40)] for _ in range(7)]
    downs = [[weight(40, 24)] for _ in range(7)]
    x, logits = torch.randn(30, 40), torch.randn(30, 7)
    logits[:, 6] = -9  # No token goes to the last stack.

    def part(k, first, stop):
        gate_up = k.pack_stack(gate_ups[first:stop], stop - first, activation="silu")
        down = k.pack_stack(downs[first:stop], stop - first)
        return k.experts(x, logits, Routing(top_k=3, normalize=True, first=first), gate_up, down)

    for k in (kernels, REFERENCE):
        torch.testing.assert_close(part(k, 0, 2) + part(k, 2, 6), part(k, 0, 7))
        assert not part(k, 6, 7).any()


def assert_invariant(build, kernels, threaded, x):
    op = build(kernels)
    whole = op(x)
    assert torch.equal(build(threaded)(x), whole)
    for size in [*range(1, 14), 16, 25]:
        assert torch.equal(torch.cat([op(rows) for rows in x.split(size)]), whole)


@both_precisions
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_row_of_a_product_ignores_its_batch_and_the_threads(
    kernels, threaded, activation, quantization
):
    parts, norm = (weight(75, 2100), weight(75, 2100)), Norm(torch.randn(2100), 1e-5)

    def build(k):
        matrix = k.pack(*parts, activation=activation, quantization=quantization)
        return lambda x: k.linear(x, matrix, norm=norm)

    assert_invariant(build, kernels, threaded, torch.randn(170, 2100))


@both_precisions
def test_a_token_of_a_mixture_ignores_its_batch_and_the_threads(kernels, threaded, quantization):
    assert_invariant(mixture(ROUTINGS[-1], quantization), kernels, threaded, torch.randn(90, 60))


def test_a_token_of_nans_harms_no_other(kernels):
    op, x = mixture(ROUTINGS[-1], None)(kernels), torch.randn(9, 60)
    clean = op(x)
    x[0] = torch.nan
    assert torch.equal(op(x)[1:], clean[1:])


def test_int8_is_the_same_with_and_without_vnni(name, kernels):
    plain = NativeKernels(Library(name, 1, vnni=False))
    w, x = weight(70, 200).sign(), torch.randn(15, 200)
    x[0], x[1] = 0, w[0]  # the smallest scale, and the largest sums
    results = [k.linear(x, k.pack(w, quantization="int8")) for k in (kernels, plain)]
    assert torch.equal(*results)
    assert results[0][1, 0].item() == pytest.approx(200)
    assert not results[0][0].any()


def test_arguments_that_do_not_fit_are_refused(kernels):
    matrix = kernels.pack(weight(8, 6))
    for x in (torch.zeros(2, 7), torch.zeros(2, 6).double(), torch.zeros(6, 2).T):
        with pytest.raises(ValueError, match=r"expected float32 \[2, 6\]"):
            kernels.linear(x, matrix)
    with pytest.raises(ValueError, match="norm"):
        kernels.linear(torch.zeros(2, 6), matrix, norm=Norm(torch.ones(5), 0))
    with pytest.raises(ValueError, match="this set packed"):
        kernels.linear(torch.zeros(2, 6), REFERENCE.pack(weight(8, 6)))
    with pytest.raises(ValueError, match="does not fit 2 x 8 outputs"):
        kernels.pack_stack([[weight(8, 6)]] * 2, 2, bias=torch.zeros(8))
    with pytest.raises(ValueError, match="unknown quantization 'int4'"):
        kernels.pack(weight(8, 6), quantization="int4")
