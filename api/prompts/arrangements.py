"""Other ways to lay out a conversation, for a chat template that drops or refuses part of it.

Each function returns new turns that hold all the text of the old ones.
"""

import json
from collections import defaultdict, deque
from itertools import count, groupby

from msgspec import Struct
from msgspec.structs import replace

from api.prompts.framing import CUT
from api.replies.formats.format import Call, ReplyFormat

RESULT_TAGS = ("<tool_response>", "</tool_response>")


class Turn(Struct, frozen=True):
    role: str
    text: str = ""
    name: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """For a tool's result, the id of the call that it answers."""

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")


def joined(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


def developer_as_system(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, role="system") if turn.role == "developer" else turn for turn in turns]


def with_instruction(turns: list[Turn], instruction: str) -> list[Turn]:
    first, *rest = turns
    if not first.is_system:
        return [Turn("system", instruction), *turns]
    if CUT in first.text:  # The model continues this text, so the prompt has nothing after it.
        return [replace(first, text=joined(instruction, first.text)), *rest]
    return [replace(first, text=joined(first.text, instruction)), *rest]


def one_system_turn(turns: list[Turn]) -> list[Turn]:
    """The opening system turns become one. Later ones stay where they are, as the user's text."""
    end = next((i for i, turn in enumerate(turns) if not turn.is_system), len(turns))
    opening = [Turn("system", joined(*(turn.text for turn in turns[:end])))] if end else []
    return opening + _system_as_user(turns[end:])


def no_system_turn(turns: list[Turn], *, before_last_user: bool) -> list[Turn]:
    """The opening system text goes in front of the first user message, or of the last."""
    first, *rest = turns = one_system_turn(turns)
    users = [i for i, turn in enumerate(rest) if turn.role == "user"]
    if first.is_system and before_last_user and users:
        turns = [*rest[: users[-1]], first, *rest[users[-1] :]]
    return _system_as_user(turns)


def _system_as_user(turns: list[Turn]) -> list[Turn]:
    result: list[Turn] = []
    for spoken, group in groupby(turns, lambda turn: turn.is_system or turn.role == "user"):
        run = list(group)
        if spoken and any(turn.is_system for turn in run):
            run = [_merged("user", run)]
        result += run
    return result


def alternating(turns: list[Turn]) -> list[Turn]:
    """Join neighbours of one role, and add an empty turn where the other role must speak."""
    runs: list[list[Turn]] = []
    for turn in turns:
        last = runs[-1][-1] if runs else Turn("system")
        if turn.role == last.role in ("user", "assistant") and not last.calls:
            runs[-1].append(turn)
            continue
        if turn.role == "assistant" and last.is_system:
            runs.append([Turn("user")])
        elif turn.role == "user" and (last.role == "tool" or last.calls):
            runs.append([Turn("assistant")])
        runs.append([turn])
    return [run[0] if len(run) == 1 else _merged(run[0].role, run) for run in runs]


def alternating_and_never_empty(turns: list[Turn]) -> list[Turn]:
    return [t if t.text or t.calls else replace(t, text=" ") for t in alternating(turns)]


def _merged(role: str, turns: list[Turn]) -> Turn:
    text, reasoning = joined(*(t.text for t in turns)), joined(*(t.reasoning for t in turns))
    return replace(turns[-1], role=role, text=text, reasoning=reasoning)


def with_call_ids(turns: list[Turn], format: ReplyFormat) -> list[Turn]:
    """Calls get the ids that the format wants, and each result that of its call."""
    result = []
    numbers = count()
    unanswered: defaultdict[str, deque[str]] = defaultdict(deque)
    for turn in turns:
        if turn.calls:
            unanswered.clear()  # Some clients use an id again, in a later turn or even in one.
            calls = []
            for call in turn.calls:
                calls.append(replace(call, id=format.call_id(call.id, call.name, next(numbers))))
                unanswered[call.id].append(calls[-1].id)
            turn = replace(turn, calls=tuple(calls))
        elif turn.role == "tool":
            ids = unanswered[turn.call_id]
            id = ids.popleft() if ids else format.call_id(turn.call_id, turn.name, 0)
            turn = replace(turn, call_id=id)
        result.append(turn)
    return result


