"""Reading a text that is still being written.

A `Scan` is a generator that yields when it needs more text. So a parser is written as if it had
the whole text, and gives the same result however the text was cut.
"""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from api.replies.markers import Markers

T = TypeVar("T")
Scan = Generator[None, None, T]
Emit = Callable[[str], None]


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not yet read."""
        self.ended = False
        self.record: list[str] | None = None
        """While set, it collects what is read, for a parser that may have to give it back."""

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self.record is not None:
            self.record.append(taken)
        return taken

    def put_back(self, text: str) -> None:
        """Undo a `take`. It must not have been recorded."""
        self.text = text + self.text

    def read_again(self, pieces: Iterable[str], scan: Scan[None]) -> None:
        """Give `scan` the end of the text once more. In one piece, each `take` would copy it."""
        rest, self.ended = iter(pieces), False
        for _ in scan:
            piece = next(rest, None)
            self.text += piece or ""
            self.ended = piece is None

    def peek(self) -> Scan[str]:
        """The next character; empty at the end."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def accept(self, markers: Markers, *, or_cut_off: bool = False) -> Scan[str]:
        """Read the longest marker that stands next. With `or_cut_off`, the text may end in it."""
        while not self.ended and markers.could_begin(self.text):
            yield
        if or_cut_off and markers.could_begin(self.text):
            return self.take(len(self.text))
        return self.take(next((len(m) for m in markers.all if self.text.startswith(m)), 0))

    def span(self, belongs: Callable[[str], bool]) -> Scan[str]:
        letters = []
        while (letter := (yield from self.peek())) and belongs(letter):
            letters.append(self.take(1))
        return "".join(letters)

    def spaces(self) -> Scan[str]:
        return self.span(str.isspace)

    def until(self, markers: Markers, emit: Emit, *, or_cut_off: bool = False) -> Scan[str]:
        """Emit the text before the next marker. Returns the marker, or nothing if the text ends.

        With `or_cut_off`, the start of a marker in which the text ends is dropped.
        """
        while (hit := markers.find(self.text)) is None:
            emit(self.take(markers.safe_length(self.text)))
            if self.ended:
                rest = self.take(len(self.text))
                emit("" if or_cut_off else rest)
                return ""
            yield
        emit(self.take(hit[0]))
        return self.take(len(hit[1]))

    def json_value(self, emit: Emit) -> Scan[None]:
        """Emit one JSON value. This only finds where it ends, and does not validate it."""
        if (yield from self.peek()) not in ('"', "{", "["):
            emit((yield from self.span(lambda letter: letter.isalnum() or letter in "+-.")))
            return
        depth, in_string, escaped = 0, False, False
        while (yield from self.peek()):
            for count, letter in enumerate(self.text, 1):
                if escaped:
                    escaped = False
                elif letter == '"':
                    in_string = not in_string
                elif in_string:
                    escaped = letter == "\\"
                else:
                    depth += (letter in "{[") - (letter in "}]")
                if depth == 0 and not in_string:
                    emit(self.take(count))
                    return
            emit(self.take(len(self.text)))
