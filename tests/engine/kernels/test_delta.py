"""The gated delta rule and the gate. The models' tests hold the reference to transformers."""

import pytest
import torch
from torch.testing import assert_close

from engine.kernels.interface import DeltaHead
from engine.kernels.reference import TorchKernels
from tests.support.delta_layers import DeltaLayers

LENGTH = 70  # more than one tile
HEADS = {
    "real": DeltaHead(key_dim=128, value_dim=128, values=2, taps=4),
    "odd": DeltaHead(key_dim=37, value_dim=21, values=3, taps=6),
    "no_tail": DeltaHead(key_dim=8, value_dim=40, values=1, taps=1),
}
every_head = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)


@every_head
def test_outputs_and_state_agree_with_the_reference(kernels, head):
    layers = DeltaLayers(head, LENGTH)
    expected = layers.start(TorchKernels()).step((0, 0, LENGTH))
    state = layers.state().view(torch.float32)
    assert_close(layers.start(kernels).step((0, 0, LENGTH)), expected, rtol=1e-3, atol=1e-4)
    assert_close(layers.state().view(torch.float32), state, rtol=1e-3, atol=1e-4)


@every_head
def test_no_bit_depends_on_chunks_company_or_threads(kernels, threaded, head):
    layers = DeltaLayers(head, LENGTH)
    whole, state = layers.start(kernels).step((0, 0, LENGTH)), layers.state()
    assert torch.equal(layers.start(threaded).in_pieces(1, 3, 4, 69, 70), whole)
    assert torch.equal(layers.state(), state)
    assert torch.equal(layers.start(kernels, block_size=512).in_pieces(33, 70), whole)


def test_a_rank_holds_the_bytes_that_one_rank_has_for_its_kv_head(kernels):
    layers = DeltaLayers(HEADS["odd"], 9)
    whole, state = layers.start(kernels).step((0, 0, 9)), layers.state()
    for rank in range(2):
        part = layers.start(kernels, rank=rank, ranks=2).step((0, 0, 9))
        assert torch.equal(part, whole.chunk(2, -1)[rank])
        assert torch.equal(layers.state()[:, 0], state[:, rank])


def test_a_sequence_s_first_token_defines_all_bytes_of_its_blocks_and_no_others(kernels):
    layers = DeltaLayers(HEADS["odd"], 9)
    layers.start(kernels).step((0, 0, 1))
    state = layers.state()
    assert (layers.state(1) == 255).all()
    assert (layers.data[0] == 255).all()
    layers.data.random_()
    layers.step((0, 0, 1))
    assert torch.equal(layers.state(), state)


def test_extreme_gates_keep_or_forget_everything(kernels):
    layers = DeltaLayers(HEADS["odd"], 9)
    layers.inputs[:, :, -2 * layers.widths[-1] :] *= 1e4
    expected = layers.start(TorchKernels()).step((0, 0, 9))
    assert_close(layers.start(kernels).step((0, 0, 9)), expected, rtol=1e-3, atol=1e-4)


def test_a_replay_advances_the_state_once(kernels):
    layers = DeltaLayers(HEADS["odd"], 1)
    table = kernels.pack(layers.inputs[0])

    def forward(batch):
        y = layers.apply(kernels.embed(batch, table), layers.layers[0], batch)
        return kernels.gate(y, y[:, :1], residual=y)

    results = []
    for run in (forward, kernels.capture(forward, 8)):
        layers.start(kernels)
        steps = [[(0, 0, 3)], [(1, 0, 2), (0, 3, 4)]]
        results.append([*(run(layers.batch(*spans)).clone() for spans in steps), layers.data])
    assert all(map(torch.equal, *results))


def test_a_wrong_state_is_an_error(kernels):
    layers = DeltaLayers(HEADS["no_tail"], 2).start(kernels)
    for block in (-1, len(layers.data)):
        layers.blocks[0, -1] = block
        with pytest.raises(ValueError, match="not in the cache"):
            layers.step((0, 0, 2))
    layers.blocks = layers.blocks[:, :-1]
    with pytest.raises(ValueError, match="too few blocks"):
        layers.step((0, 0, 2))


@pytest.mark.parametrize("gates_width", [1, 37])
def test_a_gate_weighs_each_value_or_each_token(threaded, gates_width):
    x, gates, residual = (5 * torch.randn(70, 74 + gates_width)).split([37, gates_width, 37], 1)
    for kernels in (threaded, TorchKernels()):
        assert_close(kernels.gate(x, gates), x / (1 + (-gates).exp()))
        assert_close(kernels.gate(x, gates, residual), residual + x / (1 + (-gates).exp()))
    with pytest.raises(ValueError, match="one gate for a token"):
        threaded.gate(x, x[:, :2])
