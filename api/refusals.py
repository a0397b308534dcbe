"""What a request asks for and kvrelay cannot honour. It is refused, or ignored and reported."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from protocol.errors import unsupported

Refused = Annotated[Any, Meta(description="Not supported: refused unless it changes nothing.")]
Ignore = Callable[[str, str], None]
"""Reports a field, and why it is not honoured, in the account. See `RequestContext.ignore`."""


def refuse_unsupported(part: Struct, param: str = "") -> None:
    """Raise if a `Refused` field is set. `param` is where this part stands in the request."""
    for attribute, name in _refused_fields(type(part)):
        value = getattr(part, attribute)
        # `is not False` lets 0 be refused: it equals False in Python, but it can be a real value.
        if value is not False and value not in (None, "", []):
            raise unsupported(f"{param}.{name}" if param else name)


@functools.cache
def _refused_fields(kind: type[Struct]) -> list[tuple[str, str]]:
    return [(f.name, f.encode_name) for f in structs.fields(kind) if f.type == Refused]
