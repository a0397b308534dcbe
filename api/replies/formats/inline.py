"""Replies of the usual kind: perhaps reasoning between two markers, then text with calls in it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from api.replies.formats.format import Call, Constraint, ReplyFormat
from api.replies.lark import ANY_TEXT, Lark
from api.replies.markers import Markers
from api.replies.parser import ReplyParser
from api.replies.scanner import Emit, Scan, Scanner
from api.tools.offer import NAME_LETTER

_NEWLINES = r"/\n{0,2}/"


@dataclass(frozen=True, kw_only=True)
class InlineFormat(ReplyFormat):
    """Calls are written `opener call (separator call)* closer`.

    A call is `before_name name before_arguments arguments after_arguments`.
    """

    opener: str
    before_name: str = ""
    before_arguments: str
    after_arguments: str = ""
    separator: str
    closer: str = ""
    triggers: tuple[str, ...]
    """What announces calls in the middle of an answer."""
    punctuation: tuple[str, ...] = ()
    """Other text around calls. Models vary in how they write it, so any order is accepted."""

    @abstractmethod
    def write_arguments(self, call: Call) -> str: ...

    @abstractmethod
    def read_call(self, reply: ReplyParser) -> Scan[bool]:
        """Read on from after the punctuation before a call. Returns whether it was a call."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, constraint: Constraint) -> str:
        """An expression for a call, from its name on."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.triggers, *self.punctuation, self.before_arguments, self.after_arguments)

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            f"{self.before_name}{self.write_name(call, number)}{self.before_arguments}"
            f"{self.write_arguments(call)}{self.after_arguments}"
            for number, call in enumerate(calls)
        )
        return self.opener + self.separator.join(written) + self.closer

    def write_name(self, call: Call, number: int) -> str:
        return call.name

    def read(self, reply: ReplyParser) -> Scan[None]:
        scanner, shape = reply.scanner, reply.shape
        triggers = _spaced(shape.spacing.before_calls, self.triggers if shape.tools else ())
        lead = yield from scanner.spaces()
        if shape.thinking != "no" and (yield from scanner.accept(Markers([shape.think.start]))):
            reply.is_reasoning = True
            lead = yield from scanner.spaces()
        if reply.is_reasoning:
            reply.reasoning(lead.lstrip("\n"))
            yield from self._read_reasoning(reply, triggers)
            reply.is_reasoning = False
            if reply.is_complete:
                return
            yield from scanner.spaces()
            lead = ""

        trigger = yield from scanner.accept(triggers)
        unannounced = shape.tools and not self.opener
        if trigger or (unannounced and (yield from scanner.peek()) == "{"):
            yield from self._read_calls(reply, lead + trigger, reply.content)
        else:
            reply.content(lead)
        yield from self._read_text(reply, triggers, reply.content)

    def _read_reasoning(self, reply: ReplyParser, triggers: Markers) -> Scan[None]:
        """A call here is a draft, unless the model then stops without ending its reasoning."""
        scanner, shape = reply.scanner, reply.shape
        ends = _spaced(shape.spacing.after_reasoning, [shape.think.end])
        marker = yield from scanner.until(Markers(ends.all + triggers.all), reply.reasoning)
        if marker not in triggers.all:
            return
        held = [marker]
        if (yield from scanner.until(ends, held.append)) or reply.is_cut_off:
            reply.reasoning("".join(held))
        else:
            scanner.read_again(held, self._read_text(reply, triggers, reply.reasoning))

    def _read_text(self, reply: ReplyParser, triggers: Markers, emit: Emit) -> Scan[None]:
        while not reply.is_complete and (
            trigger := (yield from reply.scanner.until(triggers, emit))
        ):
            yield from self._read_calls(reply, trigger, emit)

    def _read_calls(self, reply: ReplyParser, announcement: str, emit: Emit) -> Scan[None]:
        """`emit` gets whatever proves to be no call."""
        scanner = reply.scanner
        read = scanner.record = [announcement]
        yield from self.skip_punctuation(scanner)
        while (yield from self.read_call(reply)):
            if not reply.shape.parallel:
                reply.is_complete = True
                return
            yield from self.skip_punctuation(scanner, or_cut_off=True)
            read = scanner.record = []
        scanner.record = None
        emit("".join(read))

    def skip_punctuation(self, scanner: Scanner, *, or_cut_off: bool = False) -> Scan[None]:
        yield from scanner.spaces()
        while (yield from scanner.accept(self._punctuation, or_cut_off=or_cut_off)):
            yield from scanner.spaces()

    @cached_property
    def _punctuation(self) -> Markers:
        return Markers(self.triggers + self.punctuation)

    def rule(self, lark: Lark, constraint: Constraint) -> str:
        shape, answer = constraint.shape, lark.rule(*self.answers(lark, constraint))
        if shape.thinking == "no":
            return answer
        thought = f"{lark.through(shape.think.end)} {_NEWLINES}"
        if shape.thinking == "maybe":  # GLM-4.5 starts its reasoning on a new line.
            thought = f"({lark.optional(chr(10))} {lark.literal(shape.think.start)} {thought})?"
        return f"{thought} {answer}"

    def answers(self, lark: Lark, constraint: Constraint) -> list[str]:
        """The alternatives for what follows the reasoning."""
        content = [lark.embedded(constraint.content)] if constraint.content else []
        if not constraint.schemas:
            return content
        call = lark.rule(*(self.call_rule(lark, name, constraint) for name in constraint.schemas))
        more = f"({lark.literal(self.separator + self.before_name)} {call})*"
        calls = lark.rule(
            f"{call} {more if constraint.shape.parallel else ''} {lark.literal(self.closer)}"
        )
        space = lark.optional(constraint.shape.spacing.before_calls)
        only_calls = f"{space} {lark.literal(self.opener + self.before_name)} {calls}"
        if constraint.required:
            return [only_calls]
        if content:
            return [*content, only_calls]
        return self.free_answers(lark, calls, constraint)

    def free_answers(self, lark: Lark, calls: str, constraint: Constraint) -> list[str]:
        """Any text, which may end in calls. The rule `calls` starts at the first call's name."""
        answers = [ANY_TEXT]
        for trigger in self.triggers:
            _, found, rest = (self.opener + self.before_name).partition(trigger)
            if found:
                answers.append(f"{lark.through(trigger)} {lark.literal(rest)} {calls}")
        return answers


def read_name(scanner: Scanner) -> Scan[str]:
    return scanner.span(lambda letter: bool(NAME_LETTER.match(letter)))


def _spaced(space: str, markers: Sequence[str]) -> Markers:
    return Markers(before + marker for marker in markers for before in ("", space))
