"""Attention of real sizes on the meta device, so that its variants compile without a model."""

import torch

from engine.kernels.batch import Batch, paged_cache
from engine.kernels.interface import Attention, Indexer, Norm, Rope
from engine.plan import Row
from kv_cache.layout import KVLayout, LayerGroup


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def batch_of(kernels, tokens, **shape):
    layout = KVLayout(block_size=16, groups=(LayerGroup((0, 1)),), config="", weights="", **shape)
    cache = paged_cache(layout, empty(4, layout.kv_heads, layout.unit_bytes, dtype=torch.uint8))
    return kernels.prepare(Batch.of([Row([0] * tokens, 4000, [bytes(2048)], 0)], cache), None)


def attend_with_sinks(kernels, tokens, kv_dtype, width=64):
    """As gpt-oss does."""
    batch = batch_of(kernels, tokens, kv_heads=8, planes=2, width=width, kv_dtype=kv_dtype)
    rope = Rope(empty(8192, width // 2), empty(8192, width // 2))
    layer = Attention(group=0, slot=0, scale=0.1, rope=rope, sinks=empty(64))
    q, k, v = empty(tokens, 80 * width).split([64 * width, 8 * width, 8 * width], 1)
    kernels.attention(q, k, v, layer, batch)


def attend_sparsely(kernels, tokens, kv_dtype, heads=128):
    """As DeepSeek-V3.2 does."""
    shape = {"kv_heads": 1, "planes": 1, "width": 576, "index_width": 128}
    batch = batch_of(kernels, tokens, kv_dtype=kv_dtype, **shape)
    cos, sin = empty(163_840, 32), empty(163_840, 32)
    indexer = Indexer(
        top_k=2048,
        rope=Rope(cos, sin, leading=True),
        k_norm=Norm(empty(128), 1e-6),
        k_bias=empty(128),
    )
    layer = Attention(
        group=0,
        slot=0,
        scale=0.1,
        rope=Rope(cos, sin, interleaved=True),
        k_norm=Norm(empty(512), 1e-6),
        latent=512,
        indexer=indexer,
    )
    kernels.write_index(empty(tokens, 128), layer, batch)
    chosen = kernels.select(empty(tokens, 64 * 128), empty(tokens, 64), layer, batch)
    q = empty(tokens, heads * 576, dtype=torch.bfloat16)
    kernels.attention(q, empty(tokens, 576), None, layer, batch, chosen)
