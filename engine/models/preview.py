"""Stands in for weights that are not downloaded, so that a survey can tell their size."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import combinations

from engine.errors import StartupError
from engine.models.tensors import Tensors
from engine.weights.format import Format, Storage
from engine.weights.stored import Header, Module, Shape

_RARELY_QUANTIZED = ("embed_tokens", "lm_head", "gate", "router", "shared_expert_gate")


class _AssumedModule(Module):
    def check(
        self, last: str, dtypes: tuple[str, ...], *shapes: Shape, implied_by: str = "config.json"
    ) -> Header:
        if self._headers and not self.has(last):
            raise StartupError(f"the weights lack the tensor {self.tensor_name(last)}")
        return Header(self.tensor_name(last), dtypes[0], shapes[0])


class AssumedTensors(Tensors):
    """Every tensor has its usual type and shape. `names` are the index's, if there is one."""

    module_type = _AssumedModule

    def __init__(self, names: list[str], format: Format | None) -> None:
        self._names = names
        self._left_out = _LeftOut((*_RARELY_QUANTIZED, *(format.left_out() if format else ())))
        super().__init__([], format)

    def digest(self) -> str:
        raise StartupError("the weights are not downloaded")

    def _list(self) -> Iterable[Header]:
        return (Header(name, "", ()) for name in self._names)

    def _storage(self, format: Format, module: Module) -> Storage | None:
        if self._names:
            storage = super()._storage(format, module)
        elif any(name in self._left_out for name in module.spellings()):
            storage = None
        else:
            storage = format.check(module)
        return storage._replace(group_index=None) if storage else None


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
