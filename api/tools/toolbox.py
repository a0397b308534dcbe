"""A request's tools as the model gets them. It knows only functions, each under one name."""

import hashlib

from msgspec import Struct
from msgspec.structs import replace

from api import limits
from api.refusals import Ignore
from api.tools import custom
from api.tools.offer import MAX_NAME_LENGTH, NAME_LETTER, Function, ToolOffer
from protocol.errors import ApiError, bad_request


class Alias(Struct, frozen=True):
    """How the client knows a tool that the model knows as a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    def __init__(self, ignore: Ignore) -> None:
        self.ignore = ignore
        self.functions: list[Function] = []
        self.aliases: dict[str, Alias] = {}
        """By the name that the model calls."""
        self._names: dict[tuple[str, str | None], str] = {}
        self._enforced: dict[str, Function] = {}
        self._introductions: dict[str, str] = {}
        self._left_out: str | None = None

    def add(self, function: Function, namespace: str | None = None) -> None:
        self._add(function, Alias(function.name, namespace))

    def add_custom(
        self,
        tool: Function,
        grammar: custom.InputGrammar | None,
        param: str,
        namespace: str | None = None,
    ) -> None:
        """Only the name and the description of `tool` are read. `param` names the grammar."""
        shown = self._add(custom.as_function(tool, grammar), Alias(tool.name, namespace, True))
        if grammar and (enforced := custom.with_grammar(shown, grammar, param, self.ignore)):
            self._enforced[shown.name] = enforced

    def describe_namespace(self, namespace: str, description: str | None) -> None:
        """The model reads the description once, with the namespace's first tool."""
        if description:
            prefix = _flat_name("", namespace)
            self._introductions[namespace] = f"About the tools named {prefix}*: {description}"

    def leave_out(self, param: str, type: str) -> None:
        self._left_out = type
        self.ignore(param, f"{type[:64]} is a built-in tool, which this server does not run")

    def name_of(self, name: str, namespace: str | None) -> str:
        """What the model calls a tool. An earlier turn may have had tools that this one lacks."""
        return self._names.get((name, namespace or None)) or _flat_name(name, namespace)

    def names_in(self, namespace: str) -> list[str]:
        return [name for name, alias in self.aliases.items() if alias.namespace == namespace]

    def chosen(self, name: str, namespace: str | None = None) -> str:
        """`tool_choice` may say `namespace.name`, or only the name if no other tool has it."""
        if namespace or (name, None) in self._names:
            return self.name_of(name, namespace)
        found = [
            flat
            for flat, alias in self.aliases.items()
            if name in (alias.name, f"{alias.namespace}.{alias.name}")
        ]
        if len(found) > 1:
            message = f"tool_choice names {name!r}, which is in several namespaces."
            raise bad_request(f"{message} Give it as namespace.name.", "tool_choice")
        return found[0] if found else name

    def offer(self, mode: str, names: list[str] | None, parallel: bool) -> ToolOffer | None:
        if mode == "required" and self._left_out and not self.functions:
            raise cannot_force(self._left_out)
        offer = ToolOffer.of(self.functions, mode, names, parallel)
        return offer and offer.held_to(self._enforced)

    def _add(self, function: Function, alias: Alias) -> Function:
        if (alias.name, alias.namespace) in self._names:
            raise bad_request(f"Two tools have the same name, {alias.name!r}.", "tools")
        if len(self.functions) == limits.MAX_TOOLS:
            raise bad_request(f"There are more than {limits.MAX_TOOLS} tools.", "tools")
        name = _flat_name(alias.name, alias.namespace)
        if name in self.aliases:
            name = _told_apart(name, f"{alias.namespace}.{alias.name}")
        function = replace(function, name=name)
        if about := self._introductions.pop(alias.namespace or "", None):
            function.description = f"{function.description or ''}\n\n{about}".lstrip()
        self._names[alias.name, alias.namespace] = name
        self.aliases[name] = alias
        self.functions.append(function)
        return function


def cannot_force(type: str) -> ApiError:
    message = f"tool_choice forces the built-in tool {type[:64]!r}, which this server does not run."
    return bad_request(message, "tool_choice", "unsupported_parameter")


def _flat_name(name: str, namespace: str | None) -> str:
    """Several families write a dot before a name, so the two parts are joined by underscores."""
    if not namespace:
        return name
    prefix = "".join(NAME_LETTER.findall(namespace[:MAX_NAME_LENGTH])).rstrip("_")
    flat = f"{prefix}__{name}"
    return flat if len(flat) <= MAX_NAME_LENGTH else _told_apart(flat, f"{namespace}.{name}")


def _told_apart(name: str, full_name: str) -> str:
    return f"{name[: MAX_NAME_LENGTH - 9]}_{hashlib.sha256(full_name.encode()).hexdigest()[:8]}"
