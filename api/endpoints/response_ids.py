"""The ids of a response and its items.

An item's id holds its response's id and its place. So a store needs no index of items, and a proxy
that takes a response over gives its items the same ids.
"""

import re
from typing import Literal, NamedTuple

Side = Literal["input", "output"]

_RESPONSE = re.compile(r"resp_[0-9a-f]{24}")
_ITEM = re.compile(r"[a-z]+_([0-9a-f]{24})(i?)[0-9]+")


class Place(NamedTuple):
    response: str
    side: Side


def is_response_id(text: str) -> bool:
    return bool(_RESPONSE.fullmatch(text))


def item_id(prefix: str, response: str, side: Side, index: int) -> str:
    return f"{prefix}_{response.removeprefix('resp_')}{'i' if side == 'input' else ''}{index}"


def place_of(item: str) -> Place | None:
    parts = _ITEM.fullmatch(item)
    return Place(f"resp_{parts[1]}", "input" if parts[2] else "output") if parts else None
