"""Reads slices of a checkpoint's tensors, under the one spelling that the families use."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from torch import Tensor

from engine.models.files import content_digest
from engine.weights.cuts import Cut
from engine.weights.format import Format, Storage, as_slice
from engine.weights.stored import FLOATS, Header, Module, read_headers

WRAPPER = "language_model."  # in the names of a model that also has a vision tower
EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj")
_FUSED = (".experts.gate_up_proj", ".experts.gate_up_proj_blocks")


class Slice(NamedTuple):
    """Part of a stored tensor; a matrix is `[outputs, inputs]`. None takes a whole dimension."""

    name: str
    shape: tuple[int, ...]
    """What config.json implies for the whole tensor."""
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False

    @property
    def size(self) -> tuple[int, ...]:
        cuts = zip(self.shape, (self.rows, self.columns), strict=False)
        size = (*(whole if cut is None else len(cut) for whole, cut in cuts), *self.shape[2:])
        return size[::-1] if self.transposed else size


class _Place(NamedTuple):
    """Where a slice's rows are stored."""

    module: Module
    last_name: str
    rows: range | None
    inputs_first: bool = False


class Tensors:
    """Creating one reads only the files' headers. Tensors that nobody asks for are ignored."""

    module_type = Module

    def __init__(self, files: list[Path], format: Format | None = None) -> None:
        self.files = files
        self.format = format
        self._name({header.name.replace(WRAPPER, ""): header for header in self._list()})
        self._storages: dict[str, Storage | None] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def renamed(self, old: str, new: str) -> Self:
        """The same tensors, with another prefix on those whose names begin with `old`."""
        twin, headers = copy.copy(self), self._headers
        moved = {new + name[len(old) :]: headers[name] for name in self if name.startswith(old)}
        twin._name(headers | moved)
        return twin

    def stored_name(self, name: str) -> str:
        """A tensor's name as its file spells it."""
        return self._headers[name].name

    def digest(self) -> str:
        """The hash that identifies these weights in every KV key. Computing it reads them all."""
        digest = content_digest(self.files)
        if self.format is None:
            return digest
        # The same bytes are other weights under other settings, such as GPTQ's two versions.
        return hashlib.sha256(msgspec.json.encode([digest, self.format])).hexdigest()

    def check_whole(self) -> None:
        """Called after the model has checked its tensors. A checkpoint may hold unused ones."""

    def check(self, part: Slice) -> None:
        if self.cut(part) is None:
            self.check_stored(part, "config.json")

    def check_stored(self, part: Slice, implied_by: str) -> None:
        module, last_name, _, inputs_first = self._locate(part)
        shape = module.shape[::-1] if inputs_first else module.shape
        module.check(last_name, FLOATS, shape, implied_by=implied_by)

    def cut(self, part: Slice) -> Cut | None:
        """The slice as it is quantized, if it is. Its tensors are checked."""
        if self.format is None or len(part.shape) != 2 or not part.name.endswith(".weight"):
            return None
        module, _, rows, _ = self._locate(part)
        if part.name not in self._storages:
            self._storages[part.name] = self._storage(self.format, module)
        if (storage := self._storages[part.name]) is None:
            return None
        rows, columns = rows or range(part.shape[0]), part.columns or range(part.shape[1])
        return Cut(self.format, module, storage, rows, columns, part.transposed)

    @contextmanager
    def mapped(self) -> Iterator[Callable[[Slice], Tensor]]:
        """A function that gives slices as floats. A tensor is unmapped with its last view."""
        yield self._view

    def _view(self, part: Slice) -> Tensor:
        if cut := self.cut(part):
            return cut.widen()
        module, last_name, rows, inputs_first = self._locate(part)
        tensor = module.read(last_name)
        if inputs_first:
            tensor = tensor.T
        if rows is not None:
            tensor = tensor[as_slice(rows)]
        if part.columns is not None:
            tensor = tensor[:, as_slice(part.columns)]
        return tensor.T if part.transposed else tensor

    def is_interleaved(self, experts: str) -> bool:
        """gpt-oss alternates its gates and ups, and stores floats as `[inputs, outputs]`."""
        return f"{experts}.gate_up_proj_bias" in self._headers

    def _name(self, headers: dict[str, Header]) -> None:
        self._headers = headers
        self._fused = {name.rpartition(".")[0] for name in headers if name.endswith(_FUSED)}

    def _list(self) -> Iterable[Header]:
        return (header for path in self.files for header in read_headers(path))

    def _storage(self, format: Format, module: Module) -> Storage | None:
        return format.check(module) if any(map(module.has, format.MARKS)) else None

    def _locate(self, part: Slice) -> _Place:
        name, _, last_name = part.name.rpartition(".")
        match = EXPERT.fullmatch(name) if self._fused else None
        if not match or match[1] not in self._fused:
            return _Place(self.module_type(self._headers, name, part.shape), last_name, part.rows)
        # One tensor holds the gates and ups of all experts, and another their downs.
        experts, expert, projection = match[1], int(match[2]), match[3]
        interleaved, size = self.is_interleaved(experts), part.shape[0]
        name, shape, rows = f"{experts}.down_proj", part.shape, range(size)
        if projection != "down":
            name, shape, up = f"{experts}.gate_up_proj", (2 * size, *shape[1:]), projection == "up"
            rows = range(up, 2 * size, 2) if interleaved else range(up * size, (up + 1) * size)
        if part.rows is not None:
            rows = rows[as_slice(part.rows)]
        module = self.module_type(self._headers, name, shape, expert)
        return _Place(module, last_name, rows, interleaved and last_name == "weight")
