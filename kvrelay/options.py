"""Command-line options made from settings classes, so that each is declared once."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import ByteSize, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from pydantic_settings import BaseSettings

from engine.errors import StartupError
from engine.speculation.config import SpeculativeConfig

S = TypeVar("S", bound=BaseSettings)
Command = Callable[..., None]

LABELS, NOTES = "kvrelay.labels", "kvrelay.notes"
"""Keys of a command's `ctx.meta`: how and where each field was given, and lines for the log."""

_METAVARS: dict[Any, str] = {
    int: "N",
    float: "X",
    ByteSize: "SIZE",
    Path: "PATH",
    SpeculativeConfig: "JSON",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"KVRELAY_{name.upper()}"


def with_settings(*, omit: Collection[str] = ()) -> Callable[[Command], Command]:
    """Turn each parameter that is a settings class into one option per field.

    Where two classes have a field of one name, the first describes it and both get the value.
    The fields in `omit` keep their defaults, whatever the environment says.
    """

    def decorate(command: Command) -> Command:
        classes: dict[str, type[BaseSettings]] = {}
        ctx = inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
        parameters = {"ctx": ctx}
        for name, parameter in inspect.signature(command).parameters.items():
            kind = parameter.annotation
            if isinstance(kind, type) and issubclass(kind, BaseSettings):
                classes[name] = kind
                for field, info in kind.model_fields.items():
                    if field not in omit:
                        parameters.setdefault(field, _parameter(field, info))
            else:
                parameters[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)
        plain = inspect.signature(command).parameters.keys() - classes.keys()

        @functools.wraps(command)
        def run(**given: Any) -> None:
            for name in omit:
                os.environ.pop(variable(name), None)
            labels = given["ctx"].meta.get(LABELS)
            built = {name: load(kind, given, labels) for name, kind in classes.items()}
            command(**built, **{name: given[name] for name in plain})

        run.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
        run.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return run

    return decorate


def load(kind: type[S], given: dict[str, Any], labels: Mapping[str, str] | None = None) -> S:
    """Read settings from the command line, else the environment. A bad value gives one line."""
    values = {k: v for k, v in given.items() if k in kind.model_fields and v is not None}
    try:
        return kind(**values)
    except ValidationError as error:
        spelled = {name: flag(name) for name in values} | dict(labels or {})
        raise StartupError("; ".join(_complaints(kind, error, spelled))) from None


def environment(settings: BaseSettings) -> dict[str, str]:
    """The variables that give another process the values that were set here."""
    variables = {}
    for name in settings.model_fields_set:
        value = getattr(settings, name)
        value = value.get_secret_value() if isinstance(value, SecretStr) else value
        if (value := to_jsonable_python(value)) is not None:
            variables[variable(name)] = value if isinstance(value, str) else json.dumps(value)
    return variables


def metavar(field: FieldInfo) -> str:
    """What stands for an option's value in the help; nothing for a switch."""
    kinds = _kinds(field)
    if bool in kinds:
        return ""
    for kind in kinds:
        if get_origin(kind) is Literal:
            return "|".join(map(str, get_args(kind)))
    return next((_METAVARS[kind] for kind in kinds if kind in _METAVARS), "TEXT")


def shown_default(field: FieldInfo) -> str | None:
    default = field.default
    if field.is_required() or default is None:
        return None
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, int) and ByteSize in _kinds(field):
        return ByteSize(default).human_readable().replace(".0", "")
    return f"{default:g}" if isinstance(default, float) else str(default)


def _kinds(field: FieldInfo) -> tuple[Any, ...]:
    return (field.annotation, *get_args(field.annotation))


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    default = shown_default(field)
    text = f"{field.description} Default: {default}." if default else field.description
    # Typer passes on text, or None for an absent option. pydantic parses it and adds defaults.
    kind: Any = str | None
    if name == "model":
        info = typer.Argument(metavar="MODEL", help=text, show_default=False)
    elif bool in _kinds(field):
        kind = bool | None
        info = typer.Option(f"{flag(name)}/{flag('no_' + name)}", help=text, show_default=False)
    else:
        info = typer.Option(flag(name), metavar=metavar(field), help=text, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, info]
    )


def _complaints(
    kind: type[BaseSettings], error: ValidationError, labels: Mapping[str, str]
) -> Iterator[str]:
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ")
        reason = reason[0].lower() + reason[1:]
        if not problem["loc"]:
            yield reason
            continue
        name = str(problem["loc"][0])
        field = kind.model_fields[name]
        if problem["type"] == "missing":
            spelled = "MODEL" if name == "model" else flag(name)
            yield f"{spelled} (or {variable(name)}) is missing. {field.description}"
            continue
        if problem["type"].startswith("byte_size"):
            reason = "expected a size such as 512MiB or 2GB"
        elif problem["type"] == "string_pattern_mismatch":
            reason += f". {field.description}"
        value = "" if SecretStr in _kinds(field) else f" {problem['input']!r}"
        if SpeculativeConfig in _kinds(field) and problem["loc"][1:]:
            value = f" {problem['loc'][1]}{value}"
        yield f"{labels.get(name, variable(name))}{value}: {reason}"
