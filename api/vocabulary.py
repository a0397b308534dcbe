"""Between text and token ids."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, normalizers

from api.errors import ApiError, bad_request

# Unicode keeps noncharacters for such internal use. The tokenizer looks for control tokens before
# it normalizes, so this breaks one up, and is then deleted.
_BREAK = "\ufdd0\ufdef"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SLICE = 2**15
_SLACK_PER_SLICE = 64
_USUAL_CHARACTERS_PER_TOKEN = 6
_MOST_CHARACTERS_PER_TOKEN = 16


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = size
        added = tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special = frozenset(id for id, token in added.items() if token.special)
        controls = "|".join(re.escape(added[id].content) for id in sorted(self.special))
        self._controls = re.compile(controls or "(?!)")
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        self._tokenizer = tokenizer
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self.decode(self._anchor))
        self._bytes: dict[int, bytes] = {}

    def as_plain_text(self, value: Any) -> Any:
        """JSON-like data in whose strings a control token's name will be encoded as text."""
        if isinstance(value, str):
            return self._controls.sub(lambda m: m[0][0] + _BREAK + m[0][1:], value)
        if isinstance(value, list):
            return [self.as_plain_text(item) for item in value]
        if isinstance(value, dict):
            return {self.as_plain_text(k): self.as_plain_text(v) for k, v in value.items()}
        return value

    def encode(self, text: str, *, add_special_tokens: bool, limit: int, param: str) -> list[int]:
        """A text far over `limit` is refused early: encoding takes 100 times its memory."""
        if len(text) > max(_SLICE, limit * _USUAL_CHARACTERS_PER_TOKEN):
            at_least = 0
            for start in range(0, len(text), _SLICE):
                count = len(self._encode(text[start : start + _SLICE], False))
                at_least += max(0, count - _SLACK_PER_SLICE)
                if at_least > limit:
                    raise prompt_too_long(f"more than {at_least} tokens", limit, param)
            check_characters(len(text), limit, param)
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch form releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        return ids

    def decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text

    def check(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise bad_request(
                    f"Token id {token} in {param} is out of range: "
                    f"this model's ids run from 0 to {self.size - 1}.",
                    param,
                )

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        spelled = self._bytes.get(token)
        if spelled is None:
            spelled = self._bytes[token] = self._spell(token)
        return spelled

    def opening_bytes_of(self, token: int) -> bytes:
        """What a token gives at the start of a text, where SentencePiece drops a space."""
        spelled = self.bytes_of(token)
        if spelled.startswith(b" ") and self.decode([token]).encode() == spelled[1:]:
            return spelled[1:]
        return spelled

    def label(self, token: int) -> str:
        """A token in logprobs, where parts of characters must stay distinct."""
        spelled = self.bytes_of(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def _spell(self, token: int) -> bytes:
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:
            name = self._tokenizer.id_to_token(token) or ""
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(letter in _ALPHABET for letter in name):
                return bytes(_ALPHABET[letter] for letter in name)
        return text.encode()


def check_characters(count: int, limit: int, param: str) -> None:
    """Refuse, at no cost, a text far longer than any real one of `limit` tokens."""
    if count > max(2**20, limit * _MOST_CHARACTERS_PER_TOKEN):
        raise prompt_too_long(f"{count} characters", limit, param)


def prompt_too_long(size: str, limit: int, param: str) -> ApiError:
    return bad_request(
        f"This model's maximum context length is {limit} tokens, the answer included, "
        f"but the prompt has {size}.",
        param,
        "context_length_exceeded",
    )
