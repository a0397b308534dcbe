"""What a check finds, and how it is printed."""

from typing import Any, Literal

from msgspec import Struct
from pydantic import ByteSize

from kvrelay.output import printable

Status = Literal["ok", "skip", "warn", "fail"]


class Finding(Struct, frozen=True):
    status: Status
    check: str
    detail: str
    advice: str | None = None
    """What to do. Every finding that is not "ok" has it."""
    data: dict[str, Any] = {}
    """The figures behind `detail`, for scripts."""

    def __str__(self) -> str:
        line = f"{self.status.upper():<5} {self.check:<13} {printable(self.detail)}"
        return f"{line}\n{'':<17}-> {printable(self.advice)}" if self.advice else line


def size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")
