"""One layer of sparse attention over random sequences, for any back end."""

import numpy as np
import torch

from engine.kernels.batch import Batch, paged_cache
from engine.kernels.interface import Attention, Indexer, Norm, Rope
from engine.plan import Row
from kv_cache.layout import KVLayout, LayerGroup

HEADS, WIDTH, LATENT = 7, 56, 40
INDEX_HEADS, INDEX_WIDTH = 9, 22


class SparseScene:
    """Two sequences. Whatever has not been written holds NaN."""

    def __init__(self, length, top_k, kv_dtype="bfloat16", interleaved=False):
        self.length, self.top_k, self.kv_dtype = length, top_k, kv_dtype
        self.interleaved = interleaved
        widths = {"q": HEADS * WIDTH, "k": WIDTH, "weights": INDEX_HEADS}
        widths |= {"index_q": INDEX_HEADS * INDEX_WIDTH, "index_k": INDEX_WIDTH}
        self.inputs = {name: torch.randn(2, length, width) for name, width in widths.items()}
        self.inputs["index_k"] += 1  # so that centring it matters
        self.angles = torch.randn(length, (WIDTH - LATENT) // 2)
        self.norm, self.bias = torch.rand(INDEX_WIDTH) + 0.5, torch.randn(INDEX_WIDTH) / 4

    def use(self, kernels, block_size=16):
        """Start afresh, with an empty cache."""
        self.kernels, device = kernels, kernels.device
        layout = KVLayout(
            block_size=block_size,
            kv_heads=1,
            planes=1,
            width=WIDTH,
            groups=(LayerGroup((0, 1)),),
            config="",
            weights="",
            kv_dtype=self.kv_dtype,
            index_width=INDEX_WIDTH,
        )
        blocks = 2 * -(-self.length // block_size)
        self.tables = np.random.default_rng(0).permutation(blocks).astype(np.int32).reshape(2, -1)
        data = torch.full((blocks, 1, layout.unit_bytes), 0xFF, dtype=torch.uint8, device=device)
        self.cache = paged_cache(layout, data)
        cos, sin = self.angles.cos().to(device), self.angles.sin().to(device)
        indexer = Indexer(
            top_k=self.top_k,
            rope=Rope(cos, sin, self.interleaved, leading=True),
            k_norm=Norm(self.norm.to(device), 1e-6),
            k_bias=self.bias.to(device),
        )
        self.layer = Attention(
            group=0, slot=1, scale=0.2, rope=Rope(cos, sin), latent=LATENT, indexer=indexer
        )
        return self

    def step(self, spans):
        """The batch and the inputs, where `spans` maps sequences to (start, end)."""
        rows = [Row([0] * (b - a), a, [self.tables[s].tobytes()], 0) for s, (a, b) in spans.items()]
        inputs = {
            name: torch.cat([x[s, a:b] for s, (a, b) in spans.items()]).to(self.kernels.device)
            for name, x in self.inputs.items()
        }
        return self.kernels.prepare(Batch.of(rows, self.cache), None), inputs

    def write_index(self, spans):
        batch, x = self.step(spans)
        self.kernels.write_index(x["index_k"], self.layer, batch)

    def select(self, spans):
        batch, x = self.step(spans)
        return self.kernels.select(x["index_q"], x["weights"], self.layer, batch)

    def attend(self, spans, chosen):
        batch, x = self.step(spans)
        return self.kernels.attention(x["q"], x["k"], None, self.layer, batch, chosen).float().cpu()

    def run(self, spans):
        self.write_index(spans)
        return self.attend(spans, self.select(spans))

    def rows(self, sequence):
        """A sequence's rows of the layer, as bytes."""
        held = self.cache[self.tables[sequence].tolist(), 0, 1, 0].flatten(0, 1)
        return held[: self.length].view(torch.uint8).cpu()

    def spoil(self, sequence, positions):
        positions, size = np.array(positions), self.cache.shape[4]
        blocks = self.tables[sequence][positions // size]
        self.cache.view(torch.uint8)[blocks.tolist(), 0, 1, 0, (positions % size).tolist()] = 0xFF


def agreement(chosen, expected):
    """The share of the expected positions that were chosen. Rounding can tip a near tie."""
    chosen, expected = chosen.long().cpu(), expected.long()
    assert torch.equal(chosen < 0, expected < 0)
    assert ((chosen.diff() > 0) | (chosen[:, 1:] < 0)).all()
    return (chosen[:, :, None] == expected[:, None, :]).any(1)[expected >= 0].float().mean()
