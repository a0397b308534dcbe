"""One rank's NIXL agent. It is not thread-safe: `transfer.worker` gives it a thread."""

import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from engine.errors import LoadFailure, StartupError
from kv_cache.checksum import Bytes
from kv_cache.memory import Memory
from protocol.peers import RankEndpoint
from transfer.spans import Direction, Span
from transfer.ucx import UcxLog
from transfer.ucx_routes import Operation

# At 0, which the Python wrapper sets, NIXL's progress thread burns a core while idle.
_PROGRESS_DELAY_MICROSECONDS = 100_000


@cache
def _load_nixl() -> tuple[Any, UcxLog]:
    if sys.platform != "linux":
        raise StartupError("NIXL is built for Linux only. Run kvrelay with `docker compose up`.")
    log = UcxLog()
    try:
        from nixl import _bindings  # type: ignore[import-untyped]
    except ImportError as error:
        raise StartupError(f"NIXL cannot be loaded: {error}") from error
    return _bindings, log


def opened_transports() -> list[str]:
    """What the agents of this process can choose from, if UCX_LOG_LEVEL is debug."""
    _, log = _load_nixl()
    log.catch_up()
    return list(dict.fromkeys(log.interfaces))


def _checked(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except Exception as error:  # the bindings' errors share no narrower base
        raise LoadFailure("transport", f"NIXL: {error}") from error


class Agent:
    def __init__(self, memory: Sequence[Memory | Bytes], gpu: int | None = None) -> None:
        """Register `memory`, all of which is on that GPU or, without one, in host memory."""
        self._gpu = gpu
        self._nixl, self._log = _load_nixl()
        self.name = uuid.uuid4().hex
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_DELAY_MICROSECONDS
        starts = [part.address if isinstance(part, Memory) else part.ctypes.data for part in memory]
        regions = [(at, part.nbytes, gpu or 0, "") for at, part in zip(starts, memory, strict=True)]
        try:
            self._agent = self._nixl.nixlAgent(self.name, config)
            self._agent.createBackend("UCX", {})
            self._agent.registerMem(self._nixl.nixlRegDList(self._segment(gpu), regions), [])
        except Exception as error:
            self._log.transports()  # brings UCX's own account of the fault into our log
            raise StartupError(
                f"NIXL could not start ({error}). Check --nixl-devices, --nixl-ports and, for "
                "RDMA, the locked-memory limit. On a machine with a GPU, even for a CPU node, a "
                "UCX_TLS must include cuda."
            ) from error
        self.metadata: bytes = self._agent.getLocalMD()
        self._memory = memory  # registered memory has to outlive the agent
        self._connected: dict[str, str] = {}
        self._routes: list[str] | None = None

    def transport(self, peer: RankEndpoint) -> str:
        """Connect if need be, and name the transport that UCX chose."""
        if peer.agent not in self._connected:
            before = self._log.transports()
            name = _checked(lambda: self._agent.loadRemoteMD(peer.metadata).decode())
            if name != peer.agent:
                raise LoadFailure("protocol", "the peer's NIXL metadata is another agent's")
            # UCX logs each kind of connection only once, so this one may be of an earlier kind.
            known = self._log.transports()
            chosen = known[len(before) :] or known or ["unknown"]
            self._connected[peer.agent] = " or ".join(sorted(set(chosen)))
        return self._connected[peer.agent]

    @contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Collects UCX's transport for each transfer started inside. It slows those transfers."""
        self._routes = []
        try:
            yield self._routes
        finally:
            self._routes = None

    def disconnect(self, agent: str) -> None:
        """The next transfer with this peer starts from a fresh connection.

        Transfers that are under way go on, and NIXL can then no longer tell when they end.
        """
        self._log.flush()
        if self._connected.pop(agent, None) is not None:
            with suppress(self._nixl.nixlNotFoundError):  # NIXL forgets a dead peer by itself
                self._agent.invalidateRemoteMD(agent)

    def start(self, direction: Direction, peer: RankEndpoint, spans: list[Span]) -> int:
        """Post a transfer. Every handle must be released."""
        handle = self.prepare(direction, peer, spans)
        try:
            if self._routes is None:
                self.post(handle)
            else:
                config = self._log.watch(lambda: self.post(handle))
                kind = Operation(config, direction, self._gpu is None, peer.gpu is None)
                self._routes.append(self._log.routes.route(kind, spans[0][2]))
        except Exception:
            self.release(handle)
            raise
        return handle

    def prepare(self, direction: Direction, peer: RankEndpoint, spans: list[Span]) -> int:
        """Create a transfer, which moves nothing until it is posted."""
        self.transport(peer)
        nixl = self._nixl
        local, remote = (
            nixl.nixlXferDList(
                self._segment(gpu),
                np.array([(span[side], span[2], gpu or 0) for span in spans], np.uint64),
            )
            for side, gpu in enumerate((self._gpu, peer.gpu))
        )
        operation = nixl.NIXL_READ if direction == "read" else nixl.NIXL_WRITE
        create = self._agent.createXferReq
        handle: int = _checked(create, operation, local, remote, peer.agent, "", [])
        return handle

    def post(self, handle: int) -> None:
        _checked(self._agent.postXferReq, handle, "")

    def finished(self, handle: int) -> bool:
        return bool(_checked(self._agent.getXferStatus, handle) == self._nixl.NIXL_SUCCESS)

    def release(self, handle: int) -> None:
        """This cancels nothing: UCX continues a transfer until it lands or its connection fails."""
        with suppress(LoadFailure):  # `finished` has already reported any failure
            _checked(self._agent.releaseXferReq, handle)

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG
