"""Turns the slices that one rank's model asks for into the kernels' weights."""

import logging
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.interface import Activation, Attention, Kernels, Matrix, Norm, Rope
from engine.kernels.weights import INT8, Part
from engine.models.config import ModelConfig
from engine.models.rope import RopeConfig, RopeTable
from engine.models.tensors import Slice, Tensors
from engine.parallel import Parallel, share_of
from engine.weights.cuts import Packing, Unpackable, common_packing
from kv_cache.layout import KVLayout

logger = logging.getLogger(__name__)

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
        layers: range | None = None,
    ) -> None:
        self.config = config
        self.layers = layers or range(len(config.windows))
        """Those of the rank's stage."""
        self.kernels = kernels
        self.parallel = parallel
        group = parallel.by_heads
        self.heads = share_of(config.heads, group.rank, group.ranks)
        self.kv_heads = layout.heads_of(group.rank, group.ranks)
        self.lazy_ropes: list[RopeTable] = []
        """The tables that must be filled for a step's positions before it runs."""
        self.bytes = 0
        """The size of the weights loaded so far."""
        self._tensors = tensors
        self.layout = layout
        self._max_model_len = max_model_len
        self._ropes: dict[RopeConfig, Rope] = {}
        self._logged: set[str] = set()
        if format := tensors.format:
            self._log(
                logging.INFO,
                f"The weights stay quantized as {format.quant_method}. "
                "Scales for activations and KV, if the checkpoint has any, are not used.",
            )
            if layout.quantization:
                self._log(logging.INFO, "--quantization rounds only the unquantized matrices.")

    def share(self, size: int) -> range:
        return share_of(size, self.parallel.rank, self.parallel.ranks)

    def inner_share(self, size: int) -> range:
        """A share of an MLP's inner width, which can be cut anywhere, so between groups of scales.

        If that gave a rank an eighth more than an even share, the cuts fall on parts of groups.
        """
        format, ranks = self._tensors.format, self.parallel.ranks
        group = (format.group() if format else None) or 0
        for unit in range(group, 0, -16):
            units = -(-size // unit)
            fullest = min(size, -(-units // ranks) * unit)
            if group % unit == 0 and units >= ranks and fullest * ranks <= 1.125 * size:
                own = self.share(units)
                return range(own.start * unit, min(own.stop * unit, size))
        return self.share(size)

    def matrix(
        self,
        *parts: Slice,
        bias: bool = False,
        activation: Activation | None = None,
        quantize: bool = True,
    ) -> Matrix:
        """The parts joined along their outputs, or with an activation, a gate and an up."""
        return self._pack([parts], self._bias(parts) if bias else None, activation, quantize)

    def stack(
        self,
        matrices: Stack,
        activation: Activation | None = None,
        quantize: bool = True,
        bias: bool = False,
    ) -> Matrix:
        """One matrix per head or expert. `quantize` says whether --quantization applies."""
        biases = torch.stack([self._bias(parts) for parts in matrices]) if bias else None
        return self._pack(matrices, biases, activation, quantize)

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

    def _bias(self, parts: Sequence[Slice]) -> Tensor:
        biases = (
            Slice(part.name.removesuffix("weight") + "bias", part.shape[:1], part.rows)
            for part in parts
        )
        return self.vector(*biases)

    def _pack(
        self, matrices: Stack, bias: Tensor | None, activation: Activation | None, quantize: bool
    ) -> Matrix:
        packing = self._packing(matrices)
        with self._tensors.mapped() as view:

            def read(part: Slice) -> Part:
                cut = self._tensors.cut(part)
                return cut.quantized(packing) if cut and packing else view(part)

            matrix = self.kernels.pack_stack(
                ([read(part) for part in parts] for parts in matrices),
                len(matrices),
                bias=bias,
                activation=activation,
                quantization=self.layout.quantization if quantize else None,
            )
        self.bytes += matrix.nbytes - (0 if bias is None else bias.nbytes)
        return matrix

    def _packing(self, matrices: Stack) -> Packing | None:
        """How the stack stays quantized. None if it is stored as floats, or must be widened."""
        cuts = [[cut for part in parts if (cut := self._tensors.cut(part))] for parts in matrices]
        if not any(cuts):
            return None
        try:
            if sum(map(len, cuts)) < sum(map(len, matrices)):
                raise Unpackable("only some of its parts are quantized")
            return common_packing(cuts)
        except Unpackable as cause:
            first, last = matrices[0][0].name, matrices[-1][0].name
            if first != last:  # widened, a layer's experts would take many times their memory
                raise StartupError(
                    f"the experts from {first} to {last} cannot be one stack: {cause}"
                ) from cause
            names = " + ".join(dict.fromkeys(part.name.split(".")[-2] for part in matrices[0]))
            self._log(logging.WARNING, f"A matrix of {names} is widened to bf16: {cause}.")
            return None

    def _log(self, level: int, message: str) -> None:
        """Once for all layers and ranks."""
        if self.parallel.rank == 0 and message not in self._logged:
            self._logged.add(message)
            logger.log(level, message)


class Survey(Loader):
    """Checks and counts the tensors that a model asks for, without reading them.

    So no family needs a separate list of its tensors. A model built with a survey cannot run.
    """

    def vector(self, *parts: Slice) -> Tensor:
        for part in parts:
            self._tensors.check(part)
            self.bytes += 4 * prod(part.size)
        return torch.empty(0)

    def _pack(
        self, matrices: Stack, bias: Tensor | None, activation: Activation | None, quantize: bool
    ) -> Matrix:
        packing = self._packing(matrices)
        outputs, inputs = sum(part.size[0] for part in matrices[0]), matrices[0][0].size[1]
        if packing:
            size = packing.nbytes(outputs, inputs)
        else:
            for parts in matrices:
                for part in parts:
                    self._tensors.check(part)
            int8 = quantize and self.layout.quantization
            size = INT8.nbytes(outputs, inputs) if int8 else 2 * outputs * inputs
        self.bytes += len(matrices) * size
        return Matrix(0, 0, torch.empty(0))

    def _log(self, level: int, message: str) -> None:
        pass
