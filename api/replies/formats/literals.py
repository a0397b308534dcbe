"""Values in Python's notation, which models write where a template has shown them such."""

import json
import re

import msgspec

_ESCAPE = re.compile(
    r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.S
)
_ESCAPED = dict(zip("abfnrtv0\\'\"/", "\a\b\f\n\r\t\v\0\\'\"/", strict=True)) | {"\n": ""}
# A string matches even if it never ends, so that no text is searched twice.
_TOKEN = re.compile(r"""(['"])((?:(?!\1)[^\\]|\\.)*+)(\1?)|\w+|[()]|,(?=\s*[])}])""", re.S)
_IN_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",": ""}
_TYPE_BY_START = {'"': "string", "{": "object", "[": "array", "n": "null"} | dict.fromkeys(
    "tf", "boolean"
)


def unescaped(text: str) -> str:
    """The text of a string, from what stands between its quotes in Python or in JSON."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if code[1:] else _ESCAPED.get(code, escape[0])

    # JSON spells some characters as two surrogates. One alone could not be sent.
    spelled = _ESCAPE.sub(character, text).encode("utf-16-le", "surrogatepass")
    return spelled.decode("utf-16-le", "replace")


def as_json(text: str) -> tuple[str, str] | None:
    """A value in JSON or Python as JSON, and its type. None if it is neither."""
    text = text.strip()
    if not (_is_json(text) or _is_json(text := _TOKEN.sub(_token_as_json, text))):
        return None
    return text, _TYPE_BY_START.get(text[0], "number")


def _token_as_json(token: re.Match[str]) -> str:
    if token[3]:
        return json.dumps(unescaped(token[2]), ensure_ascii=False)
    return _IN_JSON.get(token[0], token[0])


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
