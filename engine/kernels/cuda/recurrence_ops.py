"""Layers with a recurrent state, on a GPU."""

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.backend import TritonBackend
from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.delta import advance, clear_new_states, convolve
from engine.kernels.cuda.gates import gated_norm, sigmoid_gate
from engine.kernels.interface import Delta


class TritonRecurrence(TritonBackend):
    def gate(self, x: Tensor, gates: Tensor, residual: Tensor | None = None) -> Tensor:
        return sigmoid_gate(x, gates, residual)

    def delta(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: Delta, batch: Batch
    ) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        if layer.slot == 0:
            clear_new_states(batch)
        outputs = advance(convolve(qkv, layer, batch), b, a, layer, batch)
        return gated_norm(outputs, z, layer.norm)
