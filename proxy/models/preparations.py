"""The tokenizers and templates that a proxy holds: its own, and those that nodes have described.

Versions that are described alike share one. So new weights alone cost a proxy no time or memory.
"""

import asyncio
from collections.abc import Collection
from typing import NamedTuple

from api.description import ModelDescription
from api.model.files import ModelFiles
from api.preparation import Preparation
from proxy.settings import ProxySettings


class Wanted(NamedTuple):
    digest: str
    """`NodeInfo.description`."""
    with_options: bool
    """It is for the proxy's MODEL, to which the proxy's template and parsers apply."""


class Preparations:
    def __init__(self, settings: ProxySettings, files: ModelFiles) -> None:
        self._settings = settings
        self._files = files
        self.tokenizer = files.digest
        self.max_model_len = files.max_model_len
        description = ModelDescription.of(settings, files)
        self._own_digest = description.digest
        self.own = description.preparation(settings, foreign_engine=bool(settings.vllm_workers))
        self._learned: dict[Wanted, Preparation] = {}

    def find(self, wanted: Wanted) -> Preparation | None:
        return self.own if wanted.digest == self._own_digest else self._learned.get(wanted)

    async def learn(self, wanted: Wanted, data: bytes) -> None:
        """Return once requests can be prepared without delay. Raises if they cannot be at all."""

        def load() -> Preparation:
            description = ModelDescription.decode(data)
            if wanted.with_options:
                description = description.with_options(self._settings, self._files)
            return description.preparation(self._settings)

        preparation = await asyncio.to_thread(load)
        try:
            await preparation.warm_up()
        except BaseException:
            preparation.close()
            raise
        self._learned[wanted] = preparation

    def keep_only(self, used: Collection[Preparation]) -> None:
        for wanted, preparation in list(self._learned.items()):
            if preparation not in used:
                self._learned.pop(wanted).close()

    def close(self) -> None:
        self.keep_only(())
        self.own.close()
