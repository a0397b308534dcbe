"""Reads Mistral's tekken.json with mistral-common."""

from pathlib import Path

import msgspec
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from api.model.byte_pairs import SAMPLE, BytePairs
from api.model.tekken_chat import TEMPLATES


class _Config(msgspec.Struct):
    pattern: str


class _File(msgspec.Struct):
    """The library does not show the pattern that it has read."""

    config: _Config


def read(path: Path) -> BytePairs:
    pattern = msgspec.json.decode(path.read_bytes(), type=_File).config.pattern
    tekken = Tekkenizer.from_file(path)
    pieces = [tekken.id_to_byte_piece(id, SpecialTokenPolicy.KEEP) for id in range(tekken.n_words)]
    first = tekken.num_special_tokens
    return BytePairs(
        pattern=pattern,
        tokens={piece: id for id, piece in enumerate(pieces[first:], first)},
        control={piece.decode(): id for id, piece in enumerate(pieces[:first])},
        bos=pieces[tekken.bos_id].decode(),
        eos=pieces[tekken.eos_id].decode(),
        chat_template=TEMPLATES.get(tekken.version.value),
        sample=tekken.encode(SAMPLE, bos=False, eos=False),
    )
