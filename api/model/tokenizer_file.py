"""Finds and reads a model's tokenizer, in whichever of three forms it is shipped."""

import hashlib
import os
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Self

from tokenizers import Tokenizer

from api.model import hub
from api.model.byte_pairs import SAMPLE, BytePairs
from api.model.source import ModelSource

TOKENIZER = "tokenizer.json"


class _Reader(NamedTuple):
    module: str
    """It is imported only for a model that needs it."""
    extra: str


_READERS = {
    "tekken.json": _Reader("api.model.tekken", "mistral"),
    "tiktoken.model": _Reader("api.model.kimi", "tiktoken"),
}


@dataclass(frozen=True)
class TokenizerFile:
    path: Path
    tokenizer: Tokenizer
    digest: str
    control_tokens: list[int] = field(default_factory=list)
    special_tokens: dict[str, str] = field(default_factory=dict)
    """Like `chat_template`, these hold where the model's other files say nothing."""
    chat_template: str | None = None

    @classmethod
    def load(cls, source: ModelSource, fault: type[Exception]) -> Self:
        path = _find(source, fault)
        if path.name == TOKENIZER:
            return cls._parse(hub.read_text(path, fault), path, fault)
        pairs = _read(path, fault)
        file = cls._parse(pairs.tokenizer_json(), path, fault)
        if file.tokenizer.encode(SAMPLE, add_special_tokens=False).ids != pairs.sample:
            raise fault(f"{path} has a split pattern that kvrelay does not follow as it should.")
        special = {"bos_token": pairs.bos, "eos_token": pairs.eos}
        return replace(
            file,
            control_tokens=list(pairs.control.values()),
            special_tokens={name: text for name, text in special.items() if text},
            chat_template=pairs.chat_template,
        )

    @classmethod
    def _parse(cls, text: str, path: Path, fault: type[Exception]) -> Self:
        # We encode one prompt at a time, so the library's thread pool would only take cores.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            tokenizer: Tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises plain Exceptions.
            raise fault(f"{path} is not a valid tokenizer: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return cls(path, tokenizer, hashlib.sha256(text.encode()).hexdigest()[:16])


def _find(source: ModelSource, fault: type[Exception]) -> Path:
    for repository in source.repositories:
        if repository.has(TOKENIZER):
            return repository.folder / TOKENIZER
    for repository in source.repositories:
        if not any(map(repository.has, _READERS)):
            repository.fetch(list(_READERS))
        for name in filter(repository.has, _READERS):
            return repository.folder / name
    raise fault(f"{source.name} has no {TOKENIZER}, {' or '.join(_READERS)}.")


def _read(path: Path, fault: type[Exception]) -> BytePairs:
    module, extra = _READERS[path.name]
    try:
        reader = import_module(module)
    except ModuleNotFoundError as error:
        raise fault(
            f"A model with only a {path.name} needs the {extra} extra: "
            f"in a clone, pip install '.[{extra}]'"
        ) from error
    try:
        pairs: BytePairs = reader.read(path)
    except Exception as error:  # The libraries check a file with assertions and look-ups.
        cause = str(error) if isinstance(error, ValueError | OSError) else repr(error)
        raise fault(f"{path} is not a valid tokenizer: {cause[:300]}") from error
    return pairs
