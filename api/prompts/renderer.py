"""Gives turns and tools to a chat template in the shape that it wants, which probes find out."""

import json
from itertools import product
from typing import Any

from api.model.chat_template import ChatTemplate, TemplateError
from api.prompts.arrangements import Turn
from api.replies.formats.format import Call

Definition = dict[str, Any]
"""A function's name, description and parameters."""

USER = Turn("user", "Hello")
PROBE_ARGUMENTS = {"key": "probe_value"}
PROBE_CALL = Call("probe0000", "probe_tool", json.dumps(PROBE_ARGUMENTS), PROBE_ARGUMENTS)
PROBE_TOOL: Definition = {
    "name": PROBE_CALL.name,
    "description": "A probe",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A word"}},
        "required": ["key"],
    },
}
_EMPTY_TOOL: Definition = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        # Each probe starts from the usual shape.
        self._no_tools: list[Definition] | None = None
        self._tool_defaults: Definition = {}
        self._always_reasons = self._reasons_in_blocks = False
        self._no_content: str | None = ""
        self._parses_arguments = True
        if not self.probe([USER], []):
            self._no_tools = []
        self._always_reasons = not self.probe([USER, Turn("assistant", "Hi"), USER])
        if PROBE_CALL.name not in self.probe([USER], [{"name": PROBE_CALL.name}]):
            self._tool_defaults = _EMPTY_TOOL
        self.shows_calls = self._choose_call_style()
        self._choose_reasoning_style()
        self.pairs_results_by_id = self.probe(tool_use(1)).count(PROBE_CALL.id) > 1

    def _choose_call_style(self) -> bool:
        """Find out if the template wants arguments as an object or text, and "" or None content."""
        value = PROBE_ARGUMENTS["key"]
        for self._no_content, self._parses_arguments in product(("", None), (True, False)):
            prompt = self.probe(tool_use(1))
            # Reject a prompt with doubly encoded JSON, or with a dict in Python's notation.
            if value in prompt and f'\\"{value}' not in prompt and "{'key'" not in prompt:
                return True
        return False

    def _choose_reasoning_style(self) -> None:
        """Mistral's templates take reasoning only as a block of a message's content."""
        turns = [USER, Turn("assistant", "Hi", reasoning="probe_thought")]
        if "probe_thought" not in self.probe(turns):
            self._reasons_in_blocks = True
            prompt = self.probe(turns)
            # Another template may print the list of blocks as it is.
            self._reasons_in_blocks = "probe_thought" in prompt and "probe_thought'" not in prompt
            self._reasons_in_blocks &= 'probe_thought"' not in prompt

    def probe(
        self, turns: list[Turn], tools: list[Definition] | None = None, **variables: Any
    ) -> str:
        """The prompt, or nothing if the template refuses."""
        if tools is None:  # Some templates need tools, and some fail on them.
            return self.probe(turns, [PROBE_TOOL], **variables) or self.probe(
                turns, [], **variables
            )
        try:
            return self.render(turns, tools, {"add_generation_prompt": True, **variables})
        except TemplateError:
            return ""

    def completed(self, tool: Definition) -> Definition:
        """The tool with the fields that the template cannot do without."""
        return {"name": tool["name"]} | self._tool_defaults | tool

    def render(self, turns: list[Turn], tools: list[Definition], variables: dict[str, Any]) -> str:
        offered = [{"type": "function", "function": tool} for tool in tools]
        messages = [self._message(turn) for turn in turns]
        return self.template.render(messages, tools=offered or self._no_tools, **variables)

    def _message(self, turn: Turn) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.role == "tool":
            message["tool_call_id"] = turn.call_id
        if turn.calls:
            message["content"] = turn.text or self._no_content
            message["tool_calls"] = [self._call(call) for call in turn.calls]
        if turn.reasoning and turn.role == "assistant" and self._reasons_in_blocks:
            blocks = {"thinking": turn.reasoning, "text": turn.text}
            message["content"] = [{"type": k, k: text} for k, text in blocks.items() if text]
        elif turn.reasoning or (self._always_reasons and turn.role == "assistant"):
            message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), turn.reasoning)
        return message

    def _call(self, call: Call) -> dict[str, Any]:
        arguments = call.parsed if self._parses_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


def tool_use(count: int, text: str = "", reasoning: str = "") -> list[Turn]:
    """A conversation in which the assistant makes this many calls at once."""
    calls = tuple(
        Call(f"probe000{i}", PROBE_CALL.name, PROBE_CALL.arguments, PROBE_ARGUMENTS)
        for i in range(count)
    )
    results = [Turn("tool", "Done", call_id=call.id) for call in calls]
    return [USER, Turn("assistant", text, reasoning=reasoning, calls=calls), *results]
