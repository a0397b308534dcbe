"""The gated delta rule and the gate in Triton."""

import pytest
import torch
from torch.testing import assert_close

from engine.kernels.cuda.batch import to_device
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.interface import DeltaHead
from engine.kernels.reference import TorchKernels
from tests.support.delta_layers import DeltaLayers
from tests.support.devices import TINY, Rig
from tests.support.runners import errors


def test_any_chunks_give_the_same_bits_and_the_reference_s_state(device):
    head = DeltaHead(key_dim=12, value_dim=40, values=1, taps=4)
    layers, kernels = DeltaLayers(head, 10, key_heads=1, kv_heads=1), TritonKernels(device)
    expected = layers.start(TorchKernels()).step((0, 0, 10))
    expected_state = layers.state().view(torch.float32)
    whole, state = layers.start(kernels).step((0, 0, 10)), layers.state()
    assert_close(whole, expected, rtol=0.01, atol=1e-3)  # it is rounded to bf16
    assert_close(state.view(torch.float32), expected_state, rtol=1e-3, atol=1e-4)
    assert torch.equal(layers.start(kernels).in_pieces(8, 10), whole)
    assert torch.equal(layers.state(), state)


def test_heads_lie_where_the_reference_has_them(device):
    layers = DeltaLayers(DeltaHead(key_dim=36, value_dim=8, values=2, taps=2), 1)
    expected = layers.start(TorchKernels()).step((0, 0, 1))
    state = layers.state().view(torch.float32)
    assert_close(
        layers.start(TritonKernels(device)).step((0, 0, 1)), expected, rtol=0.01, atol=1e-3
    )
    assert_close(layers.state().view(torch.float32), state, rtol=1e-3, atol=1e-4)


def test_a_padding_row_touches_no_state(device):
    head = DeltaHead(key_dim=8, value_dim=8, values=1, taps=2)
    layers = DeltaLayers(head, 2, key_heads=1, kv_heads=1).start(TritonKernels(device))
    batch = to_device(layers.batch((0, 0, 1)), pad_to=2)
    assert layers.apply(layers.own_inputs[0], layers.layers[0], batch).isfinite().all()
    assert (layers.data[0] == 255).all()  # the block that a padding row names


def test_a_hybrid_model_gives_the_reference_s_logits_in_a_graph_with_padding(device):
    entries = TINY["qwen3"] | {
        "model_type": "qwen3_5_text",
        "num_key_value_heads": 1,
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }

    def run(rig):
        prompts = rig.run(rig.row(0, [5, 6, 7], logits=1), rig.row(2, [8]))
        graph = rig.run(rig.row(2, [9], 1), rig.row(1, [10]), rig.row(0, [11], 3))
        return torch.cat([prompts, graph]).cpu()

    assert errors(run(Rig(entries, device)), run(Rig(entries, None))).max() < 0.03


@pytest.mark.parametrize("gates_width", [1, 37])
def test_a_gate_weighs_each_value_or_each_token(device, gates_width):
    kernels, values = TritonKernels(device), torch.randn(5, 74 + gates_width, device=device)
    x, gates, residual = values.split([37, gates_width, 37], 1)
    assert_close(kernels.gate(x, gates, residual), residual + x * gates.sigmoid())
    assert_close(kernels.gate(x.bfloat16(), gates), (x.bfloat16() * gates.sigmoid()).bfloat16())
