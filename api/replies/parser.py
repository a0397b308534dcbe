"""Splits an assistant's text, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from api.replies.scanner import Scan, Scanner

Kind = Literal["content", "reasoning", "call", "arguments"]
Piece = tuple[Kind, str]
"""A "call" carries the function's name, and the "arguments" that follow are its own, as JSON."""
Thinking = Literal["no", "maybe", "begun"]
Signature = dict[str, list[str]]
"""The JSON types that each parameter of a tool may have. Those under "" are for any other name."""


class Think(NamedTuple):
    """The markers around reasoning."""

    start: str
    end: str


THINK_TAGS = Think("<think>", "</think>")


@dataclass(frozen=True)
class Spacing:
    """White space that the template adds when it writes an answer back.

    The parser leaves it out, or the next prompt would have it twice, and miss the cache.
    """

    after_reasoning: str = ""
    before_calls: str = ""


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What an answer may hold besides content."""

    thinking: Thinking
    format: str
    """A key of `FORMATS`."""
    tools: dict[str, Signature] = field(default_factory=dict)
    parallel: bool = True
    think: Think = THINK_TAGS
    spacing: Spacing = Spacing()


class ReplyParser:
    """One answer. Its format reads `scanner`, and reports here what it finds.

    Text that looks like a call, but names no offered tool or is malformed, stays content.
    """

    def __init__(
        self, shape: ReplyShape, pieces: list[Piece], read: Callable[["ReplyParser"], Scan[None]]
    ) -> None:
        self.shape = shape
        self.scanner = Scanner()
        self.is_reasoning = shape.thinking == "begun"
        self.is_complete = False
        """The one call that was allowed has been read, as far as the text goes."""
        self.is_cut_off = False
        """The text has ended at a limit, and not because the model was done."""
        self._pieces = pieces
        self._scan = read(self)

    def feed(self, text: str, *, last: bool = False, cut_off: bool = False) -> None:
        self.scanner.text += text
        self.scanner.ended = last
        self.is_cut_off = cut_off
        next(self._scan, None)

    def content(self, text: str) -> None:
        self._emit("content", text)

    def reasoning(self, text: str) -> None:
        self._emit("reasoning", text)

    def begin_call(self, name: str) -> bool:
        """Returns whether the tool was offered. If so, what was read can no longer be content."""
        if name not in self.shape.tools:
            return False
        self.scanner.record = None
        self._emit("call", name)
        return True

    def arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append((kind, text))
