"""The records of csrc/attention.h."""

from struct import Struct

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Attention
from engine.kernels.native.records import NORM, VIEW, Recorder, address, norm_fields, require

ATTENTION = 4, Struct(f"q{VIEW * 4}{NORM * 2}10qd")


class NativeAttention(Recorder):
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor | None, layer: Attention, batch: Batch
    ) -> Tensor:
        _, kv_heads, layers, planes, _, width = batch.cache.shape
        tokens, heads, value_width = self._tokens(batch), q.shape[1] // width, layer.latent or width
        rope = layer.rope
        positions, pairs = rope.cos.shape
        require(heads > 0 and heads % kv_heads == 0, "as many query heads for each KV head")
        require(planes == (1 if v is None else 2), "values just where the cache has their plane")
        require(0 <= layer.slot < layers and layer.group >= 0, "a layer that the cache holds")
        require(max(2 * pairs, value_width) <= width, "a rope and a latent that fit a head")
        require(rope.sin.shape == rope.cos.shape, "cos and sin of one shape")
        require(layer.scale > 0 and (layer.window or 0) >= 0, "a positive scale and window")
        fields = (
            *self._view(q, tokens, heads * width),
            *self._view(k, tokens, kv_heads * width),
            *self._view(v, tokens, kv_heads * width),
            *norm_fields(layer.q_norm, 1, width),
            *norm_fields(layer.k_norm, 1, width),
            *(address(rope.cos), address(rope.sin), positions, pairs, rope.interleaved),
            *(heads, value_width, layer.group, layer.slot, layer.window or 0, layer.scale),
        )
        return self._run(ATTENTION, tokens, heads * value_width, fields, layer, batch)
