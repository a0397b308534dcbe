"""All models of a proxy. It is the API layer's `Models`, and keeps the versions' time."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from itertools import filterfalse
from time import monotonic

from api.models import Listing, Target
from api.preparation import Preparation
from api.preparer import no_such_model
from protocol.errors import VERSION_GONE, ApiError, Failure
from protocol.rollout import Rule, merge
from protocol.wire import Beat, NodeInfo, Refused, Rules
from proxy.backend import SHUTTING_DOWN, ClusterBackend
from proxy.dashboard.history import History
from proxy.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from proxy.fleet.member import Member
from proxy.metrics import Metrics
from proxy.models.model import Model
from proxy.models.preparations import Preparations
from proxy.models.version import Version
from proxy.settings import ProxySettings

logger = logging.getLogger(__name__)

FORGET_SECONDS = 60.0
"""A version that has been replaced is forgotten after this long without nodes or jobs."""


class Catalog:
    def __init__(
        self, settings: ProxySettings, preparations: Preparations, metrics: Metrics
    ) -> None:
        self._settings = settings
        self.preparations = preparations
        self.metrics = metrics
        self.history = History(monotonic())
        self.is_leaving = False
        """The proxy has been told to end. It takes new requests until it is `draining`."""
        self.draining = False
        self.rules: dict[str, Rule] = {}
        self.awaited = dict.fromkeys(settings.expected_ids)
        """Expected nodes that have never been ready."""
        self.own = self.new_model(settings.model_names)
        self.models = {self.own.name: self.own}
        for name in filterfalse(self.named, settings.other_model_names):
            self.models[name] = self.new_model([name])
        self._configured = set(self.models)
        self.add_version(self.own, preparations.own, preparations.max_model_len)

    # What is there.

    def served(self) -> list[Model]:
        return [model for model in self.models.values() if not model.is_removed]

    def named(self, name: str) -> Model | None:
        return self.models.get(name) or next(
            (model for model in self.models.values() if name in model.names), None
        )

    def versions(self) -> Iterator[tuple[Model, Version]]:
        return ((model, version) for model in self.models.values() for version in model.versions)

    def members(self) -> Iterator[tuple[Version, Member]]:
        for _, version in self.versions():
            for member in version.fleet.members.values():
                yield version, member

    def find_node(self, id: str) -> tuple[Version, Member] | None:
        fleets = (version for _, version in self.versions() if id in version.fleet.members)
        return next(((version, version.fleet.members[id]) for version in fleets), None)

    # For the API layer.

    @property
    def preparation(self) -> Preparation:
        return self.preparations.own

    def listings(self) -> list[Listing]:
        return [_listing(model) for model in self.served()]

    def sole(self) -> Target | None:
        own = self.own
        if len(self.models) == len(own.versions) == 1 and not own.rule:
            return own.versions[0].target(own.names)
        return None

    async def choose(self, model: str, conversation: bytes) -> Target:
        timeout = self._settings.node_wait_timeout
        deadline = monotonic() + timeout
        while (found := self.named(model)) and not found.is_removed:
            if self.draining:
                raise ApiError(SHUTTING_DOWN)
            if version := found.choose(conversation):
                return version.target(found.names)
            # Only a node can bring the tokenizer, so there is no queue to wait in yet.
            if monotonic() >= deadline:
                message = f"No node could take the request within {timeout:g} s."
                raise ApiError(Failure(503, message, "no_node", retry_after=5))
            await asyncio.sleep(0.05)
        raise no_such_model(model, [])

    def targets(self, model: str) -> list[Target]:
        found = self.named(model)
        return [version.target(found.names) for version in found.versions] if found else []

    # Changes.

    def new_model(self, names: list[str]) -> Model:
        return Model(names, self.rules, self._settings.rollout == "auto")

    def add_version(
        self,
        model: Model,
        preparation: Preparation,
        limit: int | None,
        info: NodeInfo | None = None,
    ) -> Version:
        settings = self._settings
        tokenizer = info.tokenizer if info else self.preparations.tokenizer
        dispatcher = Dispatcher(settings, tokenizer, self.metrics)
        dispatcher.fleet.awaited = self.awaited
        dispatcher.fleet.max_model_len = info.max_model_len if info else None
        backend = ClusterBackend(dispatcher, self.history)
        backend.refusal = SHUTTING_DOWN if self.draining else None
        version = Version(
            model.name, backend, preparation, limit, settings.model, settings.revision, monotonic()
        )
        model.versions.append(version)
        return version

    def hear(self, rules: Mapping[str, Rule]) -> None:
        """Take over the rules that are later than ours, and pass them on to every node."""
        if self._settings.rollout == "auto" or not merge(self.rules, rules):
            return
        for name in sorted(self.rules.keys() - self.models.keys()):
            self.models[name] = self.new_model([name])
        for name, rule in self.rules.items():
            shares = ", ".join(f"{id} {share:.0%}" for id, share in rule.shares.items())
            logger.info("The versions of %r are now: %s", name, shares or "none")
        for _, member in self.members():
            member.link.send(Rules(self.rules))

    # The clock.

    async def keep_time(self) -> None:
        """Drive the time-outs, the history and the heartbeats, until cancelled."""
        while True:
            for _ in range(2):
                await asyncio.sleep(TICK_SECONDS)
                self.tick(monotonic())
            self.history.tick(monotonic())
            for _, member in self.members():
                member.link.send(Beat())

    def tick(self, now: float) -> None:
        for model, version in list(self.versions()):
            dispatcher = version.dispatcher
            if not version.fleet.ready and model.shares():
                dispatcher.hand_back(VERSION_GONE)
            dispatcher.tick(now)
            if dispatcher.jobs:
                version.used_at = now
            elif linked := version.linked:
                version.used_at = now
                for member in () if model.allows(version) else linked:
                    member.link.send(Refused(f"version {version.id} is no longer allowed"))
                    version.fleet.dismiss(member)
                    dispatcher.leave(member, now)
            elif now - version.used_at > FORGET_SECONDS:
                self._forget(model, version)

    def _forget(self, model: Model, version: Version) -> None:
        """A model that stays keeps its last version, in whose queue requests wait for a node."""
        stays = model.name in self._configured or model.name in self.rules
        if stays and model.versions == [version] and not model.is_removed:
            return
        model.versions.remove(version)
        version.backend.refusal = VERSION_GONE
        self.metrics.forget_version(model.name, version.id)
        if not (stays or model.versions):
            logger.info("The model %r is no longer served: its nodes have left", model.name)
            del self.models[model.name]
        self.preparations.keep_only([each.preparation for _, each in self.versions()])

    async def drain(self, timeout_seconds: float) -> None:
        """Refuse new jobs, and wait for the others. Those that outlast the time-out fail."""
        self.draining = True
        backends = [version.backend for _, version in self.versions()]
        await asyncio.gather(*(backend.drain(timeout_seconds) for backend in backends))


def _listing(model: Model) -> Listing:
    """Any version may get a request, so the shortest context counts."""
    if (main := model.main) is None:
        return Listing(model.names, model.name, None)
    length = min(version.max_model_len for version in (main, *model.shares()))
    return Listing(model.names, main.root, length)
