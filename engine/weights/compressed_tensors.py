"""`compressed-tensors`: fp8, MXFP4, int4 or int8, with a scheme for each group of modules.

weight               F8_E4M3 or I8 [outputs, inputs], or else:
weight_packed        I32 of unsigned integers, or U8 of e2m1, packed along the inputs
weight_scale         [blocks, groups], or [1] for the whole matrix
weight_zero_point    I8 like the scales, or I32 packed along the outputs
weight_g_idx         [inputs]: each input's group, with `actorder: group`
"""

import re
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.weights import Encoding, Scheme
from engine.weights.format import (
    Format,
    Storage,
    Unpacked,
    check_pattern,
    checked_group,
    count_of,
    require,
    unpack,
)
from engine.weights.stored import DTYPES, FLOATS, Module

_LAYOUTS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
)
_ENCODINGS: dict[tuple[str, int], Encoding] = {
    ("float", 8): "fp8",
    ("float", 4): "fp4",
    ("int", 8): "int8",
    ("int", 4): "int4",
}


class _Weights(Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int = 0
    block_structure: tuple[Annotated[int, Meta(gt=0)], int] = (128, 128)
    actorder: str | bool | None = None

    def validate(self) -> None:
        require("type", self.type, ("int", "float"))
        require("num_bits", self.num_bits, (4, 8))
        if self.strategy:
            require("strategy", self.strategy, ("tensor", "channel", "group", "block"))
        if self.type == "float":
            require("for float weights, symmetric", self.symmetric, (True,))
        if (self.type, self.num_bits) == ("float", 4):
            require("for fp4 weights, group_size", self.group_size, (32,))
        self.tile()

    def tile(self) -> tuple[int | None, int | None]:
        """How many outputs and inputs share a scale."""
        if self.strategy == "block":
            block, group = self.block_structure
            return block, checked_group("block_structure[1]", group)
        if self.strategy == "channel":
            return 1, None
        if self.strategy == "group" or (not self.strategy and self.group_size):
            return 1, checked_group("group_size", self.group_size)
        return None, None


class _Group(Struct):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: str = "dense"


class CompressedTensors(Format, kw_only=True):
    MARKS = ("weight_scale", "weight_packed")
    ONLY = {"transform_config": ({},), "quantization_config": ()}

    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    ignore: list[str] = []
    sparsity_config: _Sparsity | None = None

    def __post_init__(self) -> None:
        if self.sparsity_config:
            require("sparsity_config.format", self.sparsity_config.format, ("dense",))
        for group in self.config_groups.values():
            if group.weights:
                if (layout := group.format or self.format) != "mixed-precision":
                    require("format", layout, _LAYOUTS)
                group.weights.validate()
        for target in (*self._targets(), *self.ignore):
            if target.startswith("re:"):
                check_pattern(target[3:])

    def left_out(self) -> list[str]:
        return self.ignore if self._targets() else ["*"]

    def group(self) -> int | None:
        return max((own.tile()[1] or 0 for own in self._targets().values()), default=0) or None

    def check(self, module: Module) -> Storage:
        (outputs, inputs), own = module.shape, self._weights_of(module)
        encoding, (block, group) = _ENCODINGS[own.type, own.num_bits], own.tile()
        grid, per_word = (count_of(outputs, block), count_of(inputs, group)), 32 // own.num_bits
        shapes = [grid] if block else [(1,), (), grid]
        scales = module.check("weight_scale", ("U8",) if encoding == "fp4" else FLOATS, *shapes)
        if encoding == "fp4":
            module.check("weight_packed", ("U8",), (outputs, count_of(inputs, 2)))
        elif own.type == "int" and module.has("weight_packed"):
            module.check("weight_packed", ("I32",), (outputs, count_of(inputs, per_word)))
        else:
            module.check("weight", ("I8",) if own.type == "int" else ("F8_E4M3",), module.shape)
        if not own.symmetric:
            packed = (count_of(grid[0], per_word), grid[1])
            zeros = module.check("weight_zero_point", ("I32", "I8"), packed, *shapes)
            expected = shapes if zeros.dtype == "I8" else [packed]
            module.check("weight_zero_point", (zeros.dtype,), *expected)
        if ordered := group is not None and (own.actorder == "group" or module.has("weight_g_idx")):
            module.check("weight_g_idx", ("I32", "I64"), (inputs,))
        scheme = Scheme(encoding, group, DTYPES[scales.dtype], zeros=not own.symmetric)
        return Storage(scheme, block, "weight_g_idx" if ordered else None)

    def open(self, module: Module, storage: Storage) -> Unpacked:
        scheme, blocks = storage.scheme, count_of(module.shape[0], storage.block)
        scales, zeros = module.read("weight_scale").view(blocks, -1), None
        if scheme.zeros:
            zeros = module.read("weight_zero_point")
            if zeros.itemsize == 1:
                zeros = _unsigned(zeros.view(blocks, -1), scheme.bits)
            else:
                zeros = unpack(zeros.T, scheme.bits, *map(range, scales.T.shape)).T
        if scheme.encoding != "fp8" and module.has("weight_packed"):
            codes = partial(unpack, module.read("weight_packed"), scheme.bits)
            return Unpacked(codes, scales, zeros)
        stored = partial(unpack, module.read("weight"), 8)
        if scheme.encoding == "fp8":
            return Unpacked(stored, scales)
        return Unpacked(lambda *spans: _unsigned(stored(*spans), scheme.bits), scales, zeros)

    def _targets(self) -> dict[str, _Weights]:
        groups = self.config_groups.values()
        return {target: g.weights for g in groups if g.weights for target in g.targets}

    def _weights_of(self, module: Module) -> _Weights:
        """As in the library, a name wins over a pattern, and a pattern over a class."""
        schemes = [group.weights for group in self.config_groups.values() if group.weights]
        if len(schemes) == 1:
            return schemes[0]
        targets, names = self._targets(), module.spellings()
        patterns = sorted(target for target in targets if target.startswith("re:"))
        matching = [p for p in patterns if any(re.match(p[3:], name) for name in names)]
        kind = "Embedding" if module.name.endswith("embed_tokens") else "Linear"
        for target in (*names, *matching, kind):
            if target in targets:
                return targets[target]
        raise StartupError(f"{module.name} is quantized, but none of config_groups targets it")


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return (signed + (1 << bits - 1)) & (1 << bits) - 1
