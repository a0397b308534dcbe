"""A running node: its jobs, its two roles, its health and the status that it reports."""

import asyncio
import logging
import time

from engine.live_request import Handoff
from engine.running_job import LeasedPrompt, Listener, RunningJob, check_job
from node.core import NodeCore
from node.reporting import TierWatcher
from node.role import CurrentRole
from node.roles import Roles
from node.standing import Standing
from protocol.errors import ApiError, Failure
from protocol.jobs import Job
from protocol.wire import BEAT_SECONDS, NodeStatus, Role

logger = logging.getLogger(__name__)


class Node:
    def __init__(self, core: NodeCore, role: Role, roles: Roles) -> None:
        self.core = core
        self.role = CurrentRole(role, time.monotonic())
        self.decode = roles.decode(core)
        self.prefill = roles.prefill(core, self.decode.export_source)
        self.jobs: set[RunningJob] = set()
        self.draining = asyncio.Event()
        self.standing = Standing()
        self._warned_of_gap_target = False

    def check(self, job: Job, *, even_if_draining: bool = False) -> None:
        """Raises ApiError. Call it before anything is held for the job."""
        if self.draining.is_set() and not even_if_draining:
            raise ApiError(Failure(503, f"Node {self.core.info.id} is draining.", "draining"))
        check_job(job, self.core.vocab_size, self.core.info.max_model_len)

    def start(
        self,
        job: Job,
        listener: Listener,
        handoff: Handoff | None = None,
        leased: LeasedPrompt | None = None,
    ) -> RunningJob:
        engine, name = self.core.engine, self.core.info.id
        self._warn_if_out_of_reach(job)
        running = RunningJob(engine, name, job, listener, self.jobs.discard, handoff, leased)
        self.jobs.add(running)
        return running

    def _warn_if_out_of_reach(self, job: Job) -> None:
        cost = self.core.engine.step_timer.cost
        if job.targets and not cost.can_keep(job.targets.gap) and not self._warned_of_gap_target:
            self._warned_of_gap_target = True
            logger.warning(
                "A step of one stream takes %.0f ms here, which puts --itl-target %g out of reach. "
                "While that is so, steps are sized for throughput.",
                1000 * (cost.step + cost.stream),
                1000 * job.targets.gap,
            )

    def status(self) -> NodeStatus:
        engine, inbox = self.core.engine, self.decode.inbox
        occupancy, schedule = engine.occupancy(), engine.schedule()
        return NodeStatus(
            role=self.role.name,
            role_pinned=self.role.pinned,
            role_seconds=time.monotonic() - self.role.since,
            role_reason=self.role.reason,
            draining=self.draining.is_set(),
            unhealthy=engine.watchdog.trouble,
            running=occupancy.running,
            waiting=occupancy.waiting,
            queued_tokens=occupancy.queued_tokens,
            kv_blocks_in_use=occupancy.blocks_in_use + inbox.in_use,
            kv_blocks_free=occupancy.blocks_free,
            inbox_set_aside=inbox.aside,
            prefill_rate=schedule.prefill_rate,
            step_seconds=schedule.step_seconds,
            schedule=schedule,
            transfer_rate=self.decode.transfer_rate.per_second,
            links=dict(self.core.transports),
        )

    async def watch_progress(self) -> None:
        watchdog, holdings = self.core.engine.watchdog, self.core.holdings
        tiers = holdings and self.core.info.tiers and TierWatcher(self.core.engine.io, holdings)
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            before = watchdog.trouble
            watchdog.tick(BEAT_SECONDS, self.prefill.held_exports)
            self.core.metrics.stalled.set(watchdog.stalled_seconds)
            if watchdog.trouble and not before:
                logger.error("Unhealthy: %s.", watchdog.trouble)
            elif before and not watchdog.trouble:
                logger.info("Healthy again.")
            if tiers:
                self.core.spawn(tiers.collect())
            # Our leases end when other nodes' queues move, and those may wait for leases of ours.
            if self.prefill.give_up_stalled():
                self.decode.give_back_leases()
