"""The records of csrc/recurrence.h."""

from struct import Struct

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Delta
from engine.kernels.interface.recurrence import L2_EPS
from engine.kernels.native.records import NORM, VIEW, Recorder, address, norm_fields, require

GATE = 7, Struct(f"q{VIEW * 4}2q")
DELTA = 8, Struct(f"q{VIEW * 5}{NORM}13qd")


class NativeRecurrence(Recorder):
    def gate(self, x: Tensor, gates: Tensor, residual: Tensor | None = None) -> Tensor:
        tokens, width = x.shape
        require(gates.shape[1] in (1, width), "one gate for a token, or one for each value")
        fields = (
            *self._view(x, tokens, width),
            *self._view(gates, tokens, gates.shape[1]),
            *self._view(residual, tokens, width),
            *(width, gates.shape[1]),
        )
        return self._run(GATE, tokens, width, fields, None)

    def delta(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: Delta, batch: Batch
    ) -> Tensor:
        tokens, head, heads = self._tokens(batch), layer.head, layer.value_heads
        channels, width = sum(layer.widths), layer.widths[2]
        require(layer.key_heads % batch.cache.shape[1] == 0, "as many key heads for each KV head")
        require(layer.slot >= 0, "a layer that the state holds")
        require(layer.convolution.shape == (head.taps, channels), "a weight per tap and channel")
        require(layer.rate.shape == layer.step_bias.shape == (heads,), "a decay per value head")
        fields = (
            *self._view(qkv, tokens, channels),
            *self._view(z, tokens, width),
            *self._view(b, tokens, heads),
            *self._view(a, tokens, heads),
            *norm_fields(layer.norm, head.value_dim, head.value_dim),
            *map(address, (layer.convolution, layer.rate, layer.step_bias)),
            *(layer.slot, layer.key_heads, head.values, head.key_dim, head.value_dim, head.taps),
            *(head.key_tail, head.value_tail, head.value_lines, head.lines, L2_EPS),
        )
        return self._run(DELTA, tokens, width, fields, layer, batch)
