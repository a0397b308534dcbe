"""A semaphore whose waiters take turns by tenant, so that one tenant's flood delays no other."""

import asyncio
from collections import deque


class FairSemaphore:
    def __init__(self, permits: int) -> None:
        self._free = permits
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        """The tenant whose turn is next comes first."""

    async def acquire(self, tenant: str) -> None:
        if self._free:
            self._free -= 1
            return
        permit = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(permit)
        try:
            await permit
        except asyncio.CancelledError:
            if not permit.cancelled():  # It got the permit just before.
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            tenant = next(iter(self._waiting))
            line = self._waiting.pop(tenant)
            permit = line.popleft()
            if line:
                self._waiting[tenant] = line
            if not permit.cancelled():
                permit.set_result(None)
                return
        self._free += 1
