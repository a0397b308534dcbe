"""What a node's hosts say to each other, over the cluster's mutual TLS.

A follower dials the leader and sends `Join`. Once all have joined, each gets `Welcome`, and dials
once more for each of its ranks. Such a connection begins with `Attach`, and then carries the rank's
pipe. On the first one, both ends go on beating.
"""

import asyncio
from ipaddress import ip_address
from typing import Literal

import msgspec
from msgspec import Struct
from pydantic import SecretStr

from engine.errors import StartupError
from engine.ranks.pipe import RankLost, framed, read_frame
from engine.sizing import MemoryPlan
from protocol.wire import BEAT_SECONDS

STARTING_PATIENCE = 60.0
"""The least silence that counts as a loss while a node starts, which can block a host for long."""

State = Literal["starting", "serving", "draining"]


class Join(Struct, tag=True):
    host: int
    terms: dict[str, str]
    """`node.hosts.terms.terms_of`."""
    memory: MemoryPlan | None


class Refused(Struct, tag=True):
    reason: str


class Welcome(Struct, tag=True):
    store_port: int
    memory: MemoryPlan | None


class Attach(Struct, tag=True):
    rank: int


class Beat(Struct, tag=True):
    state: State
    """The leader's is the node's. A follower's is `draining` to ask for that."""


Message = Join | Refused | Welcome | Attach | Beat
_decode = msgspec.msgpack.Decoder(Message).decode


def require_secret(secret: SecretStr | None, leader: str) -> None:
    """Without a secret, anyone can speak the cluster's TLS. `leader` is host 0's address."""
    if secret is None and not ip_address(leader).is_loopback:
        raise StartupError(
            "a node across machines needs a cluster secret: give all its hosts the same "
            "KVRELAY_CLUSTER_SECRET or --cluster-secret-file"
        )


class HostLink:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str, timeout: float
    ) -> None:
        """`peer` names the other end in errors. `timeout` is --peer-timeout."""
        self.reader, self.writer, self.peer = reader, writer, peer
        self._timeout = timeout
        self._state: State = "starting"
        self._beating: asyncio.Task[None] | None = None

    def send(self, message: Message) -> None:
        if not self.writer.is_closing():
            self.writer.write(framed(0, message))

    def announce(self, state: State) -> None:
        """Say it now, and from now on in every beat."""
        self._state = state
        self._beating = self._beating or asyncio.create_task(self._beat())
        self.send(Beat(state))

    async def receive(self) -> Message:
        """Raises RankLost if the other host has gone or is silent."""
        reading, silence = asyncio.create_task(self._read()), 0.0
        try:
            # Beats are counted instead of reading a clock, so a pause of this host blames no other.
            while not (await asyncio.wait([reading], timeout=BEAT_SECONDS))[0]:
                silence += BEAT_SECONDS
                least = STARTING_PATIENCE if self._state == "starting" else 0.0
                if silence >= max(self._timeout, least):
                    raise RankLost(f"{self.peer} has been silent for {silence:g} s")
            return reading.result()
        finally:
            reading.cancel()

    def close(self) -> None:
        if self._beating:
            self._beating.cancel()
        self.writer.close()

    async def _read(self) -> Message:
        try:
            message: Message = _decode((await read_frame(self.reader))[1])
        except (asyncio.IncompleteReadError, OSError):
            raise RankLost(f"{self.peer} has gone") from None
        except msgspec.DecodeError as error:
            raise RankLost(f"{self.peer} is not understood ({error})") from None
        return message

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self.send(Beat(self._state))
