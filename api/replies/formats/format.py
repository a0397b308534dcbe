"""What a format of replies must do: write calls, read a reply, and hold the model to one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec import Struct

from api.replies.lark import Lark
from api.replies.parser import ReplyParser, ReplyShape, Signature, Think
from api.replies.scanner import Scan
from api.requests.options import Schema
from protocol.jobs import Grammar

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Call(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    parsed: Any
    """The arguments as an object. If they are not valid JSON, it is their text again."""

    @property
    def named_arguments(self) -> dict[str, Any]:
        """A model may have broken a call off, and a format without JSON must still show it."""
        return self.parsed if isinstance(self.parsed, dict) else {"arguments": self.parsed}


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """What a grammar is to enforce."""

    shape: ReplyShape
    content: Grammar | None
    schemas: dict[str, Schema]
    """The enforceable schema of each tool that may be called."""
    required: bool
    unenforced: Callable[[str, str], None]
    """Takes a tool's name, and a keyword of its schema that the format cannot enforce."""


@dataclass(frozen=True, kw_only=True)
class ReplyFormat(ABC):
    channels: ClassVar[Think | None] = None
    """Where reasoning and content begin, if the format lays out those too, and not only calls."""
    efforts: ClassVar[tuple[str, ...]] = EFFORTS
    """The reasoning efforts that the model knows."""

    parsers: tuple[str, ...]
    """The values of `--tool-call-parser` that mean it. Formats that share one are told apart by
    the template."""
    signs: tuple[str, ...] = ()
    """A template that has all of these teaches the format, even if it writes no calls itself.
    White space does not count."""

    @property
    @abstractmethod
    def markers(self) -> tuple[str, ...]:
        """The fixed text of a reply. It must name every token that the parser needs to see."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The calls as the model writes them."""

    @abstractmethod
    def read(self, reply: ReplyParser) -> Scan[None]:
        """Read a whole reply."""

    @abstractmethod
    def rule(self, lark: Lark, constraint: Constraint) -> str:
        """An expression for a whole reply."""

    def signature(self, schema: Schema, enforced: bool) -> Signature:
        """What `read` must know of a tool's parameters. JSON shows its types by itself."""
        return {}

    def call_id(self, id: str, name: str, number: int) -> str:
        """The id that the template gets for the conversation's call number `number`."""
        return id
