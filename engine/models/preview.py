"""Stands in for weights that are not downloaded, so that a survey can tell their size."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.models.tensors import Slice, Tensors
from engine.weights.cuts import Cut
from engine.weights.format import Format, Storage, as_slice
from engine.weights.stored import Header, Module, Shape

_RARELY_QUANTIZED = ("embed_tokens", "lm_head", "gate", "router", "shared_expert_gate")


class _AssumedModule(Module):
    def check(
        self, last: str, dtypes: tuple[str, ...], *shapes: Shape, implied_by: str = "config.json"
    ) -> Header:
        if self._headers and not self.has(last):
            raise StartupError(f"the weights lack the tensor {self.tensor_name(last)}")
        return Header(self.tensor_name(last), dtypes[0], shapes[0])


class _AssumedCut(Cut):
    def groups(self) -> Tensor:
        """Act-order is taken to be a random order, which sets how much the ranks pad groups."""
        scheme, _, group_index = self.storage
        if not (group_index and scheme.group):
            return super().groups()
        return _shuffled(self.module.shape[1])[as_slice(self.columns)] // scheme.group


class AssumedTensors(Tensors):
    """Every tensor has its usual type and shape. `names` are the index's, if there is one."""

    module_type = _AssumedModule

    def __init__(self, names: list[str], format: Format | None) -> None:
        self._names = names
        self._left_out = _LeftOut((*_RARELY_QUANTIZED, *(format.left_out() if format else ())))
        super().__init__([], format)

    def digest(self) -> str:
        raise StartupError("the weights are not downloaded")

    def cut(self, part: Slice) -> Cut | None:
        cut = super().cut(part)
        return _AssumedCut(*cut) if cut else None

    def _list(self) -> Iterable[Header]:
        return (Header(name, "", ()) for name in self._names)

    def _storage(self, format: Format, module: Module) -> Storage | None:
        if self._names:
            return super()._storage(format, module)
        left_out = any(name in self._left_out for name in module.spellings())
        return None if left_out else format.check(module)


@cache
def _shuffled(size: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))


class _LeftOut:
    """The modules that config.json says are not quantized. It may name thousands, one by one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._globs: list[str] = []
        self._expressions: list[str] = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._expressions.append(pattern[3:])
            elif set(pattern) & set("*?["):
                self._globs.append(f"*.{pattern.strip('.')}.*")
            else:
                self._names.add(pattern.strip("."))

    def __contains__(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[a:b]) for a, b in combinations(range(len(parts) + 1), 2))
        return (
            not self._names.isdisjoint(runs)
            or any(fnmatchcase(f".{name}.", glob) for glob in self._globs)
            or any(re.match(expression, name) for expression in self._expressions)
        )
