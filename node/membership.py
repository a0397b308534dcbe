"""A node's links to its proxies: it dials them, takes their jobs and streams back frames."""

import asyncio
import logging
import socket
import time
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from engine.errors import StartupError
from engine.running_job import RunningJob
from node.cache_reset import reset_cache
from node.reporting import report_holdings
from node.service import Node
from node.store_probe import probe_store
from protocol import wire
from protocol.errors import ApiError, Failure
from protocol.jobs import Job, Served, Speculation, Token
from protocol.link import Dialled, Link, LinkError

logger = logging.getLogger(__name__)

_RESOLVE_SECONDS = 2.0
_RETRY_SECONDS = (0.1, 1.0)
_EXCUSED_SECONDS = 30.0
"""For how long a proxy that shut down in good order may stay away without a warning."""


def proxy_urls(option: str | None) -> list[str]:
    urls = [url.strip().rstrip("/") for url in (option or "").split(",") if url.strip()]
    for url in urls:
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                continue
        raise StartupError(f"--proxy takes URLs such as http://proxy:8000, not {url!r}.")
    return urls


class Session:
    """The jobs of one link. They end with it, since the proxy then resumes them elsewhere."""

    def __init__(self, node: Node, link: Link) -> None:
        self._node = node
        self._link = link
        self._jobs: dict[str, RunningJob] = {}
        self._stores: dict[str, asyncio.Task[None]] = {}
        self._frame: wire.Frame | None = None
        self._reporter: asyncio.Task[None] | None = None

    async def run(self) -> str:
        announcer = asyncio.create_task(self._announce_draining())
        try:
            with self._node.standing.joined(self._link):
                return await self._link.run(self._received, beat=self._beat)
        finally:
            announcer.cancel()
            if self._reporter:
                self._reporter.cancel()
            for job in [*self._jobs, *self._stores]:
                self._abort(job, None)

    def on_served(self, job: str, served: Served) -> None:
        self._pending().served.append((job, served))

    def on_drafts(self, job: str, counts: Speculation) -> None:
        self._pending().drafts.append((job, counts))

    def on_token(self, job: str, token: Token) -> None:
        self._pending().tokens.append((job, token))

    def on_failure(self, job: str, failure: Failure) -> None:
        self._pending().failed.append((job, failure))

    def _pending(self) -> wire.Frame:
        """What happens in one turn of the event loop, such as the end of a step, is one frame."""
        if self._frame is None:
            self._frame = wire.Frame()
            asyncio.get_running_loop().call_soon(self._flush)
        return self._frame

    def _flush(self) -> None:
        frame, self._frame = self._frame, None
        assert frame is not None
        self._link.send(frame)

    def _beat(self) -> wire.Frame:
        live = self._node.jobs
        self._jobs = {job: each for job, each in self._jobs.items() if each in live}
        return wire.Frame(status=self._node.status())

    async def _announce_draining(self) -> None:
        await self._node.draining.wait()
        self._pending().status = self._node.status()

    def _received(self, message: wire.ToNode) -> None:
        match message:
            case wire.Submit(job=job, handoff=source):
                self._abort(job.id, None)
                try:
                    # Its proxy has not heard of the drain yet. It will move the job if it can,
                    # but this may be a stream that no other node of its version is left to finish.
                    self._node.check(job, even_if_draining=True)
                except ApiError as error:
                    self.on_failure(job.id, error.failure)
                    self._pending().status = self._node.status()
                else:
                    handoff = self._node.decode.handoff(job, source) if source else None
                    self._jobs[job.id] = self._node.start(job, self, handoff)
            case wire.StorePrompt(job=job):
                self._stores[job.id] = asyncio.create_task(self._store(job))
            case wire.Abort(job=job_id, choice=choice):
                self._abort(job_id, choice)
            case wire.Rules(rules=rules):
                self._node.standing.hear(rules)
            case wire.Drain():
                self._node.draining.set()
            case wire.Switch():
                self._node.role.switch(message, time.monotonic())
                self._pending().status = self._node.status()
            case wire.WatchHoldings(most=most):
                if (holdings := self._node.core.holdings) and not self._reporter:
                    reporting = report_holdings(holdings, max(0, most), self._pending)
                    self._reporter = asyncio.create_task(reporting)
            case wire.ProbeLink() | wire.ProbeStore():
                # A probe outlives the link that ordered it, so that it gives back its slots.
                self._node.core.spawn(self._probe(message))
            case wire.ResetCache():
                self._node.core.spawn(self._reset_cache(message))

    def _abort(self, job: str, choice: int | None) -> None:
        if store := self._stores.pop(job, None):
            store.cancel()
        if running := self._jobs.get(job):
            if choice is None:
                running.close()
            else:
                running.stop(choice)

    async def _store(self, job: Job) -> None:
        try:
            self._node.check(job)
            stored = await self._node.prefill.store(job)
            self._pending().stored.append((job.id, stored))
        except ApiError as error:
            self.on_failure(job.id, error.failure)
        except Exception:  # Without an answer, its client would wait for ever.
            logger.exception("Storing a prompt failed.", extra={"request_id": job.request_id})
            self.on_failure(job.id, Failure(500, "Storing the prompt failed.", "kv_store_failed"))
        self._stores.pop(job.id, None)

    async def _reset_cache(self, order: wire.ResetCache) -> None:
        trouble = await reset_cache(self._node.core, order.with_tiers)
        answer = wire.Probed(cause="undeleted", detail=trouble) if trouble else wire.Probed()
        self._pending().probed.append((order.id, answer))

    async def _probe(self, order: wire.ProbeLink | wire.ProbeStore) -> None:
        def report(probed: wire.Probed) -> None:
            self._pending().probed.append((order.id, probed))

        try:
            if isinstance(order, wire.ProbeLink):
                await self._node.decode.probe(order.url, report)
            else:
                report(await probe_store(self._node.core, order))
        except Exception as error:
            logger.exception("A probe failed.")
            report(wire.Probed(cause="internal", detail=f"{type(error).__name__}: {error}"))


