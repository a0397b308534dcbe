"""Stands in for weights that are not downloaded, so that a survey can tell their size."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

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
        super().__init__([], format)

    def digest(self) -> str:
        raise StartupError("the weights are not downloaded")

    def _list(self) -> Iterable[Header]:
        return (Header(name, "", ()) for name in self._names)

    def _storage(self, format: Format, module: Module) -> Storage | None:
        if self._names:
            storage = super()._storage(format, module)
        else:
            storage = None if _is_left_out(format, module) else format.check(module)
        return storage._replace(group_index=None) if storage else None


def _is_left_out(format: Format, module: Module) -> bool:
    return any(
        re.match(pattern[3:], name)
        if pattern.startswith("re:")
        else fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
        for pattern in (*_RARELY_QUANTIZED, *format.left_out())
        for name in module.spellings()
    )
