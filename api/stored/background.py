"""Starts, follows, adopts and cancels background responses, whichever proxy began them.

A response whose lease has ended is adopted by the next proxy that is asked for it. The store names
one runner at a time and refuses the writes of all others, so proxies need not know of each other.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgspec
from msgspec.structs import replace

from api.endpoints.responses import ResponsePlan
from api.stored.log import Log, cannot_resume, events_in
from api.stored.plans import Plans
from api.stored.records import read_one
from api.stored.run import Run
from api.stored.store import PAGE_ENTRIES, Fields, Key, Store, StoreError, not_found
from protocol.errors import VERSION_GONE, ApiError, bad_request, error_name
from protocol.jobs import Backend, Choice

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_REVIVAL_SECONDS = 0.5
_PAST_THE_END = 2**31 - 1 - PAGE_ENTRIES


class Background:
    def __init__(self, store: Store, plans: Plans, lease: float) -> None:
        self._store = store
        self._lease = lease
        self._plans = plans
        self._runs: dict[Key, Run] = {}
        self._adopting: set[Key] = set()
        self._revivals: set[asyncio.Task[ApiError | None]] = set()

    def runs_here(self, key: Key) -> bool:
        return key in self._runs

    async def start(self, key: Key, plan: ResponsePlan, backend: Backend, fields: Fields) -> None:
        """Raises ApiError, and leaves nothing behind, unless it is both admitted and stored."""
        log = Log(self._store, key, plan)
        stream = await backend.start(plan.order.jobs[0])
        try:
            await self._store.add(key, fields, log.runner, self._lease)
        except BaseException:
            stream.close()
            raise
        self._keep(Run(log, stream, self._lease))

    async def follow(self, key: Key, start: int) -> AsyncGenerator[list[bytes]]:
        """The response's events from sequence number `start` to the last."""
        entries = logged = 0
        asked, sent, last = start, b"", b""
        while True:
            if (run := self._runs.get(key)) and not run.over:
                async with aclosing(run.events_from(start)) as batches:
                    async for events in batches:
                        start, sent = start + len(events), events[-1]
                        yield events
                if run.complete:
                    logged, last = len(run.log.events), run.log.events[-1]
                    break
            if (page := await self._store.log(key, entries)) is None:
                raise not_found(key.id)
            events = [event for entry in page.entries for event in events_in(entry)]
            new, last = events[max(0, start - logged) :], events[-1] if events else last
            entries, logged = entries + len(page.entries), logged + len(events)
            if new:
                start, sent = start + len(new), new[-1]
                yield new
            if len(page.entries) == PAGE_ENTRIES:
                continue
            if not page.running:
                break
            if not (page.orphaned and await self._adopt(key)):
                await asyncio.sleep(_POLL_SECONDS)
        if sent and sent != last:
            # The client was ahead of a slow store when another proxy cancelled the response.
            yield [last]
        elif asked > logged:
            message = f"The response ended with event {logged - 1}, before event {asked - 1}."
            raise bad_request(message, "starting_after")

    async def revive(self, key: Key) -> None:
        """Adopt the response if its runner is dead. A client that only polls needs this."""
        page = None if self.runs_here(key) else await self._store.log(key, _PAST_THE_END)
        if page and page.orphaned:
            # Admission can wait long for a node, and the poll need not wait with it.
            revival = self._start_adopting(key)
            await asyncio.wait([revival], timeout=_REVIVAL_SECONDS)
            if revival.done() and (error := revival.result()) and error.failure.status == 409:
                raise error

    async def cancel(self, key: Key) -> None:
        """Take the response from its runner, and end it. That runner stops at its next write."""
        while log := await self._take(key, by_force=True):
            log.add_events(log.reply.cancel())
            if await log.flush(0) != "taken":  # Otherwise another proxy is cancelling it too.
                break
        self.drop(key)

    def drop(self, key: Key) -> None:
        """Stop at once what runs here for a response that has been cancelled or deleted."""
        if run := self._runs.get(key):
            run.task.cancel()

    async def close(self) -> None:
        for revival in self._revivals:
            revival.cancel()
        runs = list(self._runs.values())
        for run in runs:
            run.leave()
        await asyncio.gather(*(run.task for run in runs), return_exceptions=True)

    def _start_adopting(self, key: Key) -> asyncio.Task[ApiError | None]:
        self._revivals.add(revival := asyncio.create_task(self._adopt_if_possible(key)))
        revival.add_done_callback(self._revivals.remove)
        return revival

    async def _adopt_if_possible(self, key: Key) -> ApiError | None:
        """If this proxy has no room now, the next poll tries again."""
        try:
            await self._adopt(key)
        except ApiError as error:
            logger.warning("Could not adopt %s: %s", key.id, error_name(error))
            return error
        return None

    async def _adopt(self, key: Key) -> bool:
        if key in self._adopting:
            return False
        self._adopting.add(key)
        try:
            if (log := await self._take(key, by_force=False)) is None:
                return False
            job = log.reply.generation.jobs[0]
            # A node may still have the last runner's job, so this one needs an id of its own.
            job = replace(job, id=f"{job.id}-{log.runner}", choices=[Choice(0, log.replayed)])
            try:
                if (backend := await self._plans.backend_for(log)) is None:
                    log.add_events(log.reply.error_events(VERSION_GONE))
                    await log.flush(0)
                    return True
                stream = await backend.start(job)
            except Exception:
                with suppress(StoreError):
                    await log.flush(0)
                raise
            extra = {"request_id": job.request_id}
            logger.info("Adopted %s after %d tokens", key.id, len(log.replayed), extra=extra)
            self._keep(Run(log, stream, self._lease))
            return True
        finally:
            self._adopting.remove(key)

    async def _take(self, key: Key, *, by_force: bool) -> Log | None:
        """Become the response's runner. None if it has ended, or another proxy was first."""
        if not (plan := (await read_one(self._store, key, "plan"))["plan"]):
            return None
        try:
            log = Log(self._store, key, *self._plans.open(key.id, plan))
            # Most of the replay comes before the claim, so that it cannot outlast the lease.
            taken = (
                await log.catch_up()
                and await self._store.claim(key, log.runner, self._lease, by_force=by_force)
                and await log.catch_up()
            )
        except msgspec.DecodeError:
            raise cannot_resume(key.id, "another release of kvrelay began it") from None
        return log if taken else None

    def _keep(self, run: Run) -> None:
        key = run.log.key
        self.drop(key)
        self._runs[key] = run

        def forget(_: object) -> None:
            if self._runs.get(key) is run:
                del self._runs[key]
                if run.needs_version:
                    self._start_adopting(key)

        run.task.add_done_callback(forget)
