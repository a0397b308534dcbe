"""An operator's orders that a node answers over its link: probes, and resets of its cache."""

import asyncio
from time import monotonic

from protocol.errors import ApiError, Failure
from protocol.wire import Frame, Probed, ProbeLink, ProbeStore, ResetCache
from proxy.fleet.member import Member
from proxy.fleet.registry import Fleet

ANSWER_SECONDS = 60.0


class Orders:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._answers: dict[tuple[Member, str], asyncio.Future[Probed]] = {}

    def receive(self, member: Member, frame: Frame) -> None:
        for name, probed in frame.probed:
            if answer := self._answers.pop((member, name), None):
                answer.set_result(probed)

    async def ask(self, member: Member, order: ProbeLink | ProbeStore | ResetCache) -> Probed:
        answer: asyncio.Future[Probed] = asyncio.get_running_loop().create_future()
        self._answers[member, order.id] = answer
        member.link.send(order)
        deadline = monotonic() + ANSWER_SECONDS
        try:
            while not answer.done():
                self.require_up(member)
                if monotonic() > deadline:
                    what = "a reset" if isinstance(order, ResetCache) else "a probe"
                    message = f"{member.id} has not answered {what} in {ANSWER_SECONDS:g} s."
                    raise ApiError(Failure(504, message, "node_silent"))
                await asyncio.wait([answer], timeout=0.1)
            return answer.result()
        finally:
            self._answers.pop((member, order.id), None)

    def require_up(self, *members: Member) -> None:
        for member in members:
            if trouble := self._fleet.trouble(member):
                raise ApiError(Failure(409, f"{member.id} is down: {trouble}.", "node_down"))
