"""Stock vLLM servers as members of the fleet.

Each gets a stand-in inside the proxy that behaves like a node's link, so routing, admission,
failover and metrics need not know the difference.
"""

import asyncio
import logging
import uuid
from contextlib import suppress
from time import monotonic
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import aiohttp
import msgspec

from protocol.errors import ApiError
from protocol.jobs import Job
from protocol.wire import (
    BEAT_SECONDS,
    MAX_MESSAGE_BYTES,
    Abort,
    Frame,
    FromPeer,
    NodeInfo,
    NodeStatus,
    Probed,
    ResetCache,
    Role,
    Submit,
    Switch,
    ToNode,
)
from proxy.backend import ClusterBackend
from proxy.fleet.member import Member
from proxy.settings import ProxySettings
from proxy.vllm.client import VllmClient
from proxy.vllm.job import VllmJob
from proxy.vllm.protocol import Models, Readings

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 2.0
"""vLLM closes an idle connection after 5 s, and we must never reuse one at that moment."""
_MIN_MEASURED_PROMPT = 32
"""The time of shorter prompts, as after a hand-off, is mostly the step's and gives no rate."""


async def front_workers(settings: ProxySettings, tokenizer: str, backend: ClusterBackend) -> None:
    """Keep the workers that `settings` names in the fleet, until cancelled."""
    key = settings.vllm_api_key
    async with (
        aiohttp.ClientSession(
            # Admission bounds the connections, and health checks bound the waits.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=MAX_MESSAGE_BYTES // 2,  # aiohttp allows a line of twice this size.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else None,
        ) as session,
        asyncio.TaskGroup() as group,
    ):
        clients: dict[str, VllmClient] = {}
        for role, url in settings.vllm_workers:
            name = f"vllm-{urlsplit(url).netloc}{urlsplit(url).path}".replace("/", "-")
            clients[name] = VllmClient(session, name, url)
            worker = Worker(clients[name], clients, role, settings, tokenizer, backend)
            group.create_task(worker.watch())


