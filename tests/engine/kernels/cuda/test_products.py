"""Embedding, norms, matmuls and experts against the torch reference, at sizes that fit no tile."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.kernels.batch import Batch
from engine.kernels.cuda.batch import to_device
from engine.kernels.cuda.experts import route
from engine.kernels.cuda.matmul import multiply
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import Tile
from engine.kernels.cuda.tiles import parts as parts_of
from engine.kernels.interface import Norm, Routing
from engine.kernels.reference import TorchKernels
from engine.kernels.reference.products import _route
from engine.plan import Row
from tests.support.parts import SCHEMES, random_order, random_part

ROUTINGS = {
    "softmax": (12, Routing(top_k=3, normalize=True)),
    "best of a group": (20, Routing(top_k=3, groups=4, top_groups=2, scale=16.0)),
    "sigmoid, two of a group": (
        24,
        Routing(top_k=4, scoring="sigmoid", groups=3, top_groups=2, group_top=2, normalize=True),
    ),
}


def weights(outputs, inputs):
    return torch.randn(outputs, inputs) * inputs**-0.5


def assert_agree(device, compute, invariant=False):
    """`compute` gets a kernel set, and a function that puts a tensor where that set needs it."""
    result = compute(TritonKernels(device, invariant), lambda tensor: tensor.to(device))
    expected = compute(TorchKernels(), lambda tensor: tensor)
    torch.testing.assert_close(result.float().cpu(), expected, rtol=0.02, atol=0.03)
    assert (result.cpu() - expected).abs().mean() < 0.005


@pytest.mark.parametrize("first", [0, 7])
def test_embedding_gives_the_held_rows_and_zeros_for_others(device, first):
    table, kernels, reference = torch.randn(20, 1100), TritonKernels(device), TorchKernels()
    row = Row([0, 6, 7, 19, 26, 27], 0, [bytes(4)], 0)
    batch = Batch.of([row], torch.empty(1, 1, 1, 1, 8, 1, device=device))
    result = kernels.embed_share(to_device(batch), kernels.pack(table), 1.5, first)
    assert torch.equal(
        result.cpu(), reference.embed_share(batch, reference.pack(table), 1.5, first)
    )


@pytest.mark.parametrize("width", [24, 5000])
@pytest.mark.parametrize("added", [False, True])
def test_norm_agrees_on_column_slices(device, width, added):
    both, weight = torch.randn(5, 2 * width + 1), torch.rand(width) + 0.5

    def compute(kernels, put):
        x, residual = put(both)[:, 1:].chunk(2, 1)
        return kernels.rms_norm(x, Norm(put(weight), 0.1), residual=residual if added else None)

    assert_agree(device, compute)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh", "clamped_swiglu"])
def test_linear_agrees(device, activation, invariant):
    x, parts, weight = torch.randn(67, 100), [weights(35, 100), weights(35, 100)], torch.rand(100)
    bias, residual = torch.randn(70), torch.randn(67, 70)
    if activation:
        bias, residual = bias / 4, None
    if activation == "clamped_swiglu":
        bias[[0, 35, 36]] = torch.tensor([9.0, 9.0, -9.0])  # past the clamps

    def compute(kernels, put):
        matrix = kernels.pack(*parts, bias=bias, activation=activation)
        added = None if residual is None else put(residual)
        return kernels.linear(put(x), matrix, norm=Norm(put(weight), 1e-6), residual=added)

    assert_agree(device, compute, invariant)


def test_with_batch_invariance_a_product_ignores_the_other_rows(device):
    kernels, x = TritonKernels(device, batch_invariant=True), torch.randn(600, 200).to(device)
    matrix = kernels.pack(weights(70, 200))
    whole = kernels.linear(x, matrix)  # more than one band of row tiles
    torch.testing.assert_close(whole, x @ matrix.data[0].float().T, rtol=0, atol=0.02)
    for rows in (slice(599, 600), slice(61, 70)):
        assert torch.equal(kernels.linear(x[rows], matrix), whole[rows])


@pytest.mark.parametrize("scheme", [None, "int4 with zeros"])
def test_a_narrow_matrix_gives_the_same_bits_whether_or_not_its_parts_are_split(device, scheme):
    part = random_part(SCHEMES[scheme], 20, 1700) if scheme else weights(20, 1700)
    x, bias, residual = torch.randn(5, 1700).bfloat16(), torch.randn(20), torch.randn(5, 20)
    matrix = TritonKernels(device).pack(part, bias=bias)
    assert parts_of(matrix) == 3
    whole, split = (
        multiply(x.to(device), matrix, out, tile, residual=residual.to(device)).cpu()
        for out, tile in zip(
            torch.empty(2, 5, 20, device=device),
            (Tile(16, 32, 4, 2, 256), Tile(16, 16, 4, 2, 256, split=True)),
            strict=True,
        )
    )
    assert torch.equal(whole, split)
    expected = x.float() @ (part.widen() if scheme else part).bfloat16().float().T
    torch.testing.assert_close(whole, expected + bias + residual, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("tokens", "rest"), [(1, 8), (40, 0), (130, 3)])
def test_products_per_head_agree_and_carry_the_rest_over(device, tokens, rest):
    x, stack = torch.randn(tokens, 3 * (20 + rest)), [[weights(20, 70).T] for _ in range(3)]
    assert_agree(
        device, lambda kernels, put: kernels.linear_heads(put(x), kernels.pack_stack(stack, 3))
    )


@pytest.mark.parametrize(("experts", "routing"), ROUTINGS.values(), ids=ROUTINGS)
def test_routing_chooses_the_reference_s_experts_even_in_ties(device, experts, routing):
    logits = torch.cat([torch.randn(6, experts), torch.zeros(1, experts)])
    logits[0] = logits[0].round()
    placed = routing
    if routing.scoring == "sigmoid":
        routing = replace(routing, bias=torch.randint(-1, 2, (experts,)) / 4)
        placed = replace(routing, bias=routing.bias.to(device))
    chosen, shares = _route(logits, routing)
    ranks = torch.full(logits.shape, -1).scatter(
        1, chosen, torch.arange(routing.top_k).repeat(7, 1)
    )
    result = route(logits.to(device), placed, experts)
    assert result[0].T.tolist() == ranks.tolist()
    torch.testing.assert_close(result[1].cpu(), shares)


def mixture(experts, routing, x, logits):
    gate_up = [[weights(40, 72), weights(40, 72)] for _ in range(experts)]
    down = [[weights(72, 40)] for _ in range(experts)]

    def compute(kernels, put):
        first = kernels.pack_stack(gate_up, experts, activation="silu")
        second = kernels.pack_stack(down, experts)
        return kernels.experts(put(x), put(logits), routing, first, second, residual=put(x))

    return compute


@pytest.mark.parametrize(("tokens", "experts"), [(1, 12), (40, 12), (70, 3)])
def test_experts_agree_when_one_is_crowded_and_one_is_idle(device, tokens, experts):
    logits = torch.randn(tokens, experts)
    logits[:, 0], logits[:, 2] = -9, 4
    assert_agree(device, mixture(experts, Routing(top_k=2), torch.randn(tokens, 72), logits))


def test_stacks_that_hold_only_some_experts_add_only_those(device):
    x, logits = torch.randn(6, 72), torch.randn(6, 7)
    assert_agree(device, mixture(3, Routing(top_k=2, first=2, normalize=True), x, logits))


def test_a_token_of_nans_harms_no_other(device):
    x, logits = torch.randn(3, 72), torch.randn(3, 5)
    compute, kernels = mixture(5, Routing(top_k=2), x, logits), TritonKernels(device)
    clean = compute(kernels, lambda tensor: tensor.to(device))
    x[1] = logits[1] = np.nan
    assert torch.equal(compute(kernels, lambda tensor: tensor.to(device))[::2], clean[::2])


def test_int8_rounds_float_weights_as_the_reference_does(device):
    x, parts = torch.randn(3, 100), [weights(35, 100), weights(5, 100)]
    assert TritonKernels(device).pack(*parts, quantization="int8").nbytes == 40 * (100 + 4)
    assert_agree(device, lambda k, put: k.linear(put(x), k.pack(*parts, quantization="int8")))


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_quantized_weights_are_decoded_exactly(device, scheme):
    part, kernels = random_part(scheme, 35, 170, random_order(170)), TritonKernels(device)
    matrix, expected = kernels.pack(part, quantization="int8"), part.widen()
    row = Row(list(range(35)), 0, [bytes(4)], 0)
    batch = to_device(Batch.of([row], torch.empty(1, 1, 1, 1, 64, 1, device=device)))
    assert torch.equal(kernels.embed(batch, matrix).cpu(), expected)
    for inputs in (slice(0, 170, 3), slice(161, 170)):  # the tiles of prefill and of decode
        product = kernels.linear(torch.eye(170, device=device)[inputs], matrix)
        assert torch.equal(product.cpu(), expected.T[inputs].bfloat16().float())


@pytest.mark.parametrize("name", ["fp8 blocks", "mxfp4", "int4 with zeros"])
def test_quantized_experts_with_biases_agree_and_ignore_the_batch(device, name):
    orders, scheme = [random_order(72) for _ in range(3)], SCHEMES[name]
    gate_ups = [[random_part(scheme, 40, 72, order) for _ in range(2)] for order in orders]
    downs = [[random_part(scheme, 24, 40)] for _ in range(3)]
    x, logits, bias = torch.randn(5, 72) / 2, torch.randn(5, 3), torch.randn(3, 104) / 2

    def compute(kernels, put, rows=slice(None)):
        first = kernels.pack_stack(gate_ups, 3, bias=bias[:, :80], activation="clamped_swiglu")
        second = kernels.pack_stack(downs, 3, bias=bias[:, 80:])
        return kernels.experts(put(x[rows]), put(logits[rows]), Routing(top_k=2), first, second)

    assert_agree(device, compute)
    kernels, put = TritonKernels(device, batch_invariant=True), lambda tensor: tensor.to(device)
    assert torch.equal(compute(kernels, put, slice(3, 4)), compute(kernels, put)[3:4])
