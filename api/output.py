"""One choice's tokens becoming text: whole characters, stop strings, tool calls.

Everything is decided token by token, so nothing depends on how the tokens were batched.
"""

import codecs
from dataclasses import dataclass

from api.jobs import Token
from api.markers import Markers
from api.reply_parser import Piece, ReplyParser, ReplyShape
from api.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class TextRules:
    vocabulary: Vocabulary
    hidden: frozenset[int]
    """Tokens that give no text."""
    stop: Markers | None = None
    keep_stop: bool = False
    min_tokens: int = 0
    opens_text: bool = False
    """The answer starts a text, rather than continuing the prompt's."""
    shape: ReplyShape | None = None


class Detokenizer:
    __slots__ = ("_hidden", "_opening", "_partial", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], opens_text: bool) -> None:
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._opening = opens_text
        self._partial = b""

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._hidden:
            return ""
        if self._opening:
            self._opening = False
            data = self._vocabulary.opening_bytes_of(token)
        else:
            data = self._partial + self._vocabulary.bytes_of(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        return self._partial.decode(errors="replace")


class Output:
    def __init__(self, index: int, rules: TextRules) -> None:
        self.index = index
        self.finish: str | None = None
        self.count = 0
        self.reasoning_count = 0
        # These three hold what is new since `clear`.
        self.pieces: list[Piece] = []
        self.tokens: list[Token] = []
        self.offsets: list[int] = []
        """Where each of `tokens` starts in the choice's text."""
        self._rules = rules
        self._length = 0
        self._held = ""
        self._detokenizer = Detokenizer(rules.vocabulary, rules.hidden, rules.opens_text)
        self._parser = ReplyParser(rules.shape, self.pieces) if rules.shape else None

    def clear(self) -> None:
        self.pieces.clear()
        self.tokens.clear()
        self.offsets.clear()

    def add(self, token: Token) -> None:
        rules = self._rules
        self.count += 1
        self.tokens.append(token)
        self.offsets.append(self._length)
        self.finish = token.finish
        silent = token.finish == "stop" and not rules.keep_stop
        text = "" if silent else self._detokenizer.add(token.id)
        if token.finish:
            text += self._detokenizer.flush()
        self._length += len(text)
        if rules.stop:
            text = self._before_stop(self._held + text, rules.stop)
        if self._parser:
            self._parse(text, self._parser)
        elif text:
            self.pieces.append(("content", text))

    def _before_stop(self, text: str, stop: Markers) -> str:
        if self.count > self._rules.min_tokens and (hit := stop.find(text)):
            self.finish = "stop"
            at, found = hit
            return text[: at + len(found) if self._rules.keep_stop else at]
        safe = len(text) if self.finish else stop.safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def _parse(self, text: str, parser: ReplyParser) -> None:
        was_reasoning = parser.is_reasoning
        parser.feed(text, last=self.finish is not None)
        self.reasoning_count += was_reasoning or parser.is_reasoning
        if parser.is_complete or (parser.calls and self.finish == "stop"):
            self.finish = "tool_calls"