class Worker:
    """One server's `NodeConnection`. Each health check that it answers counts as a heartbeat."""

    def __init__(
        self,
        client: VllmClient,
        peers: dict[str, VllmClient],
        role: Role,
        settings: ProxySettings,
        tokenizer: str,
        backend: ClusterBackend,
    ) -> None:
        self._client = client
        self._peers = peers
        self._role = role
        self._settings = settings
        self._tokenizer = tokenizer
        self._dispatcher = backend.dispatcher
        self._orders = backend.orders
        self._member: Member | None = None
        self._jobs: dict[str, VllmJob] = {}
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._readings: Readings | None = None
        self._resets: set[asyncio.Task[None]] = set()

    def send(self, message: ToNode) -> None:
        match message:
            case Submit(job=job, handoff=handoff):
                prefill = self._peers.get(handoff.id) if isinstance(handoff, FromPeer) else None
                running = VllmJob(
                    job, self._client, prefill, self._emit, self._leave_if_dead, self._slots_of(job)
                )
                self._jobs[job.id] = running
                ended = asyncio.gather(*running.tasks, return_exceptions=True)
                ended.add_done_callback(lambda _: self._jobs.pop(job.id, None))
            case Abort(job=name, choice=choice) if name in self._jobs:
                self._jobs[name].abort(choice)
            case Switch(role=role):
                self._role = role
            case ResetCache():
                self._resets.add(task := asyncio.create_task(self._reset_cache(message)))
                task.add_done_callback(self._resets.discard)

    async def _reset_cache(self, order: ResetCache) -> None:
        answer = Probed()
        try:
            await self._client.reset_cache(order.with_tiers)
        except ApiError as error:
            hint = "vLLM resets its cache only under VLLM_SERVER_DEV_MODE=1, and when idle"
            answer = Probed(cause="undeleted", detail=f"{error} ({hint})")
        if self._member:
            self._orders.receive(self._member, Frame(probed=[(order.id, answer)]))

    def _slots_of(self, job: Job) -> asyncio.Semaphore:
        """vLLM never takes a slot back for a later request, so one request gets only half."""
        half = max(1, self._settings.vllm_max_num_seqs // 2)
        return self._slots.setdefault(job.group or job.id, asyncio.Semaphore(half))

    def close(self) -> None:
        self._member = self._readings = None
        for job in self._jobs.values():
            job.abort()

    async def watch(self) -> None:
        reported = None
        try:
            while True:
                if problem := await self._check():
                    self._client.found_unhealthy()
                    if problem != reported:
                        logger.warning("%s", problem)
                reported = problem
                await asyncio.sleep(BEAT_SECONDS)
        finally:
            self.close()

    async def _check(self) -> str | None:
        """What is wrong with the worker, if anything."""
        client, patience = self._client, self._settings.peer_timeout
        try:
            async with asyncio.timeout(patience):
                await client.get("/health")
                readings = Readings((await client.get("/metrics")).decode())
                if self._member is None:
                    await self._join(readings)
        except TimeoutError:
            # The dispatcher judges silence: it also sees whether tokens still come.
            return f"vLLM worker {client.name} did not answer within {patience:g} s"
        except (ApiError, ValueError, msgspec.DecodeError) as error:
            self._leave()
            return str(error if isinstance(error, ApiError) else client.broken(str(error)))
        self._emit(Frame(status=self._status(readings)))
        self._readings = readings
        return None

    async def _leave_if_dead(self) -> None:
        """This runs before a failure is reported, so that no retry goes to a dead worker."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.peer_timeout):
                    await self._client.get("/health")
        except ApiError:
            self._leave()

    def _leave(self) -> None:
        if self._member:
            self._dispatcher.leave(self._member, monotonic())

    async def _join(self, readings: Readings) -> None:
        client, settings = self._client, self._settings
        models = msgspec.json.decode(await client.get("/v1/models"), type=Models).data
        # The worker gets bare token ids, so a wrong model would answer with nonsense, not fail.
        names = {settings.model, *settings.model_names}
        model = next((m for m in models if m.max_model_len and {m.id, m.root} & names), None)
        if model is None or model.max_model_len is None:
            raise ValueError(
                f"model is {[m.id for m in models]} there but {settings.model} on the proxy; "
                "if they are the same, give both one --served-model-name"
            )
        client.model = model.id
        info = NodeInfo(
            id=client.name,
            incarnation=uuid.uuid4().hex,
            url=client.url,
            pid=0,
            model=settings.model,
            tokenizer=self._tokenizer,
            # Its KV layout is private, so this keeps it and our own nodes out of one fleet.
            layout={"engine": "vllm", "block_size": readings.block_size},
            max_model_len=model.max_model_len,
            max_num_seqs=settings.vllm_max_num_seqs,
            max_num_batched_tokens=model.max_model_len,
            kv_blocks=readings.blocks,
            kernels="vllm",
            answers_probes=False,
        )
        if reason := self._dispatcher.fleet.objection(info):
            raise ValueError(reason)
        self._member = self._dispatcher.join(info, self._status(readings), self, monotonic())

    def _status(self, now: Readings) -> NodeStatus:
        before = self._readings or now

        def ratio(amount: str, per: str) -> float | None:
            """The rise of one counter over that of another, since the last check."""
            rise, run = now[amount] - before[amount], now[per] - before[per]
            return rise / run if rise > 0 and run > 0 else None

        computed = "request_prefill_kv_computed_tokens"
        prefill_rate = None
        if (ratio(f"{computed}_sum", f"{computed}_count") or 0) >= _MIN_MEASURED_PROMPT:
            prefill_rate = ratio(f"{computed}_sum", "request_prefill_time_seconds_sum")
        gaps = "inter_token_latency_seconds"
        return NodeStatus(
            role=self._role,
            running=int(now["num_requests_running"]),
            waiting=int(now["num_requests_waiting"]),
            kv_blocks_in_use=now.blocks_in_use,
            kv_blocks_free=now.blocks - now.blocks_in_use,
            prefill_rate=prefill_rate,
            step_seconds=ratio(f"{gaps}_sum", f"{gaps}_count"),
            transfer_rate=ratio("external_prefix_cache_hits_total", "nixl_xfer_time_seconds_sum"),
        )

    def _emit(self, frame: Frame) -> None:
        if self._member:
            self._dispatcher.receive(self._member, frame, monotonic())