def arguments_as_objects(turns: list[Turn]) -> list[Turn]:
    """One call that was broken off must not change how all the others are shown."""

    def repaired(call: Call) -> Call:
        if isinstance(call.parsed, dict):
            return call
        named = call.named_arguments
        return replace(call, arguments=json.dumps(named, ensure_ascii=False), parsed=named)

    return [replace(turn, calls=tuple(map(repaired, turn.calls))) for turn in turns]


def reasoning_in_text(turns: list[Turn]) -> list[Turn]:
    """Beside a call, gpt-oss's template takes reasoning or text, but not both."""
    return [
        replace(turn, text=joined(turn.reasoning, turn.text), reasoning="")
        if turn.calls and turn.text and turn.reasoning
        else turn
        for turn in turns
    ]


def text_before_calls(turns: list[Turn]) -> list[Turn]:
    """What the assistant said beside its calls gets a turn of its own."""
    result = []
    for turn in turns:
        if turn.calls and turn.text:
            result += [Turn("assistant", turn.text), replace(turn, text="")]
        else:
            result.append(turn)
    return result


def one_text_per_answer(turns: list[Turn]) -> list[Turn]:
    """All that the assistant said between two user turns moves to where it last spoke."""
    result: list[Turn] = []
    for _, group in groupby(turns, lambda turn: turn.role in ("assistant", "tool")):
        run = list(group)
        spoke = [i for i, t in enumerate(run) if t.role == "assistant" and (t.text or not t.calls)]
        for i, turn in enumerate(run):
            if i not in spoke:
                result.append(turn)
            elif i == spoke[-1]:
                result.append(replace(turn, text=joined(*(run[j].text for j in spoke))))
            elif turn.calls:
                result.append(replace(turn, text=""))
    return text_before_calls(result)


def one_call_per_turn(turns: list[Turn]) -> list[Turn]:
    """Parallel calls are made one after the other, each followed by its result."""
    result: list[Turn] = []
    waiting: list[Call] = []
    for turn in results_in_call_order(turns):
        if turn.role != "tool":
            result += [Turn("assistant", calls=(call,)) for call in waiting]
            result.append(replace(turn, calls=turn.calls[:1]))
            waiting = list(turn.calls[1:])
            continue
        at = next((i for i, call in enumerate(waiting) if call.id == turn.call_id), None)
        if at is not None:
            result += [Turn("assistant", calls=(call,)) for call in waiting[: at + 1]]
            del waiting[: at + 1]
        result.append(turn)
    return result + [Turn("assistant", calls=(call,)) for call in waiting]


def calls_as_text(turns: list[Turn], format: ReplyFormat) -> list[Turn]:
    """The assistant writes its calls out, and the user reports their results."""
    result: list[Turn] = []
    after_result = False
    for turn in results_in_call_order(turns):
        if turn.calls:
            # If the text still ends as the model wrote it, the prompt repeats the answer exactly.
            written, is_spaced = format.write(turn.calls), turn.text[-1:].isspace()
            text = turn.text + written if is_spaced else joined(turn.text, written)
            turn = replace(turn, text=text, calls=())
        if is_result := turn.role == "tool":
            turn = Turn("user", f"{RESULT_TAGS[0]}\n{turn.text}\n{RESULT_TAGS[1]}")
        if after_result and turn.role == "user":
            turn = _merged("user", [result.pop(), turn])
        result.append(turn)
        after_result = is_result
    return result


def results_in_call_order(turns: list[Turn]) -> list[Turn]:
    """Clients may send results as they finish. Without ids, only their order shows their calls."""
    result: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if are_results and result:
            places = {call.id: i for i, call in enumerate(result[-1].calls)}
            if all(turn.call_id in places for turn in run):
                run.sort(key=lambda turn: places[turn.call_id])
        result += run
    return result


def transcript(turns: list[Turn]) -> list[Turn]:
    """The last resort, for a template that shows one user message and nothing else."""
    return [Turn("user", joined(*(f"{turn.role}: {turn.text}" for turn in turns)))]
