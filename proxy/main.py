"""The proxy's process."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import closing, nullcontext
from time import monotonic

import uvloop

from api.app import create_app
from api.garbage import Collector
from api.http.https import https_context
from api.http.server import Server
from api.model.files import ModelFiles
from api.stored.memory import MemoryStore
from api.stored.sealed import SealedStore
from api.stored.service import StoredResponses
from api.stored.store import Store
from api.tenants.directory import Tenants
from protocol.cache_key import CacheKey
from proxy.metrics import Metrics
from proxy.models.catalog import Catalog
from proxy.models.joining import Joining
from proxy.models.preparations import Preparations
from proxy.routes import cluster_routes
from proxy.settings import ProxySettings
from sandbox.workers import allow_many_files
from telemetry.tracing import flush_traces, start_tracing

logger = logging.getLogger(__name__)

LAST_WRITE_SECONDS = 5.0
"""After a drain, clients get this long to read the rest of their answers."""


class Proxy:
    def __init__(self, settings: ProxySettings, files: ModelFiles, listener: socket.socket) -> None:
        self._settings = settings
        self._tokenizer = files.digest
        self._draining = asyncio.Event()
        self.catalog = catalog = Catalog(settings, Preparations(settings, files), Metrics())
        self.joining = Joining(settings, catalog, monotonic())
        store = _response_store(settings, catalog.metrics)
        app = create_app(settings, catalog, store=store)
        self._responses: StoredResponses | None = app.state.responses
        self._tenants: Tenants = app.state.tenants
        if settings.tenants:
            catalog.metrics.registry.register(self._tenants.usage)
        app.include_router(cluster_routes(settings, catalog, self.joining, self._tenants))
        self._server = Server(
            app,
            listener,
            settings.cluster_secret,
            https_context(settings),
            stall_seconds=settings.slow_client_timeout,
            on_wrong_secret=catalog.metrics.refused_joins.inc,
        )

    async def serve(self) -> None:
        self.catalog.preparation.sandbox.start()
        async with asyncio.TaskGroup() as group:
            chores = [group.create_task(self.catalog.keep_time()), group.create_task(self._drain())]
            chores.append(group.create_task(self._tenants.follow_file()))
            if self._settings.vllm_workers:
                from proxy.vllm.workers import front_workers  # aiohttp is slow to import

                backend = self.catalog.own.versions[0].backend
                workers = front_workers(self._settings, self._tokenizer, backend)
                chores.append(group.create_task(workers))
            with closing(self.catalog.preparations):
                async with self._responses.running() if self._responses else nullcontext():
                    await self._server.serve()
            for chore in chores:
                chore.cancel()

    def drain(self) -> None:
        """End once the running requests have."""
        self._draining.set()

    def stop(self) -> None:
        """End at once."""
        self._server.stop(0)

    async def _drain(self) -> None:
        await self._draining.wait()
        timeout = self._settings.drain_timeout
        # A load balancer cannot move a connection that is open, so its client must open another.
        self.catalog.is_leaving, self._server.keeps_alive = True, False
        if delay := min(self._settings.drain_delay, timeout):
            logger.info("Leaving: new requests are served for another %g s", delay)
            await asyncio.sleep(delay)
        self._server.close_kept_connections()
        logger.info("Draining: new requests are refused")
        # Stopping the server closes the nodes' links, so the streams must end first.
        await self.catalog.drain(timeout - delay)
        self._server.stop(LAST_WRITE_SECONDS)


def _response_store(settings: ProxySettings, metrics: Metrics) -> Store | None:
    lifetime, size = settings.response_store_ttl, settings.response_store_size
    if settings.response_store is None:
        return MemoryStore(size, lifetime) if size else None
    from api.stored.valkey import ValkeyStore  # Its client is an extra.

    store = ValkeyStore(
        settings.response_store,
        settings.response_store_password,
        lifetime=lifetime,
        timeout=settings.peer_timeout,
        on_failure=metrics.response_store_failures.inc,
    )
    file = settings.cache_key_file
    return SealedStore(store, CacheKey.from_file(file)) if file else store


def run(settings: ProxySettings, listener: socket.socket, started: Callable[[], object]) -> int:
    files = ModelFiles.load(settings)
    start_tracing(settings, "proxy", f"{socket.gethostname()}:{listener.getsockname()[1]}")
    allow_many_files()

    async def main() -> None:
        proxy = Proxy(settings, files, listener)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, proxy.drain)
        loop.add_signal_handler(signal.SIGINT, proxy.stop)
        collecting = asyncio.create_task(Collector().run())
        started()
        await proxy.serve()
        collecting.cancel()

    uvloop.run(main())
    flush_traces()
    return 0
