"""A schema's `pattern` as a plain regular expression, which is all that a grammar can hold."""

import re

_TOKEN = re.compile(
    r"\\[pPxu]\{[^{}]*\}|\\k<\w+>|\(\?P=\w+\)|\\[1-9]\d*|\\."  # escapes and back-references
    r"|\[\^\](?=[*+{])|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]?"  # character classes
    r"|\{\d*,\d*\}|\{\d+\}|\(\?<?[=!]|.",
    re.DOTALL,
)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<|\(\?P=")
_IN_CLASS = re.compile(r"\\.|\[:\w+:\]|\[", re.DOTALL)
# JavaScript or Python write the left side, and llguidance knows only the right.
_SPELLINGS = {"[^]": r"[\s\S]", r"\Z": "$", r"\0": r"\x00", "{": r"\{", r"\<": "<", r"\>": ">"}
_SPELLINGS_IN_CLASS = {"[": r"\[", r"\b": r"\x08", r"\0": r"\x00", r"\<": "<", r"\>": ">"}

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,40}[A-Za-z0-9])?"
_EMOJI = r"[\p{Extended_Pictographic}\p{Emoji_Component}]"
_TIME = r"T(?:\d+H(?:\d+M)?(?:\d+S)?|\d+M(?:\d+S)?|\d+S)"
# zod's own patterns with look-aheads. Each stand-in matches only strings that the pattern does.
_STAND_INS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$": r"^(?:[\w'+-]+\.)*[\w'+-]*[\w+-]@(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+"
    r"[A-Za-z]{2,}$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?"
    r"(\d+([.,]\d+)?S)?)?)$": r"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"
    f"(?:{_TIME})?|{_TIME})$",
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?(?:\.[a-zA-Z0-9]"
    r"(?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$": rf"^{_LABEL}(?:\.{_LABEL}){{0,4}}$",
    r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])"
    f"{_EMOJI}+$": rf"^[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}]{_EMOJI}*$",
}


def plain_pattern(pattern: str) -> tuple[str, str | None]:
    """Also returns what had to be left out, if anything. The result then matches more strings."""
    if pattern in _STAND_INS:
        return _STAND_INS[pattern], None
    kept: list[str] = []
    left_out = None
    depth = 0  # of the parentheses inside a look-around
    for token in _TOKEN.findall(pattern):
        if depth or token in _LOOK_AROUND:
            depth += (token == "(" or token in _LOOK_AROUND) - (token == ")")
            left_out = "look-ahead or look-behind"
        elif token in (r"\b", r"\B"):
            left_out = "word boundary"
        elif _BACK_REFERENCE.match(token):
            kept.append(r"(?:[\s\S]*)")
            left_out = "back-reference"
        else:
            kept.append(_respelled(token))
    return "".join(kept), left_out


def _respelled(token: str) -> str:
    if token in _SPELLINGS:
        return _SPELLINGS[token]
    if token.startswith("["):
        return "[" + _IN_CLASS.sub(lambda m: _SPELLINGS_IN_CLASS.get(m[0], m[0]), token[1:])
    return token.replace("{,", "{0,")
