"""Converts between text and token ids."""

import re
from collections.abc import Iterable

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from protocol.errors import ApiError, bad_request

# These Unicode noncharacters are put inside a marker, so that it is tokenized as plain text.
# The tokenizer matches most added tokens before it normalizes. BREAK prevents that match, and the
# normalizer then deletes BREAK.
BREAK = "\ufdd0\ufdef"
# Tokens marked `normalized` (DeepSeek's) are matched later, and a Unigram model finds them in its
# own vocabulary. LATE_BREAK therefore stays until the text is split into words, and ends a word.
LATE_BREAK = "\ufdd2"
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


BYTE_OF_LETTER = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = size
        added = tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special = frozenset(id for id, token in added.items() if token.special)
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        # Add the step that deletes BREAK only once, even if this tokenizer was wrapped before.
        if all(BREAK in step.normalize_str(BREAK) for step in own):
            tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
        self._tokenizer = tokenizer
        self.matched_late = frozenset(
            token.content
            for token in added.values()
            if token.normalized or not isinstance(tokenizer.model, models.BPE)
        )
        """The added tokens that only LATE_BREAK can keep the tokenizer from seeing."""
        if self.matched_late:
            _drop_late_breaks(tokenizer)
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        framed = self._encode("a", add_special_tokens=True)
        self.opening = framed[: framed.index(self._anchor[0])] if self._anchor else []
        """The tokens that `add_special_tokens` puts before a text."""
        self._anchor_length = len(self.decode(self._anchor))
        self._bytes: dict[int, bytes] = {}

    def added_in(self, texts: Iterable[str]) -> dict[str, int]:
        """The added tokens that these texts hold."""
        joined = "\0".join(texts)
        return {name: id for name, id in sorted(self.added.items()) if name in joined}

    def encode(self, text: str, *, add_special_tokens: bool, limit: int, param: str) -> list[int]:
        """Count a long text in slices first, since encoding takes 100 times the text's memory."""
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
                    f"Token id {token} in {param} is out of vocabulary: "
                    f"this model has {self.size} tokens, with ids from 0 to {self.size - 1}.",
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
            if all(letter in BYTE_OF_LETTER for letter in name):
                return bytes(BYTE_OF_LETTER[letter] for letter in name)
        return text.encode()


def _drop_late_breaks(tokenizer: Tokenizer) -> None:
    own = [] if tokenizer.pre_tokenizer is None else [tokenizer.pre_tokenizer]
    drop = pre_tokenizers.Split(LATE_BREAK, "removed")
    if all(step.pre_tokenize_str("a")[0][0] == "a" for step in own):
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([drop, *own])
        return
    # This tokenizer puts a space before each part of a text, so the break must go after its own
    # steps. That is slower, and a byte-level step has spelled the break as bytes by then.
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    as_bytes = "".join(letters[byte] for byte in LATE_BREAK.encode())
    if any(as_bytes in word for word, _ in own[0].pre_tokenize_str(LATE_BREAK)):
        drop = pre_tokenizers.Split(as_bytes, "removed")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*own, drop])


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
