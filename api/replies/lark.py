"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from api.requests.options import Schema
from api.schemas.text import schema_text
from protocol.jobs import Grammar

ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Each method returns an expression, and adds the rules that it needs.

    The lexer is greedy and never backs up. So free text must end at a special token, or be one
    lazy lexeme together with the marker that ends it.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the special tokens that a literal may hold. No free text matches one."""
        self._tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}

    def text(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", " | ".join(alternatives))

    def lexeme(self, expression: str) -> str:
        return self._named("LEXEME", expression)

    def lazy(self, expression: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self._named("lazy", self.lexeme(expression), "[lazy]")

    def json(self, schema: Schema | bool, root: Schema | None = None) -> str:
        return self.rule(f"%json {schema_text(schema, root)}")

    def embedded(self, grammar: Grammar) -> str:
        if grammar.kind == "json_schema":
            return self.rule(f"%json {grammar.text}")
        if grammar.kind == "regex":
            return self.rule(f"/{regex_to_lark(grammar.text)}/")
        if grammar.kind == "choice":
            return self.rule(*map(quoted, json.loads(grammar.text)))
        return self.rule(f"%lark {{\n{grammar.text}\n}}")

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else quoted(part)
            for part in self._token.split(text)
            if part
        )

    def optional(self, text: str) -> str:
        return f"({self.literal(text)})?" if text else ""

    def has_token(self, text: str) -> bool:
        return bool(self._token.search(text))

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """The expression `text`, which must be regular, and then the first `marker`."""
        token = self._token.search(marker)
        if token is None:
            return self.lazy(f"{text} {quoted(marker)}")
        head, rest = marker[: token.start()], marker[token.start() :]
        return f"{self.lexeme(f'{text} {quoted(head)}' if head else text)} {self.literal(rest)}"

    def _named(self, prefix: str, body: str, options: str = "") -> str:
        return self._names.setdefault((options, body), f"{prefix}_{len(self._names)}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(expression: str) -> str:
    """Any bytes in which `expression` matches nowhere. Intersect it with some text.

    With ANY_TEXT around it, llguidance could not see at once that a match is final, and would run
    out of fuel on a string with a large `maxLength`.
    """
    any_bytes = '(~"")?'
    return f"~({any_bytes} {expression} {any_bytes})"
