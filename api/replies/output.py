"""Turns one choice's tokens into text: whole characters, stop strings and tool calls.

Everything is decided token by token, so nothing depends on how the tokens were batched.
"""

import codecs
from dataclasses import dataclass

from api.model.vocabulary import Vocabulary
from api.replies.formats import FORMATS
from api.replies.markers import Markers
from api.replies.parser import Piece, ReplyParser, ReplyShape
from protocol.jobs import Token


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
    hides_reasoning: bool = False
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
        self.stop_string: str | None = None
        """The one that ended the choice, if one did."""
        self.count = 0
        self.reasoning_count = 0
        self.is_first = True
        """Nothing has been cleared yet, so the next chunk is the choice's first."""
        # These hold what is new since `clear`.
        self.pieces: list[Piece] = []
        self.tokens: list[Token] = []
        self.offsets: list[int] = []
        """Where each of `tokens` starts in the choice's text."""
        self.starts: list[int] = []
        """With logprobs, where each of `tokens` starts in `pieces`."""
        self._rules = rules
        self._length = 0
        self._held = ""
        self._detokenizer = Detokenizer(rules.vocabulary, rules.hidden, rules.opens_text)
        self._has_calls = False
        self._parsed: list[Piece] = []
        shape = rules.shape
        self._parser = shape and ReplyParser(shape, self._parsed, FORMATS[shape.format].read)

    def clear(self) -> None:
        self.is_first = False
        self.pieces.clear()
        self.tokens.clear()
        self.offsets.clear()
        self.starts.clear()

    def add(self, token: Token) -> None:
        rules = self._rules
        self.count += 1
        self.tokens.append(token)
        self.offsets.append(self._length)
        if token.logprob:
            self.starts.append(len(self.pieces))
        self.finish = token.finish
        silent = token.finish == "stop" and not rules.keep_stop
        text = "" if silent else self._detokenizer.add(token.id)
        if token.finish:
            text += self._detokenizer.flush()
        self._length += len(text)
        if self._parser:
            self._parse(text, self._parser)
        else:
            self._add_content(text)
        if self.finish:
            self._release_held()
            if self.finish == "stop" and self._has_calls:
                self.finish = "tool_calls"

    def _parse(self, text: str, parser: ReplyParser) -> None:
        hides = self._rules.hides_reasoning
        was_reasoning = parser.is_reasoning
        parser.feed(text, last=self.finish is not None, cut_off=self.finish == "length")
        if was_reasoning or parser.is_reasoning:
            self.reasoning_count += 1
            if hides:  # Token ids and logprobs would spell the reasoning out.
                del self.tokens[-1], self.offsets[-1], self.starts[-1:]
        for kind, piece in self._parsed:
            if kind == "content":
                if self._add_content(piece):
                    break
            elif kind != "reasoning" or not hides:
                self._release_held()
                self._has_calls |= kind == "call"
                self.pieces.append((kind, piece))
        else:
            if parser.is_complete and not self.finish:  # The limit may have cut the call off.
                self.finish = "tool_calls"
        self._parsed.clear()

    def _add_content(self, text: str) -> bool:
        """Returns whether a stop string ended the choice. Reasoning and calls are not searched."""
        rules, hit = self._rules, None
        if rules.stop:
            text, self._held = self._held + text, ""
            if self.count > rules.min_tokens and (hit := rules.stop.find(text)):
                self.finish = "stop"
                at, self.stop_string = hit
                text = text[: at + len(self.stop_string) if rules.keep_stop else at]
            else:
                safe = rules.stop.safe_length(text)
                text, self._held = text[:safe], text[safe:]
        if text:
            self.pieces.append(("content", text))
        return hit is not None

    def _release_held(self) -> None:
        """Emit the text that was held back as the possible start of a stop string."""
        if self._held:
            self.pieces.append(("content", self._held))
            self._held = ""
