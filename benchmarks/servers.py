"""Starts servers on chosen cores, reads their metrics, and leaves none behind."""

import asyncio
import ctypes
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import IO, Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.errors import BenchError
from benchmarks.load.client import Client, connect
from benchmarks.report.results import stderr

START_SECONDS = 900
PR_SET_PDEATHSIG = 1
SECRET = secrets.token_urlsafe()
"""The cluster secret of everything that this process starts."""


@dataclass
class Process:
    name: str
    handle: subprocess.Popen[bytes]
    log: IO[bytes]

    def fault(self, what: str) -> BenchError:
        return BenchError(f"{self.name} {what}. Its log ends:\n{self._log_tail(2000)}")

    def show_warnings(self) -> None:
        """The log is deleted afterwards, and would hide a fallback to slow kernels."""
        for line in self._log_tail(100_000).splitlines():
            if warning := re.search(r"\bwarning\b:? *(.+)", line, re.IGNORECASE):
                stderr.print(f"{self.name} warns: {warning[1]}")

    def _log_tail(self, length: int) -> str:
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), length, max(0, size - length)).decode(errors="replace")

    def check(self) -> None:
        if self.handle.poll() is not None:
            raise self.fault(f"ended with status {self.handle.returncode}")

    async def finish(self) -> None:
        """Wait for a program that ends by itself."""
        if await asyncio.to_thread(self.handle.wait):
            self.check()

    def pin(self, cores: Sequence[int]) -> None:
        """Move it to these cores, with all of its threads and the processes that it has started."""
        self.check()
        root = psutil.Process(self.handle.pid)
        for member in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                for thread in member.threads():
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, cores)

    async def ask(self, question: object) -> Any:
        """For our own worker modules, which answer a line of JSON with another."""
        assert self.handle.stdin and self.handle.stdout
        with suppress(BrokenPipeError):
            os.write(self.handle.stdin.fileno(), json.dumps(question).encode() + b"\n")
        if not (line := await asyncio.to_thread(self.handle.stdout.readline)):
            raise self.fault("ended")
        return json.loads(line)


class Metrics:
    def __init__(self, pages: Sequence[str]) -> None:
        self._families = [f for page in pages for f in text_string_to_metric_families(page)]

    def __call__(self, name: str, **labels: str) -> float:
        """The sum over all pages and all other labels. An unknown name is an error, never 0."""
        families = [f for f in self._families if f.name == re.sub("_(total|sum)$", "", name)]
        if not families:
            raise BenchError(f"The server has no metric {name}.")
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


@dataclass
class Server:
    process: Process
    client: Client
    start_seconds: float

    @property
    def proxy_process(self) -> psutil.Process:
        """The proxy that `kvrelay serve` has started."""
        children = psutil.Process(self.process.handle.pid).children()
        return next(child for child in children if "proxy" in child.cmdline())

    async def nodes(self) -> list[dict[str, Any]]:
        return list(json.loads(await self.client.get("/cluster"))["nodes"])

    async def metrics(self, role: str | None = None) -> Metrics:
        """The metrics of a cluster's nodes, or of those in one role."""
        urls = [node["url"] for node in await self.nodes() if role in (None, node["role"])]
        return Metrics([await replace(self.client, url=url).get("/metrics") for url in urls])

    async def settled(self, nodes: int) -> list[dict[str, Any]]:
        """Wait until this many nodes are ready, and return them."""
        deadline = perf_counter() + 120
        while len(ready := [n for n in await self.nodes() if n["state"] == "ready"]) < nodes:
            if perf_counter() > deadline:
                raise self.process.fault(f"has {len(ready)} of {nodes} nodes ready")
            await asyncio.sleep(0.1)
        return ready


def free_port() -> int:
    """A port below the range that the system gives to connections, so that it stays free."""
    while True:
        port = secrets.choice(range(15000, 32000))
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def python(module: str, *words: object) -> list[object]:
    # With -P, a folder in the current directory cannot shadow one of our packages.
    return [sys.executable, "-P", "-m", module, *words]


