"""Reads Mistral's tekken.json with mistral-common."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from api.model import hub
from api.model.byte_pairs import SAMPLE, BytePairs
from api.model.tekken_chat import THINK, chat_template


class _Config(msgspec.Struct):
    pattern: str


class _File(msgspec.Struct):
    """The library does not show the pattern that it has read."""

    config: _Config


def read(path: Path) -> BytePairs:
    text = hub.read_text(path, ValueError)
    pattern = msgspec.json.decode(text, type=_File).config.pattern
    with path.open("rb") as file:
        is_plain = json.detect_encoding(file.read(4)) == "utf-8"
    tekken = Tekkenizer.from_file(path) if is_plain else _from_text(text)
    pieces = [tekken.id_to_byte_piece(id, SpecialTokenPolicy.KEEP) for id in range(tekken.n_words)]
    first = tekken.num_special_tokens
    return BytePairs(
        pattern=pattern,
        tokens={piece: id for id, piece in enumerate(pieces[first:], first)},
        control={piece.decode(): id for id, piece in enumerate(pieces[:first])},
        bos=pieces[tekken.bos_id].decode(),
        eos=pieces[tekken.eos_id].decode(),
        chat_template=chat_template(tekken.version.value, THINK.encode() in pieces[:first]),
        sample=tekken.encode(SAMPLE, bos=False, eos=False),
    )


def _from_text(text: str) -> Tekkenizer:
    """The library reads only a file, and only in UTF-8 without a byte order mark."""
    with TemporaryDirectory() as folder:
        copy = Path(folder, "tekken.json")
        copy.write_text(text, encoding="utf-8")
        return Tekkenizer.from_file(copy)
