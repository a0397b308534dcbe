"""Calls with a pair of tags for each parameter. Strings stand there without escapes."""

import json
from dataclasses import dataclass
from functools import cached_property

from api.replies.formats import parameters
from api.replies.formats.arguments import Arguments
from api.replies.formats.format import Call, Constraint
from api.replies.formats.inline import InlineFormat, read_name
from api.replies.formats.parameters import Parameter
from api.replies.lark import ANY_TEXT, Lark, quoted, without
from api.replies.markers import Markers
from api.replies.parser import ReplyParser, Signature
from api.replies.scanner import Emit, Scan
from api.requests.options import Schema


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(InlineFormat):
    """A parameter is `before_key key after_key before_text value after_value`.

    Each tag starts with "<". In a reply, the white space between tags is free.
    """

    before_key: str
    after_key: str
    before_text: str = ""
    before_json: str | None = None
    """It stands in place of `before_text`, if the format marks the values that are not strings."""
    after_value: str
    python_words: bool = False
    """The template writes booleans as Python does, so the model may too."""

    @property
    def markers(self) -> tuple[str, ...]:
        own = (self.before_key, self.after_key, self.before_text, self.after_value)
        return (*super().markers, *own)

    def write_arguments(self, call: Call) -> str:
        written = []
        for key, value in call.named_arguments.items():
            if isinstance(value, str):
                value = self.before_text + value
            else:
                value = self._before_json + json.dumps(value, ensure_ascii=False)
            written.append(f"{self.before_key}{key}{self.after_key}{value}{self.after_value}")
        return "".join(written)

    def signature(self, schema: Schema, enforced: bool) -> Signature:
        signature = parameters.signature_of(schema)
        for key, own, _ in parameters.parameters_of(schema)[0] if enforced else ():
            if not parameters.as_text(own, schema):  # The grammar has even its strings as JSON.
                signature[key] = []
        return signature

    def read_call(self, reply: ReplyParser) -> Scan[bool]:
        scanner = reply.scanner
        name = yield from read_name(scanner)
        if name not in reply.shape.tools:
            return False
        if self._name_ends.all and not (yield from scanner.accept(self._name_ends)):
            return False
        indent = _indent((yield from scanner.spaces()))
        if not (tag := (yield from scanner.accept(self._tags))):
            return False
        reply.begin_call(name)
        arguments = Arguments(reply.shape.tools[name], reply.arguments)
        while tag == self.before_key:
            key: list[str] = []
            if not (yield from scanner.until(self._key_ends, key.append)):
                return True
            opener = yield from scanner.accept(self._value_openers, or_cut_off=True)
            is_text = opener != self.before_json if self.before_json else None
            arguments.begin_value("".join(key), is_text)
            if not (tag := (yield from self._read_value(reply, arguments.add, indent))):
                return True  # The arguments stay unfinished, so no client takes them for whole.
            arguments.end_value()
        arguments.close()
        return True

    def _read_value(self, reply: ReplyParser, emit: Emit, indent: str) -> Scan[str]:
        """Returns the tag after the value, or nothing if the text ends first.

        A value may hold markup of its own. So a closing tag counts only if the call ends after it,
        or if the next parameter follows, and is not indented further than the first.
        """
        scanner = reply.scanner
        while end := (yield from scanner.until(self._value_ends, emit, or_cut_off=True)):
            space = yield from scanner.spaces()
            tag = yield from scanner.accept(self._tags, or_cut_off=True)
            if tag not in self._tags.all and not (yield from scanner.peek()):
                return "" if reply.is_cut_off else self.after_arguments
            is_next = tag != self.before_key or _indent(space) in ("", indent)
            if end != self._last_tags and tag in self._tags.all and is_next:
                return tag
            emit(end)
            scanner.put_back(space + tag)
        return ""

    @cached_property
    def _before_json(self) -> str:
        return self.before_json or self.before_text

    @cached_property
    def _name_ends(self) -> Markers:
        return Markers(filter(None, [self.before_arguments.strip()]))

    @cached_property
    def _tags(self) -> Markers:
        ends = (self.after_arguments.strip(), self.closer.strip())
        return Markers(filter(None, [self.before_key, *ends]))

    @cached_property
    def _key_ends(self) -> Markers:
        return Markers([self.after_key])

    @cached_property
    def _value_openers(self) -> Markers:
        tags = {self.before_text, self._before_json} - {""}
        bare = {tag.strip("\n") for tag in tags} - {""}
        return Markers({*tags, *bare, *(f"\n{tag}" for tag in bare)})

    @cached_property
    def _value_ends(self) -> Markers:
        return Markers([self.after_value.rstrip(), self.after_value.strip(), self._last_tags])

    @cached_property
    def _last_tags(self) -> str:
        """Where a reply ends in these, the model has forgotten to close its last value."""
        space = self.after_value[: self.after_value.index("<")]
        return space + self.after_arguments + self.closer

    def call_rule(self, lark: Lark, name: str, constraint: Constraint) -> str:
        root = constraint.schemas[name]
        listed = parameters.enforced_parameters(name, constraint)
        # So that a string can hold a closing tag, it ends only with the start of the next tag.
        # Each part of the call therefore ends with `joint`, and the next part starts after it.
        tags = self.before_key + self.after_arguments + self.after_value
        joint = "" if lark.has_token(tags) else "<"
        parts = [lark.literal(name + self.before_arguments + joint)]
        for parameter in listed:
            key = quoted(parameter.key) if parameter.key else parameters.other_key(lark, listed)
            head = f"{lark.literal(self.before_key.removeprefix(joint))} {key}"
            value = self._value_rule(lark, parameter, root, joint)
            count = "" if parameter.required else "?" if parameter.key else "*"
            parts.append(f"({head} {lark.literal(self.after_key)} {value}){count}")
        return " ".join([*parts, lark.literal(self.after_arguments.removeprefix(joint))])

    def _value_rule(self, lark: Lark, parameter: Parameter, root: Schema, joint: str) -> str:
        before_json, after = lark.literal(self._before_json), self.after_value + joint
        text = parameters.as_text(parameter.schema, root)
        if text is None:
            value = parameters.value_rule(lark, parameter.schema, root, self.python_words)
            return f"{before_json} {value} {lark.literal(after)}"
        closer, expression = self.after_value.strip(), text.expression
        if expression == ANY_TEXT and joint:
            string = lark.lazy(rf"{ANY_TEXT} {quoted(closer)} /\n*/ {quoted(joint)}")
        elif expression == ANY_TEXT:
            string = f"{lark.through(closer)} {lark.literal(after.partition(closer)[2])}"
        else:
            if text.nullable and not self.before_json:
                expression = f'({expression} | "null")'
            string = lark.through(after, f"({expression} & {without(quoted(closer))})")
        options = [f"{lark.literal(self.before_text)} {string}"]
        if text.nullable and self.before_json:
            options.append(f'{before_json} "null" {lark.literal(after)}')
        return lark.rule(*options)


def _indent(space: str) -> str:
    _, newline, indent = space.rpartition("\n")
    return indent if newline else ""
