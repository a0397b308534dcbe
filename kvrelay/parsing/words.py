"""Splits a command line into options and their values, in any of vLLM's spellings."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from engine.errors import StartupError
from kvrelay.parsing.vllm_options import OFF, ON, SHORT

_OPTION = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class Given:
    """One option. A switch has the value ON or OFF."""

    name: str
    """With dashes, and without `no-`. After a dot come the keys of a JSON value."""
    values: list[str]
    spelled: str
    """As the user wrote it."""
    place: str = ""
    """Its file and line."""

    @property
    def label(self) -> str:
        return f"{self.place}: {self.spelled}" if self.place else self.spelled

    @property
    def text(self) -> str:
        return ",".join(self.values)


@dataclass
class Words:
    options: list[Given] = field(default_factory=list)
    plain: list[str] = field(default_factory=list)
    """The words that belong to no option."""


def option_name(spelled: str) -> tuple[str, bool]:
    """The name that a flag or a file's key stands for, and whether it has `no-` before it."""
    flag, dot, keys = spelled.partition(".")
    name = SHORT.get(flag) or flag.removeprefix("--").replace("_", "-")
    return name.removeprefix("no-") + dot + keys, name.startswith("no-")


def split(
    args: list[str], switches: Collection[str], single: Collection[str], several: Collection[str]
) -> Words:
    """`switches` take no value and `single` take one. Others take all up to the next option.

    The first value of `single` and of `several` may look like an option, as a key may.
    """
    words, rest = Words(), deque(args)
    while rest:
        word = rest.popleft()
        if word == "--":
            words.plain += rest
            break
        if not _OPTION.match(word):
            words.plain.append(word)
            continue
        spelled, equals, value = word.partition("=")
        if level := re.fullmatch(r"-O(\w+)", word):  # as in -O3
            spelled, equals, value = "-O", "=", level[1]
        name, negated = option_name(spelled)
        if negated and name in single:
            raise StartupError(f"{spelled} is no option: --{name} takes a value, so leave it out")
        if negated and equals:
            raise StartupError(f"{spelled} takes no value")
        if equals:
            values = [value]
        elif negated or name in switches:
            values = [OFF if negated else ON]
        elif (name in single and name not in several) or "." in name:
            values = [rest.popleft()] if rest else []
        else:
            values = [rest.popleft()] if rest and name in several else []
            while rest and rest[0] != "--" and not _OPTION.match(rest[0]):
                values.append(rest.popleft())
        words.options.append(Given(name, values, spelled))
    return words


def join_dotted(options: Iterable[Given]) -> list[Given]:
    """`--a.b 1 --a.c x` becomes `--a '{"b": 1, "c": "x"}'`, which replaces any earlier `--a`."""
    joined, objects = [], dict[str, dict[str, Any]]()
    for option in options:
        name, *keys = option.name.split(".")
        if keys and option.values:
            inner = objects.setdefault(name, {})
            for key in keys[:-1]:
                if not isinstance(inner.get(key), dict):
                    inner[key] = {}
                inner = inner[key]
            inner[keys[-1]] = _json_or_text(option.text)
            option = replace(option, values=[json.dumps(objects[name])])
        joined.append(replace(option, name=name))
    return joined


def _json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
