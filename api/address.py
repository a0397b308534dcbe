"""Reads of a body only what decides where it goes: its model, and which conversation it is part of.

It finds no fault with a body. The route does that later, in the client's terms.
"""

from contextlib import suppress
from hashlib import sha256

import msgspec
from msgspec import Raw, Struct

_FAULTS = (msgspec.DecodeError, UnicodeError, RecursionError)
_MAX_NAME = 4096


class Address(Struct):
    model: str | None = None
    previous_response_id: str | None = None
    conversation: bytes = b""
    """A digest that is the same for all turns of a conversation."""


class _Body(Struct):
    model: str | None = None
    previous_response_id: Raw = Raw()
    messages: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()


class _Part(Struct):
    text: str = ""


class _Message(Struct):
    role: str | None = None
    content: Raw = Raw()


def address_of(body: bytes | bytearray) -> Address:
    try:
        fields = msgspec.json.decode(body, type=_Body)
    except _FAULTS:
        return Address()
    address = Address(fields.model and fields.model[:_MAX_NAME])
    with suppress(*_FAULTS):
        previous = msgspec.json.decode(fields.previous_response_id, type=str)
        address.previous_response_id = previous[:_MAX_NAME]
    opening = bytes(fields.prompt)
    with suppress(*_FAULTS):
        opening = _first_user_text(fields.messages or fields.input).encode()
    address.conversation = sha256(opening).digest()[:16]
    return address


def _first_user_text(items: Raw) -> str:
    """Only the text counts, since clients move cache marks and rewrite system prompts."""
    messages = msgspec.json.decode(items, type=str | list[_Message])
    if isinstance(messages, str):
        return messages
    first = next((message.content for message in messages if message.role == "user"), Raw())
    content = msgspec.json.decode(first, type=str | list[_Part])
    return content if isinstance(content, str) else "".join(part.text for part in content)
