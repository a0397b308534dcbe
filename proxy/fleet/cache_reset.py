"""Has every node reset its cache."""

import asyncio
import uuid

from protocol.errors import ApiError
from protocol.wire import ResetCache
from proxy.fleet.member import Member
from proxy.fleet.orders import Orders
from proxy.fleet.registry import Fleet


async def reset_caches(fleet: Fleet, orders: Orders, with_tiers: bool) -> dict[Member, str | None]:
    """For each node that has a link, what went wrong, or None."""

    async def reset(member: Member) -> str | None:
        try:
            answer = await orders.ask(member, ResetCache(uuid.uuid4().hex, with_tiers))
        except ApiError as error:
            return error.failure.message
        return answer.detail if answer.cause else None

    members = [member for member in fleet.members.values() if member.linked]
    return dict(zip(members, await asyncio.gather(*map(reset, members)), strict=True))
