"""Turns the slices that one rank's model asks for into the kernels' weights."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from engine.kernels.interface import Activation, Attention, Kernels, Matrix, Norm
from engine.models.config import ModelConfig
from engine.models.rope import RopeConfig, RopeTable
from engine.models.tensors import Slice, Tensors
from engine.parallel import Parallel, share_of
from kv_cache.layout import KVLayout


class Loader:
    """What a model's constructors need: its settings, its rank's place, and its weights."""

    def __init__(
        self,
        config: ModelConfig,
        tensors: Tensors,
        layout: KVLayout,
        kernels: Kernels,
        parallel: Parallel,
        max_model_len: int,
        quantization: str | None,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.parallel = parallel
        self.heads = self.share(config.heads)
        self.kv_heads = layout.heads_of(parallel.rank, parallel.ranks)
        self.rope_tables: dict[RopeConfig, RopeTable] = {}
        self.bytes = 0
        """Of the weights loaded so far."""
        self._tensors = tensors
        self._layout = layout
        self._max_model_len = max_model_len
        self._quantization = quantization

    def share(self, size: int) -> range:
        return share_of(size, self.parallel.rank, self.parallel.ranks)

    def matrix(
        self,
        *parts: Slice,
        bias: bool = False,
        activation: Activation | None = None,
        quantize: bool = True,
    ) -> Matrix:
        """The parts joined along their outputs, or with an activation, a gate and an up."""
        biases = [
            Slice(part.name.removesuffix("weight") + "bias", part.shape[:1], part.rows)
            for part in parts
        ]
        values = self.vector(*biases) if bias else None
        return self._pack([parts], values, activation, self._quantization if quantize else None)

    def stack(
        self,
        matrices: Sequence[Sequence[Slice]],
        activation: Activation | None = None,
        quantize: bool = True,
    ) -> Matrix:
        """One matrix per head or expert."""
        return self._pack(matrices, None, activation, self._quantization if quantize else None)

    def vector(self, *parts: Slice) -> Tensor:
        with self._tensors.mapped() as view:
            vector = torch.cat([view(part).float() for part in parts])
        self.bytes += vector.nbytes
        return vector

    def norm(self, name: str, width: int | None = None, eps: float | None = None) -> Norm:
        weight = self.vector(Slice(f"{name}.weight", (width or self.config.hidden_size,)))
        return Norm(weight + self.config.norm_offset, eps or self.config.norm_eps)

    def attention(self, layer: int, q_norm: Norm | None, k_norm: Norm | None) -> Attention:
        """Where a layer's KV lies, and how the layer attends over it."""
        config, groups = self.config, self._layout.groups
        group = next(index for index, group in enumerate(groups) if layer in group.layers)
        rope, latent = config.ropes[layer], config.latent
        if rope not in self.rope_tables:
            self.rope_tables[rope] = RopeTable(
                rope, config.rope_dim, self._max_model_len, bool(latent and latent.interleaved)
            )
        return Attention(
            group=group,
            slot=groups[group].layers.index(layer),
            scale=config.scale,
            rope=self.rope_tables[rope].rope,
            window=config.windows[layer],
            q_norm=q_norm,
            k_norm=k_norm,
            latent=latent.rank if latent else None,
        )

    def _pack(
        self,
        matrices: Sequence[Sequence[Slice]],
        bias: Tensor | None,
        activation: Activation | None,
        quantization: str | None,
    ) -> Matrix:
        with self._tensors.mapped() as view:
            matrix = self.kernels.pack_stack(
                ([view(part) for part in parts] for parts in matrices),
                len(matrices),
                bias=bias,
                activation=activation,
                quantization=quantization,
            )
        self.bytes += matrix.nbytes - (0 if bias is None else bias.nbytes)
        return matrix


class Survey(Loader):
    """Checks and counts what a model asks for, and reads nothing.

    The model's constructors are thus the only list of its tensors. What they build cannot run.
    """

    def vector(self, *parts: Slice) -> Tensor:
        for part in parts:
            self._tensors.check(part)
            self.bytes += 4 * part.size[0]
        return torch.empty(0)

    def _pack(
        self,
        matrices: Sequence[Sequence[Slice]],
        bias: Tensor | None,
        activation: Activation | None,
        quantization: str | None,
    ) -> Matrix:
        for parts in matrices:
            for part in parts:
                self._tensors.check(part)
                values, outputs = prod(part.size), part.size[0]
                self.bytes += values + 4 * outputs if quantization else 2 * values
        return Matrix(0, 0, torch.empty(0))
