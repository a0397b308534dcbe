"""Renders a conversation so that the chat template shows all of it.

Most templates silently drop what they do not support. So we first render an outline: the same
turns, with a numbered tag in place of each text. If a tag is missing or the template raises, we try
other arrangements, the smallest change first. A conversation that the template shows in full is
never rearranged.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from api.model.chat_template import ChatTemplate, TemplateError
from api.prompts import arrangements
from api.prompts.arrangements import Turn
from api.prompts.dialect import Dialect
from api.prompts.framing import CUT
from api.prompts.renderer import USER, Definition, Renderer, tool_use
from api.replies.formats.format import Call

Rewrite = Callable[[list[Turn]], list[Turn]]

_TAG = re.compile(r"qz(\d+)zq", re.IGNORECASE)
_EXAMPLE = Call("", "FUNCTION_NAME", '{"ARGUMENT": "VALUE"}', {"ARGUMENT": "VALUE"})


class PromptLayout:
    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._template = template
        self._format = dialect.format
        self._renderer = renderer = Renderer(template)
        self._shows_calls = renderer.shows_calls and not dialect.overrides_template
        self._shows_tools = "tools" in template.source and not dialect.overrides_template
        prompt = renderer.probe(
            [Turn("system", "Obey"), USER, Turn("assistant", "Hi"), Turn("user")]
        )
        self._system_comes_last = prompt.find("Obey") > prompt.find(USER.text)

    def takes(self, **variables: Any) -> bool:
        return bool(self._renderer.probe([USER], **variables))

    def samples(self) -> list[str]:
        """Prompts with every role, which show the markers that the template puts together."""
        roles = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
        answered = [USER, Turn("assistant", "Hi", reasoning="Hm")]
        alone = [[Turn(role, "Hi"), USER] for role in roles]
        later = [[*answered, Turn(role, "Hi")] for role in roles]
        return [self._renderer.probe(turns) for turns in (*alone, *later, tool_use(1), tool_use(2))]

    def render(self, turns: list[Turn], tools: list[Definition], variables: dict[str, Any]) -> str:
        """Raises the template's first error if it refuses every arrangement."""
        refusal: TemplateError | None = None
        drops = False
        tools = [self._renderer.completed(tool) for tool in tools]
        if not self._renderer.pairs_results_by_id:
            turns = arrangements.results_in_call_order(turns)
        for arranged, offered in self._candidates(turns, tools):
            try:
                if self._shows_all(arranged, offered, variables):
                    return self._render(arranged, offered, variables)
                drops = True
            except TemplateError as error:
                refusal = refusal or error
        if refusal and not drops:
            raise refusal
        turns = self._described(arrangements.calls_as_text(turns, self._format), tools)
        if not self._shows_all(turns := arrangements.transcript(turns), [], variables):
            raise TemplateError("It does not show the text of a user's message.")
        return self._render(turns, [], variables)

    def _candidates(
        self, turns: list[Turn], tools: list[Definition]
    ) -> Iterator[tuple[list[Turn], list[Definition]]]:
        """Yield arrangements of the turns and tools, from the smallest change to the largest."""
        as_text = partial(arrangements.calls_as_text, format=self._format)
        rewrites: list[Rewrite] = [arrangements.arguments_as_objects, as_text]
        for called in _variants(turns, rewrites) if self._shows_calls else [as_text(turns)]:
            if not tools or self._shows_tools:
                yield from ((arranged, tools) for arranged in self._orders(called))
            if tools:
                described = self._described(called, tools)
                yield from ((arranged, []) for arranged in self._orders(described))

    def _orders(self, turns: list[Turn]) -> Iterator[list[Turn]]:
        if "developer" not in self._template.literals:
            turns = arrangements.developer_as_system(turns)
        system: list[Rewrite] = [
            arrangements.developer_as_system,
            arrangements.one_system_turn,
            partial(arrangements.no_system_turn, before_last_user=self._system_comes_last),
        ]
        taking_turns = [arrangements.alternating, arrangements.alternating_and_never_empty]
        beside_calls = [
            arrangements.reasoning_in_text,
            arrangements.text_before_calls,
            arrangements.one_text_per_answer,
        ]
        for instructed in _variants(turns, system):
            for ordered in _variants(instructed, taking_turns):
                for spoken in _variants(ordered, beside_calls):
                    yield from _variants(spoken, [arrangements.one_call_per_turn])

    def _described(self, turns: list[Turn], tools: list[Definition]) -> list[Turn]:
        if not tools:
            return turns
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = self._format.write([_EXAMPLE])
        text = f"You can call these functions:\n{listed}\n\nTo call one, answer:\n{example}"
        return arrangements.with_instruction(turns, text)

    def _shows_all(
        self, turns: list[Turn], tools: list[Definition], variables: dict[str, Any]
    ) -> bool:
        outline = _Outline()
        # Two tools tell whether the template lists them, and hundreds would only take time.
        prompt = self._render(
            [outline.turn(turn) for turn in turns], [outline.tool() for _ in tools[:2]], variables
        )
        return outline.is_shown_in(prompt)

    def _render(self, turns: list[Turn], tools: list[Definition], variables: dict[str, Any]) -> str:
        turns = arrangements.with_call_ids(turns, self._format)
        return self._renderer.render(turns, tools, variables)


class _Outline:
    """Puts a numbered tag in place of each text that must reach the prompt."""

    def __init__(self) -> None:
        self._numbers: set[str] = set()
        self._in_calls: set[str] = set()

    def is_shown_in(self, prompt: str) -> bool:
        """What follows the cut is lost. Only calls may be there: a continued message's own."""
        kept = set(_TAG.findall(prompt.rsplit(CUT, 1)[0]))
        return self._numbers <= kept | (self._in_calls & set(_TAG.findall(prompt)))

    def _tag(self) -> str:
        number = str(len(self._numbers))
        self._numbers.add(number)
        return f"qz{number}zq"

    def turn(self, turn: Turn) -> Turn:
        cut = CUT if CUT in turn.text else ""
        # Templates leave earlier reasoning out on purpose, so it gets no tag.
        return replace(
            turn,
            text=self._tag() + cut if turn.text.strip() else turn.text,
            reasoning=turn.reasoning and "Hm",
            calls=tuple(self._call(call) for call in turn.calls),
        )

    def _call(self, call: Call) -> Call:
        # A template may skip arguments that are no object, such as JSON that a model broke off.
        tag, name = self._tag(), self._tag()
        self._in_calls.update(_TAG.findall(tag + name))
        parsed = {"key": tag} if isinstance(call.parsed, dict) else tag
        return Call(call.id, name, f'{{"key": "{tag}"}}', parsed)

    def tool(self) -> Definition:
        properties = {self._tag(): {"type": "string", "description": "A word"}}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        return {"name": self._tag(), "description": self._tag(), "parameters": parameters}


def _variants(turns: list[Turn], rewrites: Iterable[Rewrite]) -> Iterator[list[Turn]]:
    """The turns as they are, and then each rewrite of them that gives something new."""
    yield turns
    seen = [turns]
    for rewrite in rewrites:
        if (rewritten := rewrite(turns)) not in seen:
            seen.append(rewritten)
            yield rewritten
