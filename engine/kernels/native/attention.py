"""The records of csrc/attention.h and csrc/sparse.h."""

from struct import Struct

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Attention, Rope
from engine.kernels.native.records import (
    NORM,
    VIEW,
    Fields,
    Recorder,
    address,
    norm_fields,
    require,
)
from kv_cache.layout import vector_bytes

ROPE, PLACE = "6q", "2q"
ATTENTION = 4, Struct(f"q{VIEW * 5}{NORM * 2}{ROPE}{PLACE}9qd")
SELECT = 6, Struct(f"q{VIEW * 4}{NORM}{ROPE}{PLACE}4q")


class NativeAttention(Recorder):
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        layer: Attention,
        batch: Batch,
        chosen: Tensor | None = None,
    ) -> Tensor:
        _, kv_heads, _, planes, _, _ = batch.cache.shape
        tokens, width = self._tokens(batch), k.shape[1] // kv_heads
        heads, value_width = q.shape[1] // width, layer.latent or width
        top_k, gains = 0 if chosen is None else chosen.shape[1], layer.query_gains
        rest = batch.row_bytes - vector_bytes(width, batch.fp8, latent=v is None)
        require(heads > 0 and heads % kv_heads == 0, "as many query heads for each KV head")
        require(planes == (1 if v is None else 2), "values just where the cache has their plane")
        require(rest == 0 or (rest > 0 and v is None), "heads as wide as the cache's")
        require(value_width == width or (v is None and value_width < width), "a latent in a head")
        if batch.fp8 and v is None:
            require(value_width < width and value_width % 4 == 0, "a latent of 4n values for fp8")
        require(layer.scale > 0 and (layer.window or 0) >= 0, "a positive scale and window")
        require(not top_k or (v is None and not layer.window), "chosen tokens only for full MLA")
        require(layer.sinks is None or layer.sinks.shape == (heads,), "a sink for each head")
        covered = gains is None or len(gains) * layer.gain_span >= len(layer.rope.cos)
        require(covered, "a gain for each position")
        fields = (
            *self._view(q, tokens, heads * width),
            *self._view(k, tokens, kv_heads * width),
            *self._view(v, tokens, kv_heads * width),
            *self._view(chosen, tokens, top_k),
            *norm_fields(layer.q_norm, 1, width),
            *norm_fields(layer.k_norm, 1, width),
            *_rope_fields(layer.rope, width),
            *_place_fields(layer, batch),
            *(address(layer.sinks), address(gains), layer.gain_span, heads, width, value_width),
            *(layer.window or 0, top_k, 0 if layer.indexer else rest, layer.scale),
        )
        return self._run(ATTENTION, tokens, heads * value_width, fields, layer, batch)

    def write_index(self, k: Tensor, layer: Attention, batch: Batch) -> None:
        self._index(None, k, None, layer, batch)

    def select(self, q: Tensor, weights: Tensor, layer: Attention, batch: Batch) -> Tensor:
        return self._index(q, None, weights, layer, batch)

    def _index(
        self,
        q: Tensor | None,
        k: Tensor | None,
        weights: Tensor | None,
        layer: Attention,
        batch: Batch,
    ) -> Tensor:
        indexer = layer.indexer
        assert indexer is not None
        tokens, width = self._tokens(batch), indexer.width
        heads = 0 if weights is None else weights.shape[1]
        offset = batch.row_bytes - vector_bytes(width, batch.fp8)
        require(offset > 0 and batch.cache.shape[1] == 1, "a latent cache with room for an index")
        require(indexer.k_bias.shape == (width,), "a bias as wide as the norm")
        require(indexer.top_k > 0, "a positive top_k")
        require(len(indexer.rope.cos) <= 1 << 24, "positions that float32 holds exactly")
        fields = (
            *self._view(q, tokens, heads * width),
            *self._view(k, tokens, width),
            *self._view(weights, tokens, heads),
            *norm_fields(indexer.k_norm, width, width),
            *_rope_fields(indexer.rope, width),
            *_place_fields(layer, batch),
            *(address(indexer.k_bias), heads, indexer.top_k, offset),
        )
        return self._run(SELECT, tokens, 1 if q is None else indexer.top_k, fields, layer, batch)


def _rope_fields(rope: Rope, width: int) -> Fields:
    positions, pairs = rope.cos.shape
    require(2 * pairs <= width, "a rope that fits a head")
    require(rope.sin.shape == rope.cos.shape, "cos and sin of one shape")
    return address(rope.cos), address(rope.sin), positions, pairs, rope.interleaved, rope.leading


def _place_fields(layer: Attention, batch: Batch) -> Fields:
    held = 0 <= layer.slot < batch.cache.shape[2] and layer.group >= 0
    require(held, "a layer that the cache holds")
    return layer.group, layer.slot
