"""Finds out how a model writes reasoning and tool calls.

We have its template write a call, and see which format reads that call back.
"""

import logging
import re
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from api.model.chat_template import ChatTemplate
from api.model.files import ModelFiles
from api.prompts.arrangements import Turn, with_call_ids
from api.prompts.renderer import PROBE_CALL, PROBE_TOOL, USER, Renderer, tool_use
from api.replies.formats import FORMATS, REASONING_PARSERS
from api.replies.formats.format import ReplyFormat
from api.replies.parser import Piece, ReplyParser, ReplyShape, Spacing, Think

logger = logging.getLogger(__name__)

_DEFAULT = "hermes"


@dataclass(frozen=True)
class Dialect:
    name: str = _DEFAULT
    """A key of `FORMATS`."""
    think: Think | None = None
    spacing: Spacing = field(default_factory=Spacing)
    overrides_template: bool = False
    """The template teaches another format, so we write tools and calls into messages ourselves."""
    is_unreadable: bool = False
    """The template teaches a format that we cannot read. Only a grammar can get us calls."""

    @property
    def format(self) -> ReplyFormat:
        return FORMATS[self.name]

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.format.markers, *(self.think or ()))


def detect_dialect(files: ModelFiles, tool_call_parser: str, reasoning_parser: str) -> Dialect:
    """The two parsers are the values of the options."""
    tool_template, chat_template = files.tool_template, files.chat_template
    if tool_template is None:
        return Dialect()
    renderer = Renderer(tool_template)
    taught = _formats_written(renderer) or _formats_shown(renderer)
    has_own = renderer.shows_calls or PROBE_CALL.name in renderer.probe([USER])
    think = REASONING_PARSERS.get(reasoning_parser) or _think_in(tool_template, chat_template)

    named = [name for name, format in FORMATS.items() if tool_call_parser in format.parsers]
    if taught and FORMATS[taught[0]].channels:  # No prompt gets such a model to write otherwise.
        if named and taught[0] not in named:
            logger.warning("--tool-call-parser is not used: the model writes %s.", taught[0])
        named = []
    # A template of one spelling may be told that of its relative, such as DeepSeek V3's for V3.1.
    fitting = [name for name in taught if name in named] if named else taught
    in_channels = [name for name, format in FORMATS.items() if think and format.channels == think]
    name = (fitting or named or in_channels or [_DEFAULT])[0]
    dialect = Dialect(
        name,
        think=FORMATS[name].channels or (None if in_channels else think),
        spacing=_spacing(renderer),
        overrides_template=has_own and bool(named) and not fitting,
        is_unreadable=has_own and not (named or fitting),
    )
    if dialect.overrides_template:
        logger.warning(
            "The chat template teaches %s, but --tool-call-parser is %s. "
            "Prompts will teach that in its place.",
            taught[0] if taught else "an unknown format of tool calls",
            tool_call_parser,
        )
    elif dialect.is_unreadable:
        logger.warning(
            "The chat template teaches an unknown format of tool calls. Requests with tools "
            "will be refused, unless they force a call. See --tool-call-parser."
        )
    return dialect


def _formats_written(renderer: Renderer) -> list[str]:
    """The formats that read back the template's call, the one that spells it most alike first."""
    plain = renderer.probe([USER, Turn("assistant", "Zz"), USER])
    likeness = {}
    for name, format in FORMATS.items():
        prompt = renderer.probe(with_call_ids(tool_use(1), format))
        # The answer starts where a prompt with a plain answer differs. But that may be in the
        # middle of a marker, so all that follows the question is tried too.
        start = next((i for i, (a, b) in enumerate(zip(prompt, plain, strict=False)) if a != b), 0)
        rest = prompt.partition(USER.text)[2]
        if _reads_probe(name, prompt[start:]) or _reads_probe(name, rest):
            written = format.write([PROBE_CALL])
            blocks = SequenceMatcher(None, written, rest, autojunk=False).get_matching_blocks()
            likeness[name] = 2 * sum(block.size for block in blocks) - len(written)
    return sorted(likeness, key=likeness.__getitem__, reverse=True)


def _reads_probe(name: str, answer: str) -> bool:
    format = FORMATS[name]
    tools = {PROBE_CALL.name: format.signature(PROBE_TOOL["parameters"], enforced=False)}
    shape = ReplyShape(thinking="maybe", format=name, tools=tools, parallel=False)
    pieces: list[Piece] = []
    ReplyParser(shape, pieces, format.read).feed(answer, last=True)
    arguments = "".join(text for kind, text in pieces if kind == "arguments")
    return _squeezed(arguments) == _squeezed(PROBE_CALL.arguments)


def _formats_shown(renderer: Renderer) -> list[str]:
    """Some templates teach a format, but leave it to the client to write earlier calls."""
    texts = [renderer.probe([USER]), renderer.probe(tool_use(1)), *renderer.template.literals]
    text = _squeezed("\0".join(texts))
    shown = [name for name, f in FORMATS.items() if f.signs and all(s in text for s in f.signs)]
    return sorted(shown, key=lambda name: len(FORMATS[name].signs), reverse=True)


def _think_in(*templates: ChatTemplate | None) -> Think | None:
    source = "\0".join(template.source for template in templates if template)
    for think in REASONING_PARSERS.values():
        if think and (think.start in source or think.end in source):
            return think
    return None


def _spacing(renderer: Renderer) -> Spacing:
    prompt = renderer.probe(tool_use(1, "probe_text", "probe_thought"))
    found = (re.search(rf"probe_{part}(\s*)", prompt) for part in ("thought", "text"))
    return Spacing(*(match[1] if match else "" for match in found))


def _squeezed(text: str) -> str:
    return "".join(text.split())
