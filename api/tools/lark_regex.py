"""Turns a Lark grammar into one regular expression.

A model writes a custom tool's input inside its call, often with JSON's escapes. llguidance can hold
such a string to a regular expression, but not to a grammar. Lark's operators are those of regular
expressions, so rules only need writing out. Rules that recurse are written out to a limited depth,
which allows fewer texts than the grammar does, and no others.
"""

import json
import re
from collections.abc import Iterator

_LONGEST = 2**17
_LONGEST_UNROLLED = 2**14
_DEEPEST = 32
_NOTHING = r"[^\s\S]"

_STRING = r'"(?:\\.|[^"\\])*"'
_TOKEN = re.compile(
    rf"""(?P<skip>[ \t\r]+|(?://|\#).*|\n\s*(?:(?://|\#).*\s*)*(?=\|))
    |(?P<newline>\n)
    |(?P<range>{_STRING}[ ]*\.\.[ ]*{_STRING})
    |(?P<string>{_STRING}i?)
    |(?P<regex>/(?:\\.|[^/\\])+/[imsux]*)
    |(?P<head>[?!]?[A-Za-z_][\w-]*(?:\.-?\d+)?[ \t]*:)
    |(?P<import>%import[^\n\#/]*)
    |(?P<ignore>%ignore\b)
    |(?P<alias>->[ \t]*\w+)
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |(?P<count>~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?|\{{[\d, ]+\}})
    |(?P<operator>[()\[\]|*+?])
    |(?P<other>%?\w+|.)""",
    re.VERBOSE,
)
_OPERATORS = {"(": "(?:", "[": "(?:(?:", "]": ")?)"}

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}
"""The terminals of Lark's `common` library."""

_IGNORED = "%IGNORE"
Body = list[tuple[str, str]]
"""A rule's parts. Each is a `name`, or else a `terminal` or an `operator` as a regex."""


def regex_of_lark(grammar: str) -> tuple[str, int | None]:
    """Also gives how often rules can recurse, or None if none does. The grammar must be valid.

    Raises ValueError, with a reason, if it has what a regular expression cannot say.
    """
    rules = _rules(grammar)
    try:
        level, depth = _Level(rules, {}, _LONGEST), 0
        regex = level.whole()
    except RecursionError:
        raise ValueError("its rules are nested too deeply") from None
    if not level.recurses:
        return regex, None
    while depth < _DEEPEST:
        level = _Level(rules, level.written, _LONGEST_UNROLLED)
        try:
            regex, depth = level.whole(), depth + 1
        except ValueError:
            break
    if depth == 0:
        raise ValueError("it is recursive, and too long to write out")
    return regex, depth


class _Level:
    """Writes each rule out once. Where a rule is inside itself, the level below stands in."""

    def __init__(self, rules: dict[str, Body], below: dict[str, str], longest: int) -> None:
        self.written: dict[str, str] = {}
        self.recurses = False
        self._rules = rules
        self._below = below
        self._longest = longest
        self._open: set[str] = set()
        self._gap = ""
        if _IGNORED in rules:
            self._gap = self._rule(_IGNORED) + "*"

    def whole(self) -> str:
        return self._gap + self._rule("start")

    def _rule(self, name: str) -> str:
        if name in self._open:
            self.recurses = True
            return self._below.get(name, _NOTHING)
        if name not in self.written:
            self._open.add(name)
            self.written[name] = f"(?:{''.join(self._parts(name))})"
            self._open.remove(name)
        return self.written[name]

    def _parts(self, name: str) -> Iterator[str]:
        length = 0
        for kind, text in self._rules[name]:
            part = self._rule(text) if kind == "name" else text
            is_terminal = kind == "terminal" or (kind == "name" and text.isupper())
            if self._gap and is_terminal and not name.isupper():
                part = f"(?:{part}{self._gap})"
            if (length := length + len(part)) > self._longest:
                raise ValueError("it is too long once its rules are written out")
            yield part


def _rules(grammar: str) -> dict[str, Body]:
    rules: dict[str, Body] = {}
    body: Body = []
    for token in _TOKEN.finditer(grammar):
        kind, text = token.lastgroup, token[0]
        if kind == "head":
            body = rules[re.split(r"[.:\s]", text.lstrip("?!"))[0]] = []
        elif kind == "ignore":
            body = rules.setdefault(_IGNORED, [])
            body += [("operator", "|")] if body else []
        elif kind == "import":
            rules |= _imported(text)
        elif kind == "name":
            body.append(("name", text))
        elif kind in ("string", "range", "regex"):
            body.append(("terminal", _terminal(kind, text)))
        elif kind == "count":
            body.append(("operator", "{" + re.sub(r"[~{} ]", "", text).replace("..", ",") + "}"))
        elif kind == "operator":
            body.append(("operator", _OPERATORS.get(text, text)))
        elif kind == "other":
            raise ValueError(f"it uses {text[:32]!r}")
    for kind, name in [("name", "start"), *(part for body in rules.values() for part in body)]:
        if kind == "name" and name not in rules:
            raise ValueError(f"it uses {name[:32]!r}")
    return rules


def _imported(statement: str) -> dict[str, Body]:
    """`%import common.A`, `%import common.A -> B` or `%import common (A, B)`."""
    names = re.findall(r"\w+", statement)[2:]
    sources = {names[1]: names[0]} if "->" in statement else {name: name for name in names}
    return {
        name: [("terminal", _COMMON[source])]
        for name, source in sources.items()
        if source in _COMMON
    }


def _terminal(kind: str, text: str) -> str:
    if kind == "regex":
        regex, _, flags = text[1:].rpartition("/")
        return f"(?{flags}:{regex})"
    literals = [_literal(string) for string in re.findall(_STRING, text)]
    if kind == "range":
        return f"[{literals[0]}-{literals[1]}]"
    return f"(?{'i' if text.endswith('i') else ''}:{literals[0]})"


def _literal(string: str) -> str:
    text = json.loads(re.sub(r"\\(x|.)", _as_json_escape, string), strict=False)
    return re.sub(r"[\x00-\x1f\\.+*?()|\[\]{}^$-]", lambda c: f"\\x{ord(c[0]):02x}", text)


def _as_json_escape(escape: re.Match[str]) -> str:
    return r"\u00" if escape[1] == "x" else escape[0]
