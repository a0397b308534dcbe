"""Two gated delta layers and two sequences' inputs, to run through any kernels in any pieces."""

from dataclasses import replace

import numpy as np
import torch

from engine.kernels.batch import Batch, paged_cache
from engine.kernels.interface import Delta, Norm
from engine.models.delta_config import DeltaConfig
from engine.plan import Row
from kv_cache.layout import KVLayout, LayerGroup


class DeltaLayers:
    def __init__(self, head, length, key_heads=4, kv_heads=2):
        self.head, self.key_heads, self.kv_heads = head, key_heads, kv_heads
        heads, keys = key_heads * head.values, key_heads * head.key_dim
        values = heads * head.value_dim
        self.widths = [keys, keys, values, values, heads, heads]  # q, k, v, z, b, a
        self.inputs = torch.randn(2, length, sum(self.widths))
        self.inputs[:, :, -2 * heads :] *= 4  # so that gates are nearly shut and nearly open too
        self.convolution = torch.randn(head.taps, 2 * keys + values)
        self.decay = torch.stack([(torch.randn(heads) - 3).exp(), torch.randn(heads)])
        self.norm = Norm(torch.rand(head.value_dim) + 0.5, 1e-3)

    def start(self, kernels, block_size=5, rank=0, ranks=1):
        """A cache that is full of NaN, so that a byte that the kernels do not define will show."""
        config = DeltaConfig(layers=(0, 1), key_heads=self.key_heads, head=self.head)
        layout = KVLayout(
            block_size=block_size,
            kv_heads=self.kv_heads,
            planes=2,
            width=44,
            groups=(LayerGroup((2,)),),
            config="",
            weights="",
            state=config.state(self.kv_heads),
        )
        self.kernels, device = kernels, kernels.device
        self.blocks = np.random.default_rng(0).permutation(2 * layout.state_blocks) + 1
        self.blocks = self.blocks.astype(np.int32).reshape(2, -1)
        shape = (self.blocks.size + 1, self.kv_heads // ranks, layout.unit_bytes)
        self.data = torch.full(shape, 255, dtype=torch.uint8, device=device)
        self.cache = paged_cache(layout, self.data)

        def share(x, widths):
            parts = [part.chunk(ranks, -1)[rank] for part in x.split(widths, -1)]
            return torch.cat(parts, -1).to(device)

        self.own_inputs = share(self.inputs, self.widths)
        rate, step_bias = share(self.decay, self.widths[-1:])
        first = Delta(
            slot=0,
            head=self.head,
            key_heads=self.key_heads // ranks,
            convolution=share(self.convolution, self.widths[:3]),
            rate=rate,
            step_bias=step_bias,
            norm=Norm(self.norm.weight.to(device), self.norm.eps),
        )
        self.layers = first, replace(first, slot=1, rate=rate / 2)
        return self

    def batch(self, *spans):
        """A span is (sequence, start, end)."""
        rows = [
            Row([0] * (end - start), start, [bytes(4 * end)], 0, self.blocks[sequence].tobytes())
            for sequence, start, end in spans
        ]
        return Batch.of(rows, self.cache)

    def apply(self, x, layer, batch):
        heads = layer.value_heads
        qkv, z, b, a = x.split([sum(layer.widths), layer.widths[2], heads, heads], 1)
        return self.kernels.delta(qkv, z, b, a, layer, batch)

    def step(self, *spans):
        """[layers, tokens, width]"""
        x = torch.cat([self.own_inputs[sequence, start:end] for sequence, start, end in spans])
        batch = self.kernels.prepare(self.batch(*spans), None)
        return torch.stack([self.apply(x, layer, batch) for layer in self.layers]).float().cpu()

    def in_pieces(self, *ends):
        """Sequence 0's outputs. Each piece comes after a row of the other sequence."""
        pieces = [
            self.step((1, turn, turn + 1), (0, start, end))[:, 1:]
            for turn, (start, end) in enumerate(zip((0, *ends), ends, strict=False))
        ]
        return torch.cat(pieces, 1)

    def state(self, sequence=0):
        """uint8 [blocks, KV heads, unit]"""
        return self.data.cpu()[self.blocks[sequence].tolist()]