async def stay_joined(node: Node, url: str) -> None:
    """Keep a link to every address that a proxy's name has, for as long as it has it."""
    parts = urlsplit(url)
    addresses: set[str] = set()
    dialling: dict[str, asyncio.Task[None]] = {}
    warned = False
    async with asyncio.TaskGroup() as tasks:
        while True:
            try:
                found = await asyncio.get_running_loop().getaddrinfo(
                    parts.hostname, None, type=socket.SOCK_STREAM
                )
            except OSError as error:
                if not warned:
                    logger.warning("Cannot resolve the proxy %s yet: %s", url, error)
                warned = True
            else:
                # A host with both kinds of address is one proxy, not two.
                found = [entry for entry in found if entry[0] == socket.AF_INET] or found
                addresses.clear()
                addresses.update(str(entry[4][0]) for entry in found)
            dialling = {address: task for address, task in dialling.items() if not task.done()}
            for address in addresses - dialling.keys():
                dialling[address] = tasks.create_task(_dial(node, url, address, addresses))
            await asyncio.sleep(_RESOLVE_SECONDS)


async def _dial(node: Node, url: str, address: str, addresses: set[str]) -> None:
    shortest, longest = _RETRY_SECONDS
    pause, last_trouble, excused_until = shortest, None, 0.0
    secret, timeout = node.core.settings.cluster_secret, node.core.settings.peer_timeout
    while address in addresses:
        trouble = None
        try:
            if secret is None and not ip_address(address).is_loopback:
                raise LinkError("joining beyond loopback needs a cluster secret")
            connection = await Dialled.open(url + wire.LINK_PATH, secret, timeout, address)
            link = Link(connection, wire.ToNode, timeout)
            answer = await _join(node, link)
        except LinkError as error:
            if time.monotonic() > excused_until:
                trouble = f"Waiting for the proxy at {url}: {error}"
            pause = min(longest, pause * 1.5)
        else:
            if isinstance(answer, wire.Refused):
                link.abort()
                node.standing.was_refused = True
                node.standing.hear(answer.rules)
                trouble = f"The proxy at {url} refuses this node: {answer.reason}"
                pause = wire.REFUSED_RETRY_SECONDS
            else:
                logger.info("Joined the proxy at %s (%s).", url, address)
                reason = await Session(node, link).run()
                if connection.server_shut_down:
                    logger.info("The proxy at %s has shut down.", url)
                    excused_until = time.monotonic() + _EXCUSED_SECONDS
                else:
                    trouble = f"Lost the proxy at {url}: {reason}"
                pause, last_trouble = shortest, None
        if trouble and trouble != last_trouble:
            logger.warning("%s", trouble)
        last_trouble = trouble
        await asyncio.sleep(pause)


async def _join(node: Node, link: Link) -> object:
    """Returns the proxy's answer."""
    core, standing = node.core, node.standing
    join = wire.Join(
        wire.PROTOCOL_VERSION, core.info, node.status(), standing.rules, standing.was_refused
    )
    try:
        await link.send_now(join)
        # The proxy sends heartbeats while it loads the description.
        while isinstance(answer := await link.greeting(), wire.Describe | wire.Beat):
            if isinstance(answer, wire.Describe):
                await link.send_now(wire.Description(core.description))
        return answer
    except LinkError:
        link.abort()
        raise
