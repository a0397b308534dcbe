"""One version of a model: the nodes that can exchange KV, with a dispatcher of their own.

A job lives and ends in one dispatcher. That is why neither KV nor a failover can cross versions.
"""

from dataclasses import dataclass
from hashlib import sha256

from api.models import Target
from api.preparation import Preparation
from kv_cache.keys import fingerprint
from protocol.wire import NodeInfo
from proxy.backend import ClusterBackend
from proxy.fleet.member import Member


def version_id(model: str, info: NodeInfo) -> str:
    """The same on every proxy, for all nodes of `model` with these weights, layout and files."""
    parts = (model, info.tokenizer, info.description or "", fingerprint(info.layout).hex())
    return sha256("\0".join(parts).encode()).hexdigest()[:8]


@dataclass(eq=False)
class Version:
    model: str
    backend: ClusterBackend
    preparation: Preparation
    limit: int | None
    """The proxy's own limit on the context, if it has one for this model."""
    root: str
    revision: str | None
    used_at: float
    """When it last had a node or a job."""
    id: str = ""
    """Empty until the first node joins: the proxy takes requests for its MODEL even before that."""

    def __post_init__(self) -> None:
        self.dispatcher = self.backend.dispatcher
        self.fleet = self.dispatcher.fleet

    @property
    def max_model_len(self) -> int:
        return min(filter(None, (self.limit, self.backend.max_model_len)), default=0)

    @property
    def linked(self) -> list[Member]:
        return [member for member in self.fleet.members.values() if member.linked]

    def target(self, names: list[str]) -> Target:
        return Target(names, self.preparation, self.backend, self.max_model_len, self.id or None)
