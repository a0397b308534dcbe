"""Writes a vocabulary of tiktoken's kind as a tokenizer.json, which the rest of kvrelay takes.

Such a vocabulary has no list of merges: tiktoken joins the two neighbours that together make the
token with the lowest id. Listing every way to split each token, in that order, does the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from api.model.vocabulary import BYTE_OF_LETTER

SAMPLE = (
    "It's 1234567 o'clock,  I'VE  said: \u4f60\u597dWorld\u3002\r\n\n\tcaf\u00e9/\U0001f30d {x}  "
)
"""A text with every kind of word that the split patterns tell apart."""

_LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
_AS_BYTES = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_WHOLE_AND_EXACT = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


@dataclass(frozen=True, kw_only=True)
class BytePairs:
    """What a tokenizer's own library has read from its file."""

    pattern: str
    """Splits a text into words. No token spans two."""
    tokens: Mapping[bytes, int]
    control: Mapping[str, int]
    """Tokens that stand for no bytes. Only a chat template or the model may write them."""
    visible: frozenset[str] = frozenset()
    """The control tokens that are not special, so that an answer shows them."""
    bos: str | None = None
    """The control token that starts every text."""
    eos: str
    chat_template: str | None = None
    sample: list[int]
    """What the library makes of SAMPLE."""

    def tokenizer_json(self) -> str:
        ordered = sorted(self.tokens.items(), key=lambda item: item[1])
        words = {token.decode("latin-1").translate(_LETTER_OF_BYTE): id for token, id in ordered}
        merges = [
            (word[:cut], word[cut:])
            for word in words
            for cut in range(1, len(word))
            if word[:cut] in words and word[cut:] in words
        ]
        split = {"pattern": {"Regex": self.pattern}, "behavior": "Isolated", "invert": False}
        content = {
            "version": "1.0",
            "added_tokens": [
                {"id": id, "content": name, "special": name not in self.visible} | _WHOLE_AND_EXACT
                for name, id in self.control.items()
            ],
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [{"type": "Split", **split}, _AS_BYTES],
            },
            # Like tiktoken, `ignore_merges` takes a word that is a token without merging it.
            "model": {
                "type": "BPE",
                "vocab": {**words, **self.control},
                "merges": merges,
                "ignore_merges": True,
            },
            "post_processor": self._opening(self.bos) if self.bos else None,
            "decoder": _AS_BYTES,
        }
        return msgspec.json.encode(content).decode()

    def _opening(self, bos: str) -> dict[str, Any]:
        start = {"SpecialToken": {"id": bos, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {bos: {"id": bos, "ids": [self.control[bos]], "tokens": [bos]}},
        }
