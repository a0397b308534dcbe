"""The tensors in safetensors files: their headers, and the ones that make up a module."""

import mmap
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import StartupError

Shape = tuple[int, ...]

FLOATS = ("BF16", "F16", "F32")
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I64": torch.int64,
} | dict.fromkeys(("U8", "I8", "F8_E4M3", "F8_E8M0"), torch.uint8)
"""What each stored type is read as. The kernels take all codes as plain bytes."""


class Header(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    file: Path = Path()
    offset: int = 0

    def map(self) -> Tensor:
        """A view of the file. Each tensor is mapped alone, so its pages go with its last view."""
        dtype, before = DTYPES[self.dtype], self.offset % mmap.ALLOCATIONGRANULARITY
        size = before + prod(self.shape) * dtype.itemsize
        with self.file.open("rb") as file:
            start = self.offset - before
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start)
        return torch.frombuffer(pages, dtype=dtype, offset=before).view(self.shape)


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def read_headers(path: Path) -> list[Header]:
    try:
        # The library checks the file, but it does not say where a tensor lies.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            entries = msgspec.json.decode(file.read(size), type=dict[str, msgspec.Raw])
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is truncated, damaged or unreadable: {error}") from error
    entries.pop("__metadata__", None)
    decoded = zip(entries, map(msgspec.json.Decoder(_Entry).decode, entries.values()), strict=True)
    return [
        Header(name, entry.dtype, entry.shape, path, 8 + size + entry.data_offsets[0])
        for name, entry in decoded
    ]


class Module:
    """The tensors that hold one layer's weights, by their last names, such as `weight_scale`.

    With an `expert`, they are that expert's part of tensors that hold all experts. Such a tensor
    has no `weight` in its name: `down_proj_scales` stands for `down_proj.weight_scales`.
    """

    def __init__(
        self, headers: Mapping[str, Header], name: str, shape: Shape, expert: int | None = None
    ) -> None:
        self.name = name
        self.shape = shape
        """What config.json implies for the weights."""
        self._headers = headers
        self._expert = expert

    def spellings(self) -> tuple[str, ...]:
        """The names that a pattern in config.json may know this module by."""
        inside = self.name.replace("model.", "model.language_model.", 1)
        return self.name, inside, f"language_model.{self.name}"

    def tensor_name(self, last: str) -> str:
        if self._expert is None:
            return f"{self.name}.{last}"
        return self.name + f"_{last}".removeprefix("_weight")

    def has(self, last: str) -> bool:
        return self.tensor_name(last) in self._headers

    def check(
        self, last: str, dtypes: tuple[str, ...], *shapes: Shape, implied_by: str = "config.json"
    ) -> Header:
        """The usual type and shape come first."""
        header = self._header(last)
        if header.dtype not in dtypes:
            raise StartupError(
                f"the tensor {header.name} is {header.dtype}, "
                f"but {implied_by} implies {' or '.join(dtypes)}"
            )
        if header.shape not in shapes:
            raise StartupError(
                f"the tensor {header.name} has shape {list(header.shape)}, "
                f"but {implied_by} implies {list(shapes[0])}"
            )
        return header

    def read(self, last: str) -> Tensor:
        return self._header(last).map()

    def _header(self, last: str) -> Header:
        name, expert = self.tensor_name(last), self._expert
        if (header := self._headers.get(name)) is None:
            raise StartupError(f"the weights lack the tensor {name}")
        if expert is None:
            return header
        if not header.shape or expert >= header.shape[0]:
            raise StartupError(
                f"the tensor {header.name} has shape {list(header.shape)}, "
                f"so it lacks expert {expert}"
            )
        shape = header.shape[1:]
        size = prod(shape) * DTYPES.get(header.dtype, torch.uint8).itemsize
        offset = header.offset + expert * size
        return Header(f"{header.name}[{expert}]", header.dtype, shape, header.file, offset)
