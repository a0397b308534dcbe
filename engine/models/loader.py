"""Turns the slices that one rank's model asks for into the kernels' weights."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from engine.kernels.interface import Activation, Attention, Kernels, Matrix, Norm, Rope
from engine.models.config import ModelConfig
from engine.models.rope import RopeConfig, RopeTable
from engine.models.tensors import Slice, Tensors
from engine.parallel import Parallel, share_of
from kv_cache.layout import KVLayout

Stack = Sequence[Sequence[Slice]]
"""The parts of each matrix of a stack."""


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
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.parallel = parallel
        self.heads = self.share(config.heads)
        self.kv_heads = layout.heads_of(parallel.rank, parallel.ranks)
        self.lazy_ropes: list[RopeTable] = []
        """The tables that must be filled for a step's positions before it runs."""
        self.bytes = 0
        """The size of the weights loaded so far."""
        self._tensors = tensors
        self.layout = layout
        self._max_model_len = max_model_len
        self._ropes: dict[RopeConfig, Rope] = {}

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
        return self._pack([parts], values, activation, quantize)

    def stack(
        self, matrices: Stack, activation: Activation | None = None, quantize: bool = True
    ) -> Matrix:
        """One matrix per head or expert."""
        return self._pack(matrices, None, activation, quantize)

    def vector(self, *parts: Slice) -> Tensor:
        with self._tensors.mapped() as view:
            vector = torch.cat([view(part).float() for part in parts])
        self.bytes += vector.nbytes
        return vector.to(self.kernels.device)

    def norm(self, name: str, width: int | None = None, eps: float | None = None) -> Norm:
        weight = self.vector(Slice(f"{name}.weight", (width or self.config.hidden_size,)))
        return Norm(weight + self.config.norm_offset, eps or self.config.norm_eps)

    def attention(self, layer: int, q_norm: Norm | None, k_norm: Norm | None) -> Attention:
        """Where a layer's KV lies, and how the layer attends over it."""
        config, groups = self.config, self.layout.groups
        group = next(index for index, group in enumerate(groups) if layer in group.layers)
        return Attention(
            group=group,
            slot=groups[group].layers.index(layer),
            scale=config.scale,
            rope=self._rope(config.ropes[layer]),
            window=config.windows[layer],
            q_norm=q_norm,
            k_norm=k_norm,
            latent=config.latent.rank if config.latent else None,
        )

    def _rope(self, kind: RopeConfig) -> Rope:
        if kind not in self._ropes:
            latent, device = self.config.latent, self.kernels.device
            interleaved = bool(latent and latent.interleaved)
            table = RopeTable(kind, self.config.rope_dim, self._max_model_len, interleaved)
            if self.kernels.asynchronous:  # the device gets its copy only once, so fill it all
                table.fill(0, self._max_model_len)
            else:
                self.lazy_ropes.append(table)
            cos, sin = table.rope.cos.to(device), table.rope.sin.to(device)
            self._ropes[kind] = Rope(cos, sin, interleaved, leading=bool(self.config.rotary))
        return self._ropes[kind]

    def _pack(
        self, matrices: Stack, bias: Tensor | None, activation: Activation | None, quantize: bool
    ) -> Matrix:
        with self._tensors.mapped() as view:
            matrix = self.kernels.pack_stack(
                ([view(part) for part in parts] for parts in matrices),
                len(matrices),
                bias=bias,
                activation=activation,
                quantization=self.layout.quantization if quantize else None,
            )
        self.bytes += matrix.nbytes - (0 if bias is None else bias.nbytes)
        return matrix


class Survey(Loader):
    """Checks and counts the tensors that a model asks for, without reading them.

    So no family needs a separate list of its tensors. A model built with a survey cannot run.
    """

    def vector(self, *parts: Slice) -> Tensor:
        for part in parts:
            self._tensors.check(part)
            self.bytes += 4 * part.size[0]
        return torch.empty(0)

    def _pack(
        self, matrices: Stack, bias: Tensor | None, activation: Activation | None, quantize: bool
    ) -> Matrix:
        int8 = quantize and self.layout.quantization
        for parts in matrices:
            for part in parts:
                self._tensors.check(part)
                values, outputs = prod(part.size), part.size[0]
                self.bytes += values + 4 * outputs if int8 else 2 * values
        return Matrix(0, 0, torch.empty(0))
