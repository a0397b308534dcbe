"""A model's Jinja chat template, in a sandbox, with what transformers gives its templates."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class TemplateError(Exception):
    """The template cannot be compiled, or it refuses a conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks what a model is trained on. Serving just renders its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.tests["json"] = _is_json
_SANDBOX.globals["raise_exception"] = _refuse
_SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.special_tokens = dict(special_tokens)
        self._variables = {"tools": None, "documents": None, **special_tokens}
        try:
            self._template = _SANDBOX.from_string(source)
            tree = _SANDBOX.parse(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from error
        self.literals = frozenset(
            [node.data for node in tree.find_all(jinja2.nodes.TemplateData)]
            + [c.value for c in tree.find_all(jinja2.nodes.Const) if isinstance(c.value, str)]
        )
        """The template's own text, without its code and its comments."""
        self.variables = frozenset(
            n.name for n in tree.find_all(jinja2.nodes.Name) if n.ctx == "load"
        )

    def render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        try:
            return self._template.render({**self._variables, **variables, "messages": messages})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateError(str(error)) from error
