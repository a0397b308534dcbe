"""A client's messages and tools as the text of a prompt."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from api import limits
from api.model.chat_template import ChatTemplate, TemplateError
from api.model.vocabulary import Vocabulary, check_characters
from api.prompts.arrangements import RESULT_TAGS, Turn, joined
from api.prompts.dialect import Dialect
from api.prompts.framing import CUT, Framing, with_breaks
from api.prompts.layout import PromptLayout
from api.prompts.renderer import Definition
from api.refusals import refuse_unsupported
from api.replies.formats.format import EFFORTS, Call
from api.replies.parser import Thinking
from api.requests.messages import Message, ToolCall, text_of
from api.tools.offer import Function
from protocol.errors import ApiError, bad_request, unsupported

_RESERVED = ("messages", "tools", "add_generation_prompt")
THINKING_SWITCHES = ("enable_thinking", "thinking")
_BOUNDARIES = ("bos_token", "eos_token", "pad_token", "unk_token")


class Prompter:
    def __init__(
        self,
        template: ChatTemplate,
        dialect: Dialect,
        vocabulary: Vocabulary,
        reserved: Iterable[int] = (),
        tool_template: ChatTemplate | None = None,
    ) -> None:
        """The `reserved` tokens and the markers of `tool_template` are escaped in every request."""
        self._template = template
        self._layout = PromptLayout(template, dialect)
        self._think = dialect.think
        self._think_in_text = None if dialect.format.channels else dialect.think
        self.thinks = dialect.think is not None
        self._efforts = [
            effort
            for effort in dialect.format.efforts
            if not self.reads("reasoning_effort") or self._layout.takes(reasoning_effort=effort)
        ]
        written = [
            *self._layout.samples(),
            *template.literals,
            *(tool_template.literals if tool_template else ()),
            *(t for n, t in template.special_tokens.items() if n in _BOUNDARIES or self.reads(n)),
            *RESULT_TAGS,
            *dialect.markers,
        ]
        self._framing = Framing(vocabulary, written, reserved)

    def reads(self, variable: str) -> bool:
        return variable in self._template.source

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """Empty if the template has no such switch."""
        if effort is None or (effort == "none" and not self.thinks):
            return {}
        switches = [name for name in THINKING_SWITCHES if name in self._template.variables]
        if not (switches or self.reads("reasoning_effort")):
            return {}
        return {"reasoning_effort": self._nearest(effort)} | dict.fromkeys(
            switches, effort != "none"
        )

    def _nearest(self, effort: str) -> str:
        """The next higher effort that the model knows, or else its highest."""
        if effort not in EFFORTS or not self._efforts:
            return effort
        higher = (known for known in EFFORTS[EFFORTS.index(effort) :] if known in self._efforts)
        return next(higher, self._efforts[-1])

    def thinking_after(self, prompt: str, continued: Message | None = None) -> Thinking:
        """`continued` is the message that the model is to go on with, if there is one."""
        think, end = self._think, prompt[-64:].rstrip()
        if think is None or end.endswith(think.end):
            return "no"
        if continued and (begun := text_of(continued.content, "messages").strip()):
            return "begun" if begun.startswith(think.start) and think.end not in begun else "no"
        return "begun" if end.endswith(think.start) else "maybe"

    def render(
        self,
        messages: list[Message],
        functions: list[Function],
        variables: dict[str, Any],
        *,
        limit: int,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        for name in _RESERVED:
            if name in variables:
                raise bad_request(
                    f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs"
                )
        if variables.get("documents") and not self.reads("documents"):
            raise unsupported("documents", "With this model's chat template, documents")
        tools = [_definition(function) for function in functions]
        check_characters(limits.characters_in(tools), limit, "tools")
        sent = [msgspec.to_builtins(messages), tools, variables]
        check_characters(limits.characters_in(sent), limit, "messages")
        turns = [self._turn(message, f"messages[{i}]") for i, message in enumerate(messages)]
        if continue_final_message:
            turns[-1] = replace(turns[-1], text=f"{turns[-1].text}{CUT} ")
        as_text = self._framing.as_text
        variables = as_text(variables) | {"add_generation_prompt": add_generation_prompt}
        try:
            prompt = with_breaks(self._layout.render(turns, as_text(tools), variables))
        except TemplateError as error:
            cause = with_breaks(str(error)).replace(CUT, "")[:500]
            raise bad_request(
                f"The chat template refuses this conversation: {cause}", "messages"
            ) from error
        if not continue_final_message:
            return prompt
        before, cut, after = prompt.rpartition(CUT)
        if not cut:
            raise bad_request(
                "The chat template does not show the final message.", "continue_final_message"
            )
        # A template that trimmed the space after the cut would have trimmed the message too.
        return before if after.startswith(" ") else before.rstrip()

    def _turn(self, message: Message, param: str) -> Turn:
        refuse_unsupported(message, param)
        for name in ("tool_calls", "function_call"):
            if getattr(message, name) and message.role != "assistant":
                raise bad_request(
                    f"Only an assistant's message can have {name}.", f"{param}.{name}"
                )
        if message.content is None and message.role not in ("assistant", "function"):
            raise bad_request(f"{param} has no content.", f"{param}.content")
        as_text = self._framing.as_text
        text = joined(text_of(message.content, f"{param}.content"), message.refusal)
        think = self._think_in_text if message.role == "assistant" else None
        legacy = message.function_call
        calls = message.tool_calls or ([ToolCall(legacy, legacy.name)] if legacy else [])
        return Turn(
            role="tool" if message.role == "function" else message.role,
            text=self._framing.as_answer(text, think) if think else as_text(text),
            name=as_text(message.name or ""),
            reasoning=as_text(message.reasoning_content or message.reasoning or ""),
            calls=tuple(self._call(call) for call in calls),
            call_id=as_text(message.tool_call_id or message.name or ""),
        )

    def _call(self, call: ToolCall) -> Call:
        arguments = call.called.arguments or "{}"
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        parsed = _parsed(arguments)
        return Call(*self._framing.as_text([call.id, call.called.name, arguments, parsed]))


def _parsed(arguments: str) -> Any:
    """A model may have written broken arguments, and the conversation must still go on."""
    try:
        limits.check_json_shape(arguments.encode())
        return msgspec.json.decode(arguments)
    except (ApiError, msgspec.DecodeError):
        return arguments


def _definition(function: Function) -> Definition:
    shown: Definition = msgspec.to_builtins(replace(function, defer_loading=None))
    return shown
