"""Attention over the paged cache, in torch."""

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Attention, Kernels, Rope
from engine.kernels.reference.products import PIECE, normalize


class TorchAttention(Kernels):
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor | None, layer: Attention, batch: Batch
    ) -> Tensor:
        cache = batch.cache[:, :, layer.slot]  # [blocks, kv_heads, planes, block_size, width]
        _, kv_heads, _, block_size, width = cache.shape
        results = []
        for (first, start, count), starts in zip(batch.rows, batch.table_starts, strict=True):
            own, end = slice(first, first + count), start + count
            table = torch.tensor(
                batch.tables[starts[layer.group] :][: -(-end // block_size)]
            ).long()
            positions = torch.arange(start, end)
            queries = normalize(q[own].reshape(count, -1, width), layer.q_norm)
            queries = _rotate(queries, layer.rope, positions)
            keys = normalize(k[own].reshape(count, kv_heads, width), layer.k_norm)
            planes = [_rotate(keys, layer.rope, positions)]
            if v is not None:
                planes.append(v[own].reshape(count, kv_heads, width))
            written = torch.stack(planes, 2).to(cache.dtype)
            cache[table[positions // block_size], :, :, positions % block_size] = written

            seen = torch.arange(max(0, start + 1 - layer.window) if layer.window else 0, end)
            # [seen, kv_heads, planes, width]
            stored = cache[table[seen // block_size], :, :, seen % block_size].float()
            values = stored[:, :, -1, : layer.latent]
            piece = max(1, PIECE // (len(seen) * queries.shape[1]))
            for at in range(0, count, piece):
                grouped = torch.unflatten(queries[at : at + piece], 1, (kv_heads, -1))
                scores = torch.einsum("thgd,shd->hgts", grouped, stored[:, :, 0]) * layer.scale
                age = positions[at : at + piece, None] - seen
                scores.masked_fill_((age < 0) | (age >= (layer.window or end)), -torch.inf)
                results.append(torch.einsum("hgts,shd->thgd", scores.softmax(-1), values))
        return torch.cat(results).flatten(1)


def _rotate(heads: Tensor, rope: Rope, positions: Tensor) -> Tensor:
    cos, sin = rope.cos[positions, None], rope.sin[positions, None]
    kept = heads.shape[-1] - 2 * cos.shape[-1]
    tail = heads[..., kept:]
    a, b = (tail[..., 0::2], tail[..., 1::2]) if rope.interleaved else tail.chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if rope.interleaved else -2)
    return torch.cat([heads[..., :kept], turned.flatten(-2)], -1)
