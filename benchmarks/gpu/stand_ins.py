"""Lets the engine be checked on a machine that has only torch, Triton and numpy.

The engine declares its plain data with msgspec, and imports two libraries to read files, which
random weights never call. `python -m benchmarks.gpu.stand_ins MODULE ...` runs a module that way.
"""

import dataclasses
import runpy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any


class _Struct:
    """A dataclass. It neither validates nor encodes."""

    _frozen = False

    def __init_subclass__(cls, frozen: bool = False, kw_only: bool = False, **_: Any) -> None:
        cls._frozen = cls._frozen or frozen
        for name, kind in cls.__annotations__.items():
            default = vars(cls).get(name)
            if isinstance(default, list | dict) and "ClassVar" not in str(kind):
                setattr(cls, name, dataclasses.field(default_factory=default.copy))
        dataclasses.dataclass(cls, frozen=cls._frozen, kw_only=kw_only)


def _convert(entries: dict[str, Any], kind: Any) -> Any:
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in entries.items() if name in known})


_STRUCTS = {"replace": dataclasses.replace}
_CONTENTS: dict[str, dict[str, Any]] = {
    "msgspec": {
        "Struct": _Struct,
        "Meta": lambda **_: None,
        "ValidationError": ValueError,
        "convert": _convert,
        "field": dataclasses.field,
        "to_builtins": dataclasses.asdict,
    },
    "safetensors": dict.fromkeys(["SafetensorError", "safe_open"]),
    "huggingface_hub": dict.fromkeys(["constants", "errors", "hf_hub_download"]),
}


def install() -> list[str]:
    """Stand in for those of the libraries that are missing, and return their names."""
    missing = [name for name in _CONTENTS if find_spec(name) is None]
    for name in missing:
        _add(name, _CONTENTS[name])
    if "msgspec" in missing:
        _add("msgspec.structs", _STRUCTS)
    return missing


def _add(name: str, contents: dict[str, Any]) -> None:
    def lacking(attribute: str) -> None:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(contents, __getattr__=lacking)


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
