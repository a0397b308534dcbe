"""What a weight format says: how a module is stored, and how any part of it is unpacked."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.weights import Scheme
from engine.weights.stored import Module


class Storage(NamedTuple):
    """How one module is quantized."""

    scheme: Scheme
    block: int | None = 1
    """How many consecutive outputs share their scales, or None for all."""
    group_index: str | None = None
    """For act-order: the tensor that gives each input's group."""


class Unpacked(NamedTuple):
    codes: Callable[[range, range], Tensor]
    """For these outputs and inputs: uint8 [outputs, inputs], as `Scheme` defines codes."""
    scales: Tensor  # [blocks, groups]
    zeros: Tensor | None = None  # uint8 [blocks, groups]


class Format(Struct, kw_only=True):
    """The entries of a `quantization_config` that its format reads. They are in every KV key."""

    MARKS: ClassVar[tuple[str, ...]]
    """A module is quantized if it has one of these tensors. Publishers' lists of the modules that
    they left out are often incomplete, so the tensors decide."""
    ONLY: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Entries that must be missing, null or one of these values."""

    quant_method: str
    modules_to_not_convert: list[str] = []

    def left_out(self) -> list[str]:
        """Names, globs and `re:` patterns, for an estimate that has no list of tensors."""
        return self.modules_to_not_convert

    def group(self) -> int | None:
        """The most inputs that share a scale. Ranks split a width at its multiples."""
        raise NotImplementedError

    def check(self, module: Module) -> Storage:
        """Checks a quantized module's tensors by their headers."""
        raise NotImplementedError

    def open(self, module: Module, storage: Storage) -> Unpacked:
        raise NotImplementedError


def require(key: str, value: Any, allowed: Iterable[object]) -> None:
    if value not in allowed:
        only = " or ".join(map(json.dumps, allowed))
        raise StartupError(
            f"{key} = {json.dumps(value)[:100]} is not supported" + (only and f", only {only}")
        )


def checked_group(key: str, size: int) -> int | None:
    """A group size of -1 stands for all the inputs."""
    if size != -1 and (size <= 0 or size % 16):
        raise StartupError(f"{key} = {size} is not supported, only multiples of 16")
    return None if size == -1 else size


def check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise StartupError(f"the pattern {pattern!r} is not valid: {error.msg}") from error


def count_of(size: int, unit: int | None) -> int:
    """How many groups, blocks or words cover `size` items. None is one for all."""
    return 1 if unit is None else -(-size // unit)


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


def unpack(words: Tensor, bits: int, rows: range, columns: range) -> Tensor:
    """uint8 [rows, columns] of the codes that each row of `words` holds, lowest bits first."""
    per_word = 8 * words.itemsize // bits
    first, skipped = divmod(columns.start, per_word)
    taken = words[as_slice(rows), first : count_of(columns.stop, per_word)]
    if taken.itemsize > 1:
        taken = taken.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 4:  # spreading each byte over two is much faster than interleaving two tensors
        pairs = taken.to(torch.int16, memory_format=torch.contiguous_format)
        taken = ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)
    return taken[:, skipped : skipped + len(columns)]
