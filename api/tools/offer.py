"""The tools of one request, and what the model must do with them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from api.refusals import Refused
from protocol.errors import bad_request

NAME_LETTER = re.compile(r"[A-Za-z0-9_.:-]")
MAX_NAME_LENGTH = 128
Name = Annotated[str, Meta(pattern=f"^{NAME_LETTER.pattern}+$", max_length=MAX_NAME_LENGTH)]


class Function(Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: Refused = None


@dataclass(frozen=True)
class ToolOffer:
    shown: list[Function]
    callable: list[Function]
    required: bool
    parallel: bool

    @classmethod
    def of(
        cls, functions: list[Function], mode: str, names: list[str] | None, parallel: bool
    ) -> Self | None:
        """`mode` is none, auto or required; `names` narrows the choice. None if nothing is left."""
        known = {function.name: function for function in functions}
        if len(known) < len(functions):
            raise bad_request("Two tools have the same name.", "tools")
        for name in names or []:
            if name not in known:
                raise bad_request(
                    f"tool_choice names {name[:128]!r}, which is not in tools.", "tool_choice"
                )
        allowed = functions if names is None else [known[name] for name in dict.fromkeys(names)]
        required = mode == "required"
        if required and not allowed:
            raise bad_request("tool_choice requires a call, but there are no tools.", "tool_choice")
        if mode == "none" or not allowed:
            return None
        # A grammar enforces a required choice, so the prompt can stay as it is, and stay cached.
        return cls(functions if required else allowed, allowed, required, parallel)

    def held_to(self, stricter: Mapping[str, Function]) -> Self:
        """Enforce these definitions, by name, in place of the ones that the model is shown."""
        return replace(self, callable=[stricter.get(f.name, f) for f in self.callable])
