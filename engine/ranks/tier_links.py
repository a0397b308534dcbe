"""Opens a rank's tiers. With stages, it first connects each earlier stage to the last."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from engine.errors import StartupError
from engine.rendezvous import family_of
from engine.topology import Topology
from kv_cache.memory import Memory
from kv_cache.tiers.assembly import serve_parts
from kv_cache.tiers.settings import TierError, TierSettings
from kv_cache.tiers.tier_set import TierSet

Exchange = Callable[[bytes], list[bytes]]
"""Gives every stage what each stage has passed in."""

_MEETING_SECONDS = 60.0
_GREETING_SECONDS = 5.0
_TOKEN_BYTES = 16


def open_tiers(
    settings: TierSettings,
    topology: Topology,
    rank: int,
    cache: Memory,
    address: str,
    exchange: Exchange,
) -> TierSet:
    """`address` is this host's on the node's own network."""
    layout, (stage, _, tensor_rank) = cache.share.layout, topology.place(rank)
    earlier = []
    try:
        if settings.shared_tier_names and stage < topology.stages - 1:
            channel = _dial(exchange(b"")[-1], stage)
            threading.Thread(
                target=serve_parts, args=(cache, channel), name="tier-parts", daemon=True
            ).start()
        elif settings.shared_tier_names and stage:
            for other, channel in _accept(address, stage, exchange).items():
                share = topology.share(layout, topology.ranks_of(other)[tensor_rank])
                earlier.append((share, channel))
    except OSError as error:
        raise StartupError(f"the stages could not connect for their tiers: {error}") from error
    try:
        return TierSet(settings, cache, len(topology.owners(layout)), earlier)
    except TierError as error:
        raise StartupError(str(error)) from error


def _accept(address: str, count: int, exchange: Exchange) -> dict[int, socket.socket]:
    """A socket to each of the first `count` stages. The port is open only until they have come."""
    tokens = [secrets.token_bytes(_TOKEN_BYTES) for _ in range(count)]
    channels: dict[int, socket.socket] = {}
    with socket.create_server((address, 0), family=family_of(address)) as server:
        exchange(msgspec.msgpack.encode((address, server.getsockname()[1], tokens)))
        deadline = time.monotonic() + _MEETING_SECONDS
        while len(channels) < count:
            server.settimeout(max(0.001, deadline - time.monotonic()))
            channel, token = server.accept()[0], b""
            channel.settimeout(_GREETING_SECONDS)
            with suppress(OSError):
                token = channel.recv(_TOKEN_BYTES)
            if token in tokens:
                channels[tokens.index(token)] = _for_exchanges(channel)
            else:
                channel.close()
    return channels


def _dial(invitation: bytes, stage: int) -> socket.socket:
    address, port, tokens = msgspec.msgpack.decode(invitation, type=tuple[str, int, list[bytes]])
    channel = socket.create_connection((address, port), _MEETING_SECONDS)
    channel.sendall(tokens[stage])
    return _for_exchanges(channel)


def _for_exchanges(channel: socket.socket) -> socket.socket:
    """It needs no time-out, since a stage that is lost or frozen ends the whole node."""
    channel.settimeout(None)
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return channel
