"""Who is in the fleet, who may join it, and what state each node is in."""

import logging
from collections import deque
from typing import NamedTuple

from protocol.wire import NodeInfo, NodeStatus, Role, disagreement
from proxy.fleet.member import Member, NodeConnection, Speed, State
from proxy.fleet.settings import FleetSettings

logger = logging.getLogger(__name__)

MAX_DEPARTED = 64
"""How many nodes whose link has closed are still listed, as `down`."""
MAX_ROLE_CHANGES = 256
SHARED_TIERS = frozenset({"disk", "remote"})


class RoleChange(NamedTuple):
    at: float
    node: str
    role: Role
    reason: str | None
    """Why the load demanded it. None is an operator's order."""


class Fleet:
    def __init__(self, settings: FleetSettings, tokenizer: str | None) -> None:
        self._peer_timeout = settings.peer_timeout
        self._tokenizer = tokenizer
        self._through_store = settings.transfer == "store"
        self._targets = settings.targets
        self._usual = Speed()
        self._departed: deque[Member] = deque()
        self.members: dict[str, Member] = {}
        self.awaited = dict.fromkeys(settings.expected_ids)
        """Expected nodes that have never been ready."""
        self.ready: list[Member] = []
        self.decoders: list[Member] = []
        self.prefillers: list[Member] = []
        self.max_model_len: int | None = None
        """The shortest context among the ready nodes, so that a stream can resume on any."""
        self.working: list[Member] = []
        """The ready nodes and the draining ones."""
        self.role_changes: deque[RoleChange] = deque(maxlen=MAX_ROLE_CHANGES)

    def pool(self, role: Role) -> list[Member]:
        return self.prefillers if role == "prefill" else self.decoders

    def objection(self, info: NodeInfo) -> str | None:
        """Why a node may not join the nodes that are up, or None if it may."""
        holder = self.members.get(info.id)
        if holder and holder.state != "down" and info.incarnation in holder.replaced:
            # Otherwise two processes with one id would replace each other for ever.
            return f"a later process, at {holder.info.url}, has the id {info.id} (--node-id)"
        reference = self.reference(info)
        if reference and (reason := disagreement(reference.info, info)):
            return reason
        if self._tokenizer not in (None, info.tokenizer):
            return (
                f"tokenizer is {info.tokenizer} on {info.id} (model {info.model}) "
                f"but {self._tokenizer} on the proxy"
            )
        if self._through_store:
            shared = SHARED_TIERS.intersection(info.tiers)
            if not shared:
                return (
                    f"--transfer store hands KV off through a shared tier, and {info.id} has "
                    "none: give every node the same --disk-cache or --remote-cache"
                )
            if reference and not shared.intersection(reference.info.tiers):
                return (
                    f"--transfer store needs a tier in common, but tiers is {info.tiers} on "
                    f"{info.id} and {reference.info.tiers} on {reference.id}"
                )
        return None

    def reference(self, info: NodeInfo) -> Member | None:
        """Another node that is up, with which this one must agree."""
        others = (m for m in self.members.values() if m.state != "down" and m.id != info.id)
        return next(others, None)

    def add(self, info: NodeInfo, status: NodeStatus, link: NodeConnection, now: float) -> Member:
        member = Member(info, status, link, self._usual, self._targets, now)
        if old := self.members.get(info.id):
            earlier = [*old.replaced[-15:], old.info.incarnation]
            member.replaced = [name for name in earlier if name != info.incarnation]
        self.members[info.id] = member
        self.review(member)
        return member

    def report(self, member: Member, status: NodeStatus, now: float) -> None:
        switched = status.role != member.status.role
        member.report(status, now)
        if switched:
            why = status.role_reason or "an operator's order"
            logger.info("%s is now a %s node: %s", member.id, status.role, why)
            self.role_changes.append(RoleChange(now, member.id, status.role, status.role_reason))
            self._regroup()

    def dismiss(self, member: Member) -> None:
        """The proxy is ending, so treat the close of this link as a drain, not as a failure."""
        if member.state == "ready":
            member.state, member.told_to_drain = "draining", True
            self._regroup()

    def unlink(self, member: Member) -> None:
        member.linked = False
        self.review(member)
        self._departed.append(member)
        if len(self._departed) > MAX_DEPARTED:
            oldest = self._departed.popleft()
            if self.members.get(oldest.id) is oldest:
                del self.members[oldest.id]

    def trouble(self, member: Member) -> str | None:
        """Why a node is down, or None if it is not."""
        if not member.linked:
            return "its link closed"
        if member.silence > self._peer_timeout:
            return f"no heartbeat for {self._peer_timeout:g} s"
        return member.status.unhealthy

    def review(self, member: Member) -> bool:
        """Bring a node's state up to date, and say whether it changed."""
        state: State = "ready"
        if trouble := self.trouble(member):
            state = "down"
        elif member.status.draining or member.told_to_drain:
            state = "draining"
        if state == member.state:
            return False
        if member.state == "draining" and not member.linked:
            logger.info("%s has left", member.id)
        elif trouble:
            logger.warning("%s is down: %s", member.id, trouble)
        else:
            logger.info("%s is %s", member.id, state)
        member.state = state
        if state == "ready":
            self.awaited.pop(member.id, None)
        self._regroup()
        return True

    def _regroup(self) -> None:
        self.ready = [m for m in self.members.values() if m.state == "ready"]
        self.working = [m for m in self.members.values() if m.state in ("ready", "draining")]
        self.decoders = [m for m in self.ready if m.status.role == "decode"]
        self.prefillers = [m for m in self.ready if m.status.role == "prefill"]
        self.max_model_len = min((m.max_model_len for m in self.ready), default=self.max_model_len)
