"""A model as a node describes it to a proxy, which then needs neither its folder nor the hub."""

from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Self

from api.model.files import ModelFiles
from api.preparation import Preparation, decode, encode
from api.preparer import PreparerSettings
from api.settings import ServiceSettings


@dataclass(frozen=True)
class ModelDescription:
    """All that turns a request into tokens, and tokens into an answer."""

    files: ModelFiles
    tool_call_parser: str
    reasoning_parser: str

    @classmethod
    def of(cls, settings: ServiceSettings, files: ModelFiles) -> Self:
        return cls(files, settings.tool_call_parser, settings.reasoning_parser)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return decode(data, cls)

    def encode(self) -> bytes:
        """Call it before a `Vocabulary` is made of the tokenizer, since that changes it."""
        return encode(self)

    @property
    def digest(self) -> str:
        """It leaves out the context's length, in which the nodes of one version may differ."""
        entries = vars(self) | {"files": vars(self.files) | {"tokenizer": 0, "max_model_len": 0}}
        return sha256(encode(entries)).hexdigest()[:16]

    def with_options(self, settings: ServiceSettings, own: ModelFiles) -> Self:
        """With the template and the parsers that `settings` name, if they name any."""
        files = self.files
        if settings.chat_template is not None:
            files = replace(files, chat_template=own.chat_template, tool_template=own.tool_template)
        parsers = {
            name: given
            for name in ("tool_call_parser", "reasoning_parser")
            if (given := getattr(settings, name)) != "auto"
        }
        return replace(self, files=files, **parsers)

    def preparation(
        self, settings: ServiceSettings, *, on_node: bool = False, foreign_engine: bool = False
    ) -> Preparation:
        preparing = PreparerSettings(
            self.tool_call_parser,
            on_node,
            foreign_engine,
            self.reasoning_parser,
            settings.return_tokens_as_token_ids,
        )
        return Preparation(preparing, self.files)
