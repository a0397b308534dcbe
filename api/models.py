"""The models that a service offers: a node has one, and a proxy any number, each in versions."""

from typing import NamedTuple, Protocol

from api.description import ModelDescription
from api.model.files import ModelFiles
from api.preparation import Preparation
from api.settings import ServiceSettings
from protocol.jobs import Backend


class Listing(NamedTuple):
    names: list[str]
    """What clients may call the model. The first is its usual name."""
    root: str
    max_model_len: int | None
    """None until one of its nodes has joined."""


class Target(NamedTuple):
    """One version of a model, which serves a request from its template to its last token."""

    names: list[str]
    preparation: Preparation
    backend: Backend
    max_model_len: int
    version: str | None = None


class Models(Protocol):
    @property
    def preparation(self) -> Preparation:
        """One that always exists, to read bodies whose model is not known yet."""

    def listings(self) -> list[Listing]:
        """The default model comes first."""

    def sole(self) -> Target | None:
        """The target, if there is only one. Then no body has to be read to find it."""

    async def choose(self, model: str, conversation: bytes) -> Target:
        """The version that is to serve a conversation. Raises ApiError."""

    def targets(self, model: str) -> list[Target]:
        """Every version of a model that is known here."""


class OneModel:
    def __init__(
        self, settings: ServiceSettings, files: ModelFiles, backend: Backend, on_node: bool = False
    ) -> None:
        self.preparation = ModelDescription.of(settings, files).preparation(
            settings, on_node=on_node
        )
        self._root = settings.model
        self._names = settings.model_names
        self._limit = files.max_model_len
        self._backend = backend

    def listings(self) -> list[Listing]:
        return [Listing(self._names, self._root, self.sole().max_model_len)]

    def sole(self) -> Target:
        length = min(self._limit, self._backend.max_model_len or self._limit)
        return Target(self._names, self.preparation, self._backend, length)

    async def choose(self, model: str, conversation: bytes) -> Target:
        return self.sole()

    def targets(self, model: str) -> list[Target]:
        return [self.sole()] if model in self._names else []