def flags(options: Mapping[str, object]) -> list[object]:
    pairs = [(f"--{name.replace('_', '-')}", value) for name, value in options.items()]
    return [word for pair in pairs if pair[1] is not None for word in pair]


@contextmanager
def process(
    name: str,
    argv: Sequence[object],
    cores: Sequence[int],
    env: Mapping[str, str] | None = None,
    piped: bool = False,
) -> Iterator[Process]:
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        os.sched_setaffinity(0, cores)
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    # The caller's own kvrelay options would change a result without appearing in it.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("KVRELAY_")}
    # Answers to made-up prompts loop, which would flatter speculation. `--speculation` overrides.
    own = {"KVRELAY_CLUSTER_SECRET": SECRET, "KVRELAY_SPECULATION": "false"}
    with tempfile.TemporaryFile() as log:
        try:
            handle = subprocess.Popen(
                [str(word) for word in argv],
                env={**inherited, **own, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                start_new_session=True,
                preexec_fn=prepare,
            )
        except OSError as error:
            raise BenchError(f"Cannot run {argv[0]}: {error.strerror}.") from None
        with handle:
            try:
                yield Process(name, handle, log)
            finally:
                _end(handle)


def worker(cores: Sequence[int], module: str, *words: object) -> AbstractContextManager[Process]:
    """One of our own modules, in a process of its own, to be used through `Process.ask`."""
    return process(module, python(module, *words), cores, piped=True)


def _end(handle: subprocess.Popen[bytes]) -> None:
    family = []
    with suppress(psutil.Error, subprocess.TimeoutExpired):
        if handle.poll() is None:
            family = psutil.Process(handle.pid).children(recursive=True)
            handle.send_signal(signal.SIGINT)
            handle.wait(3)
    handle.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()


@asynccontextmanager
async def server(
    name: str,
    argv: Sequence[object],
    cores: Sequence[int],
    env: Mapping[str, str] | None = None,
    wait: bool = True,
    port: int = 0,
) -> AsyncIterator[Server]:
    """Run a program that takes --host and --port, until the block ends."""
    port, start = port or free_port(), perf_counter()
    stderr.print(f"Starting {name}")
    with process(name, [*argv, "--host", "127.0.0.1", "--port", port], cores, env) as started:
        headers = {"Authorization": f"Bearer {SECRET}"}
        async with connect(f"http://127.0.0.1:{port}", headers, timeout_seconds=7200) as client:
            running = Server(started, client, 0.0)
            if wait:
                await healthy(running)
                running.start_seconds = perf_counter() - start
                started.show_warnings()
            yield running


async def healthy(running: Server) -> None:
    deadline = perf_counter() + START_SECONDS
    while True:
        running.process.check()
        try:
            await running.client.get("/health")
            await running.client.find_model()
            return
        except BenchError as error:
            if perf_counter() > deadline:
                raise running.process.fault(f"did not become healthy: {error}") from None
        await asyncio.sleep(0.1)


def kvrelay(
    model: str | Path, cores: Sequence[int], *words: str, name: str = "kvrelay", **options: object
) -> AbstractAsyncContextManager[Server]:
    """A whole cluster. Each keyword is an option of `kvrelay serve`, and None leaves one out."""
    return server(name, python("kvrelay", "serve", model, *flags(options), *words), cores)


def proxy(model: str, cores: Sequence[int], *words: str) -> AbstractAsyncContextManager[Server]:
    """A proxy alone. It is healthy only once nodes have joined, so this does not wait."""
    return server("the proxy", python("kvrelay", "proxy", model, *words), cores, wait=False)


@asynccontextmanager
async def valkey(program: Path, cores: Sequence[int], port: int = 0) -> AsyncIterator[str]:
    port = port or free_port()
    argv = [program, "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with process("Valkey", argv, cores) as started:
        for _ in range(600):
            started.check()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            await asyncio.sleep(0.05)
        yield f"valkey://127.0.0.1:{port}"


def peak_megabytes(pid: int) -> float:
    """The most memory that a process has ever had resident, and what its children add now."""
    status = Path(f"/proc/{pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    children = psutil.Process(pid).children(recursive=True)
    return (peak + sum(int(child.memory_full_info().pss) for child in children)) / 1e6
