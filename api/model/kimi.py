"""Reads Kimi's tiktoken.model with tiktoken.

The file holds only the ordinary tokens. The split pattern and the number of control tokens are in
the checkpoint's tokenization_kimi.py, which is never run, so they are repeated here.
"""

import os
from pathlib import Path

import msgspec
from tiktoken import Encoding
from tiktoken.load import load_tiktoken_bpe

from api.model import hub
from api.model.byte_pairs import SAMPLE, BytePairs

_CLASS = "TikTokenTokenizer"
_CONTROL_TOKENS = 256
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class _Config(msgspec.Struct):
    added_tokens_decoder: dict[int, _AddedToken]
    tokenizer_class: str = _CLASS


def read(path: Path) -> BytePairs:
    config = _config(path.with_name("tokenizer_config.json"))
    # tiktoken would otherwise keep a copy in /tmp, and go on reading that after the file changes.
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    tokens = load_tiktoken_bpe(str(path))
    if sorted(tokens.values()) != list(range(len(tokens))):
        raise ValueError("its ids have gaps or repeats")
    if not all(bytes([byte]) in tokens for byte in range(256)):
        raise ValueError("some bytes have no token")
    ids, listed = range(len(tokens), len(tokens) + _CONTROL_TOKENS), config.added_tokens_decoder
    for id in listed.keys() - ids:
        raise ValueError(
            f"tokenizer_config.json adds token {id}, but added tokens have the ids "
            f"{ids[0]} to {ids[-1]}"
        )
    encoding = Encoding(path.name, pat_str=PATTERN, mergeable_ranks=tokens, special_tokens={})
    names = {id: listed[id].content if id in listed else f"<|reserved_token_{id}|>" for id in ids}
    return BytePairs(
        pattern=PATTERN,
        tokens=tokens,
        control={name: id for id, name in names.items()},
        visible=frozenset(token.content for token in listed.values() if not token.special),
        eos="[EOS]",
        sample=encoding.encode_ordinary(SAMPLE),
    )


def _config(path: Path) -> _Config:
    try:
        config = msgspec.json.decode(hub.read_text(path, ValueError), type=_Config)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path.name} is not valid: {error}") from error
    if config.tokenizer_class != _CLASS:
        raise ValueError(
            f"its split pattern is in the code of {config.tokenizer_class}, which is never run. "
            f"Only that of Kimi's {_CLASS} is known"
        )
    return config
