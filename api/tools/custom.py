"""Custom tools, whose input is one text.

No open model has a way of its own to call one. So it gets a function with the single argument
`input`, and the tool's grammar becomes that string's `pattern`.
"""

import json
import re
from contextlib import suppress
from typing import Any, Literal

from llguidance import LLMatcher, grammar_from
from msgspec import Struct
from msgspec.structs import replace

from api import limits
from api.refusals import Ignore
from api.tools.lark_regex import regex_of_lark
from api.tools.offer import Function
from protocol.errors import bad_request
from sandbox.limits import limited

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64
# Whole characters of a JSON string. The first half of a surrogate pair waits for what follows it.
_CHARACTERS = re.compile(
    r"""(?: [^"\\]+
    | \\[^u]
    | \\ud[89ab][0-9a-f]{2} (?: \\u[0-9a-f]{4} | (?= [^\\] | \\[^u] | \\u[0-9a-f]{0,3}[^0-9a-f] ))
    | \\u(?!d[89ab])[0-9a-f]{4}
    | \\u(?= [0-9a-f]{0,3}[^0-9a-f] )  # A broken escape stays as it is.
    )*""",
    re.VERBOSE | re.IGNORECASE,
)
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')


class InputGrammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


def as_function(tool: Function, grammar: InputGrammar | None) -> Function:
    about = "The tool's whole input, as plain text."
    if grammar:
        kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        about += f" It must match this {kind}:\n{grammar.definition}"
    return Function(tool.name, tool.description, _parameters(description=about))


def with_grammar(
    function: Function, grammar: InputGrammar, param: str, ignore: Ignore
) -> Function | None:
    """The function that holds its input to the grammar, or None if that cannot be done."""
    if len(grammar.definition) > limits.MAX_GRAMMAR_LENGTH:
        raise bad_request(f"{param} is longer than {limits.MAX_GRAMMAR_LENGTH} characters.", param)
    with limited(limits.compiling(param, len(grammar.definition), param)):
        if problem := _problem(grammar.syntax, grammar.definition):
            raise bad_request(f"{param} is not a valid {grammar.syntax} grammar: {problem}", param)
        regex, depth = grammar.definition, None
        try:
            if grammar.syntax == "lark":
                regex, depth = regex_of_lark(grammar.definition)
            parameters = _parameters(pattern=f"^(?:{regex})$")
            if _problem("json_schema", json.dumps(parameters)):
                raise ValueError("it cannot be applied to the text of a call")
        except ValueError as error:
            ignore(param, f"the model sees the grammar, but is not held to it: {error}")
            return None
    if depth is not None:
        ignore(param, f"the grammar is enforced, but its rules can recurse only {depth} times")
    return replace(function, parameters=parameters, strict=True)


def _parameters(**input: str) -> dict[str, Any]:
    properties = {"input": {"type": "string", **input}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def _problem(kind: Any, text: str) -> str:
    try:
        return LLMatcher.validate_grammar(grammar_from(kind, text))[:500].strip()
    except ValueError as error:
        return str(error)[:500]


def arguments_of(input: str) -> str:
    return json.dumps({"input": input}, ensure_ascii=False)


class InputReader:
    """Takes the text of `input` out of a call's arguments, while they are being written."""

    def __init__(self) -> None:
        self._state: Literal["opening", "inside", "after", "other"] = "opening"
        self._held: list[str] = []

    def feed(self, arguments: str) -> str:
        """The characters of the input that these complete."""
        self._held.append(arguments)
        if self._state in ("after", "other"):
            return ""
        text = "".join(self._held)
        if self._state == "opening":
            if not (opening := _OPENING.match(text[:_LONGEST_OPENING])):
                self._state = "other" if len(text) >= _LONGEST_OPENING else "opening"
                return ""
            self._state, text = "inside", text[opening.end() :]
        whole = _CHARACTERS.match(text)
        assert whole, "it also matches nothing"
        self._held = [text[whole.end() :]]
        if self._held[0].startswith('"'):
            self._state = "after"
        return _ESCAPE.sub(lambda escape: _whole(json.loads(f'"{escape[0]}"')), whole[0])

    def finish(self) -> str:
        """The rest. A model may have named the argument otherwise, and nothing of it is dropped."""
        text, self._held = "".join(self._held), []
        if self._state == "after":
            return ""
        with suppress(ValueError, RecursionError):
            if self._state != "inside" and isinstance(arguments := json.loads(text), dict):
                values = [arguments["input"]] if "input" in arguments else [*arguments.values()]
                if len(values) <= 1 and all(isinstance(value, str) for value in values):
                    return _whole("".join(values))
        return text


def _whole(text: str) -> str:
    """An escape can spell half a surrogate pair, which cannot be sent."""
    return text.encode(errors="replace").decode()
