"""Attention over the paged cache, in torch."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from engine.kernels.batch import Batch
from engine.kernels.interface import Attention, Kernels, Rope
from engine.kernels.reference.products import PIECE, normalize

_LARGEST_CODE, _SMALLEST_CODE = 448.0, 2.0**-6
_SMALLEST_TOP = 2.0**-40  # so that a vector of zeros has a scale too


class TorchAttention(Kernels):
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        layer: Attention,
        batch: Batch,
        chosen: Tensor | None = None,
    ) -> Tensor:
        width = k.shape[1] // batch.cache.shape[1]
        parts = [layer.latent, width - layer.latent] if layer.latent else [width]
        results = []
        for own, positions, pages in _sequences(layer, batch):
            queries = normalize(torch.unflatten(q[own], 1, (-1, width)), layer.q_norm)
            queries = _rotate(queries, layer.rope, positions)
            if layer.query_gains is not None:
                queries *= layer.query_gains[positions // layer.gain_span, None, None]
            keys = normalize(torch.unflatten(k[own], 1, (-1, width)), layer.k_norm)
            planes = [_rotate(keys, layer.rope, positions)]
            if v is not None:
                planes.append(torch.unflatten(v[own], 1, (-1, width)))
            rows = _encode(torch.stack(planes, 2), parts, batch.fp8)
            if layer.indexer is None:
                rows = pad(rows, (0, batch.cache.shape[-1] - rows.shape[-1]))
            pages.write(positions, slice(rows.shape[-1]), rows)

            if chosen is not None:
                for query, listed in zip(queries, chosen[own].long(), strict=True):
                    stored = _decode(pages.read(listed[listed >= 0]), parts)
                    results.append(_attend(query[None], stored, torch.tensor(False), layer))
                continue
            start, end = int(positions[0]), int(positions[-1]) + 1
            seen = torch.arange(max(0, start + 1 - layer.window) if layer.window else 0, end)
            stored = _decode(pages.read(seen), parts)
            piece = max(1, PIECE // (len(seen) * queries.shape[1]))
            for at in range(0, len(queries), piece):
                age = positions[at : at + piece, None] - seen
                masked = (age < 0) | (age >= (layer.window or end))
                results.append(_attend(queries[at : at + piece], stored, masked, layer))
        return torch.cat(results).flatten(1)

    def write_index(self, k: Tensor, layer: Attention, batch: Batch) -> None:
        indexer = layer.indexer
        assert indexer is not None
        norm, width = indexer.k_norm, indexer.width
        keys = layer_norm(k, (width,), norm.weight, indexer.k_bias, norm.eps)
        for own, positions, pages in _sequences(layer, batch):
            rotated = _rotate(keys[own, None], indexer.rope, positions)
            rows = _encode(rotated[:, None], [width], batch.fp8)
            pages.write(positions, slice(batch.index_start(width), None), rows)

    def select(self, q: Tensor, weights: Tensor, layer: Attention, batch: Batch) -> Tensor:
        indexer = layer.indexer
        assert indexer is not None
        width = indexer.width
        chosen = torch.full((len(q), indexer.top_k), -1.0)
        for own, positions, pages in _sequences(layer, batch):
            queries = _rotate(torch.unflatten(q[own], 1, (-1, width)), indexer.rope, positions)
            context = torch.arange(int(positions[-1]) + 1)
            rows = pages.read(context, slice(batch.index_start(width), None))
            keys = _decode(rows, [width])[:, 0, 0]
            for token, position in enumerate(positions.tolist()):
                scores = (keys[: position + 1] @ queries[token].T).relu() @ weights[own][token]
                best = scores.argsort(descending=True, stable=True)[: indexer.top_k]
                chosen[own][token, : len(best)] = best.sort().values
        return chosen


@dataclass
class _Pages:
    """One layer's rows of one sequence, as [positions, kv_heads, planes, row]."""

    cache: Tensor  # [blocks, kv_heads, planes, block_size, row]
    table: Tensor

    def read(self, positions: Tensor, columns: slice = slice(None)) -> Tensor:
        size = self.cache.shape[3]
        return self.cache[self.table[positions // size], :, :, positions % size, columns]

    def write(self, positions: Tensor, columns: slice, rows: Tensor) -> None:
        size = self.cache.shape[3]
        self.cache[self.table[positions // size], :, :, positions % size, columns] = rows


def _sequences(layer: Attention, batch: Batch) -> Iterator[tuple[slice, Tensor, _Pages]]:
    """For each row of the batch: its tokens, their positions, and its pages."""
    cache = batch.cache[:, :, layer.slot]
    for (first, start, count), starts in zip(batch.rows, batch.table_starts, strict=True):
        blocks = -(-(start + count) // cache.shape[3])
        table = torch.tensor(batch.tables[starts[layer.group] :][:blocks]).long()
        yield slice(first, first + count), torch.arange(start, start + count), _Pages(cache, table)


def _encode(vectors: Tensor, parts: list[int], fp8: bool) -> Tensor:
    """Vectors as the cache stores them. In fp8, each of these parts of one gets a scale."""
    if not fp8:
        return vectors.bfloat16()
    pieces = torch.split(vectors, parts, -1)
    tops = torch.stack([piece.abs().amax(-1) for piece in pieces], -1).clamp(min=_SMALLEST_TOP)
    scaled = vectors * (torch.tensor(_LARGEST_CODE) / tops).repeat_interleave(
        torch.tensor(parts), -1
    )
    codes = scaled.masked_fill(scaled.abs() < _SMALLEST_CODE, 0).to(torch.float8_e4m3fn)
    padded = pad(codes.view(torch.uint8), (0, -sum(parts) % 4))
    return torch.cat([padded, (tops / _LARGEST_CODE).view(torch.uint8)], -1)


def _decode(rows: Tensor, parts: list[int]) -> Tensor:
    """The float32 vectors that these rows begin with."""
    width = sum(parts)
    if rows.dtype == torch.bfloat16:
        return rows[..., :width].float()
    scales = rows[..., width + -width % 4 :][..., : 4 * len(parts)].contiguous().view(torch.float32)
    codes = rows[..., :width].view(torch.float8_e4m3fn).float()
    return codes * scales.repeat_interleave(torch.tensor(parts), -1)


def _attend(queries: Tensor, stored: Tensor, masked: Tensor, layer: Attention) -> Tensor:
    """[tokens, heads, width] over [seen, kv_heads, planes, width], but for what is `masked`."""
    seen, kv_heads = stored.shape[:2]
    grouped = torch.unflatten(queries, 1, (kv_heads, -1))
    scores = torch.einsum("thgd,shd->hgts", grouped, stored[:, :, 0]) * layer.scale
    scores.masked_fill_(masked, -torch.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sinks], -1)
    shares = scores.softmax(-1)[..., :seen]
    return torch.einsum("hgts,shd->thgd", shares, stored[:, :, -1, : layer.latent])


def _rotate(heads: Tensor, rope: Rope, positions: Tensor) -> Tensor:
    cos, sin = rope.cos[positions, None], rope.sin[positions, None]
    rotated = 2 * cos.shape[-1]
    first = 0 if rope.leading else heads.shape[-1] - rotated
    part = heads[..., first : first + rotated]
    a, b = (part[..., 0::2], part[..., 1::2]) if rope.interleaved else part.chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if rope.interleaved else -2)
    return torch.cat([heads[..., :first], turned.flatten(-2), heads[..., first + rotated :]], -1)
