"""Decides which model and version a node belongs to, and whether it may join."""

import logging
from functools import partial
from typing import NamedTuple

from api.preparation import Preparation
from protocol.wire import REFUSED_RETRY_SECONDS, Join, NodeInfo, Role, disagreement
from proxy.fleet.member import Member, NodeConnection
from proxy.fleet.registry import Fleet
from proxy.models.catalog import Catalog
from proxy.models.model import Model
from proxy.models.preparations import Wanted
from proxy.models.version import Version, version_id
from proxy.settings import ProxySettings

logger = logging.getLogger(__name__)

MAX_REFUSED = 256
_LISTED_SECONDS = 3 * REFUSED_RETRY_SECONDS
_FIRST_CHOICE_SECONDS = 10.0
"""After a proxy starts, a node that was refused must not get in first and shut the others out."""


class Place(NamedTuple):
    """Where a node may join. The model and the version need not exist yet."""

    model: Model
    id: str
    preparation: Preparation
    limit: int | None


class Refusal(NamedTuple):
    """Why a node may not join, and as what it would."""

    model: str
    version: str
    reason: str
    if_allowed: str | None = None
    """What `kvrelay rollout allow` does for the node, if that would let it join."""

    def __str__(self) -> str:
        if self.if_allowed is None:
            return self.reason
        return f"{self.reason}. `kvrelay rollout allow {self.version}` {self.if_allowed}"


class RefusedNode(NamedTuple):
    info: NodeInfo
    role: Role
    refusal: Refusal
    at: float


class Joining:
    def __init__(self, settings: ProxySettings, catalog: Catalog, now: float) -> None:
        self._started = now
        self._settings = settings
        self._catalog = catalog
        self._refused: dict[str, RefusedNode] = {}

    def place(self, join: Join, now: float) -> Place | Refusal | Wanted:
        """Nothing changes. `Wanted` is the description that the proxy must learn first."""
        catalog, info = self._catalog, join.info
        names, own = info.names or [info.model], catalog.own
        model = next(filter(None, map(catalog.named, names)), None)
        if model is None and not info.names and info.model == self._settings.model:
            model = own
        if model is None and self._settings.rollout == "auto":
            model = catalog.new_model(names)
        if model:
            return self._place_in(model, join, now)
        reason = f"this proxy does not serve the model {names[0]!r}"
        if self._may_be_own(info):
            if not isinstance(placed := self._place_in(own, join, now), Refusal):
                return placed
            reason = placed.reason if own.has_one_at_a_time else reason
        use = f"adds it as the model {names[0]!r}; --served-model-name can name another"
        return Refusal(names[0], version_id(names[0], info), reason, use)

    def enter(
        self, place: Place, join: Join, link: NodeConnection, now: float
    ) -> tuple[Version, Member]:
        """Add the node where `place` has just put it."""
        catalog, model, info = self._catalog, place.model, join.info
        catalog.models[model.name] = model
        if info.names[:1] == [model.name] and model is not catalog.own:
            model.names = info.names
        version = model.version(place.id) or self._begin(model, place, info)
        if model.has_one_at_a_time:
            model.versions.sort(key=lambda each: each is version)
        if (earlier := catalog.find_node(info.id)) and earlier[0] is not version:
            earlier[0].dispatcher.leave(earlier[1], now)
            del earlier[0].fleet.members[info.id]
        self._refused.pop(info.id, None)
        return version, version.dispatcher.join(info, join.status, link, now)

    def note_refused(self, node: RefusedNode) -> None:
        self._refused.pop(node.info.id, None)
        self._refused[node.info.id] = node
        if len(self._refused) > MAX_REFUSED:
            del self._refused[next(iter(self._refused))]

    def refused(self, now: float) -> list[RefusedNode]:
        """The nodes that still ask to join."""
        return [node for node in self._refused.values() if now - node.at < _LISTED_SECONDS]

    def _may_be_own(self, info: NodeInfo) -> bool:
        """The proxy's MODEL may lie in another folder on a node, which then has another name."""
        own = self._catalog.own
        if info.names and info.model != self._settings.model:
            return False
        id = version_id(own.name, info)
        is_known = own.version(id) or (own.rule and id in own.rule.shares)
        return len(self._catalog.models) == 1 or bool(is_known)

    def _place_in(self, model: Model, join: Join, now: float) -> Place | Refusal | Wanted:
        catalog, preparations, info = self._catalog, self._catalog.preparations, join.info
        id, is_own = version_id(model.name, info), model is catalog.own
        refusal, version = partial(Refusal, model.name, id), model.version(id)
        # A node that does not describe its model can only use the proxy's files.
        as_new = "takes it as a new version" if info.description else None
        if model.rule and id not in model.rule.shares:
            return refusal(f"version {id} of {model.name!r} is not allowed", "allows it")
        if model.has_one_at_a_time:
            if reference := model.versions and model.versions[-1].fleet.reference(info):
                if reason := disagreement(reference.info, info):
                    return refusal(reason, as_new)
                # For the proxy's MODEL, its own template and parsers count, not the nodes'.
                if not is_own and info.description != reference.info.description:
                    what = "chat template, parsers or generation defaults"
                    return refusal(f"{info.id} and {reference.id} differ in their {what}", as_new)
                version = model.versions[-1]
            elif join.was_refused and now < self._started + _FIRST_CHOICE_SECONDS:
                return refusal("the proxy has just started, and waits for the nodes that it had")
        uses_own_files = not info.description or (is_own and model.has_one_at_a_time)
        tokenizer = preparations.tokenizer if uses_own_files else info.tokenizer
        if reason := (version.fleet if version else Fleet(self._settings, tokenizer)).objection(
            info
        ):
            return refusal(reason, as_new if tokenizer != info.tokenizer else None)
        holder = catalog.find_node(info.id)
        if holder and holder[0] is not version and holder[1].state != "down":
            return refusal(f"a node at {holder[1].info.url} has the id {info.id} (--node-id)")
        if version:
            return Place(model, version.id, version.preparation, version.limit)
        if uses_own_files:
            return Place(model, id, preparations.own, preparations.max_model_len)
        wanted = Wanted(info.description or "", is_own)
        if preparation := preparations.find(wanted):
            return Place(model, id, preparation, self._settings.max_model_len if is_own else None)
        return wanted

    def _begin(self, model: Model, place: Place, info: NodeInfo) -> Version:
        # Requests that came before any node wait in a version without an id. It may become only
        # one that has traffic, or a restart would send them to weights that were rolled back.
        has_traffic = not model.rule or model.rule.shares[place.id]
        version = model.version("") if has_traffic else None
        if version is None or version.preparation is not place.preparation:
            version = self._catalog.add_version(model, place.preparation, place.limit, info)
        version.id, version.limit = place.id, place.limit
        if not (model is self._catalog.own and model.has_one_at_a_time):
            version.root, version.revision = info.model, info.revision
        version.backend.name(model.name, place.id)
        logger.info("%s brings version %s of %r", info.id, place.id, model.name)
        return version
