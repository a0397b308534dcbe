"""Real movers over the encrypted link, with a relay between them that can watch and do harm."""

import os
import socket
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pydantic import SecretStr

from benchmarks.servers import free_port
from engine.errors import LoadFailure, StartupError
from engine.kernels.cuda.memory import DeviceMemory
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share
from protocol.peers import Region
from tests.support.cluster import wait_until
from tests.support.scheduling import layout_of
from transfer import carriers, ucx_settings
from transfer.carriers import TlsPort
from transfer.commands import Connect, Disconnect, Measure, Settle
from transfer.mover import Mover
from transfer.tls import channel, listener
from transfer.tls.channel import RECORD_BYTES
from transfer.tls.records import cut

SHARE = Share(layout_of([None] * 4, block_size=16, width=64), range(2))
BLOCKS = 100
WAYS = ["read", "write"]
HANDSHAKE_BYTES = 8192
"""More than a handshake and a small request take, and less than one block."""


class Rank:
    def __init__(self, secret="ours", timeout=60, device=None, share=SHARE, **port):
        def memory():
            return DeviceMemory(share, BLOCKS, device) if device else BlockMemory(share, BLOCKS)

        self._cache, self._inbox = memory(), memory()
        noise = np.random.default_rng().integers(1, 256, self._cache.data.shape, np.uint8)
        self._cache.data[:] = torch.from_numpy(noise).to(device) if device else noise
        usual = {"address": "127.0.0.1", "advertised_host": "127.0.0.1", "without_nixl": True}
        own = TlsPort(SecretStr(secret), **usual | port)
        self.mover = Mover(self._cache, self._inbox, timeout, own)
        self.endpoint = self.mover.endpoint

    @property
    def cache(self):
        return torch.as_tensor(self._cache.data).cpu().numpy()

    @property
    def inbox(self):
        return torch.as_tensor(self._inbox.data).cpu().numpy()

    def start(self, way, peer, ours=(0,), theirs=(0,)):
        return self.mover.handle(Measure(way, [*ours], [peer], [*theirs], watch=True))

    def move(self, *how):
        return self.start(*how).result(60)


class Relay:
    """Stands before a rank's port. `harm` gets each piece that passes, and how much came before."""

    def __init__(self, rank):
        self._target = rank.endpoint.tls_address
        self._port = socket.create_server(("127.0.0.1", 0))
        self.endpoint = replace(rank.endpoint, tls_address=self._port.getsockname())
        self.seen, self.sockets, self.harm = bytearray(), [], lambda data, before: data
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for each in self.sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            ends = self._port.accept()[0], socket.create_connection(self._target)
            self.sockets += ends
            for way in (ends, ends[::-1]):
                threading.Thread(target=self._pass_on, args=way, daemon=True).start()

    def _pass_on(self, source, target):
        passed = 0
        with suppress(OSError):
            while data := source.recv(4096):
                self.seen += data
                target.sendall(self.harm(data, passed))
                passed += len(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def arrived(way, ours, theirs, blocks=(0,), slots=(0,)):
    source, target = (ours, theirs) if way == "write" else (theirs, ours)
    untouched = np.delete(target.inbox, slots, axis=0)
    return np.array_equal(target.inbox[[*slots]], source.cache[[*blocks]]) and not untouched.any()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "device", [None, "cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)], ids=str
)
def test_blocks_arrive_whole_in_any_order_and_the_wire_shows_none_of_them(way, device):
    """DeviceMemory runs on the CPU too. Some records are one run of memory, and some are not."""
    ours, theirs = Rank(device=device and torch.device(device)), Rank()
    blocks, slots = [*range(40), *range(90, 50, -1)], [*range(99, 69, -1), *range(50)]
    assert len(blocks) * SHARE.block_bytes > 2 * RECORD_BYTES
    relay = Relay(theirs)
    result = ours.move(way, relay.endpoint, *(blocks, slots)[:: 1 if way == "write" else -1])
    assert (result.cause, result.transports) == (None, ["tls"])
    assert arrived(way, ours, theirs, blocks, slots)
    assert len(relay.seen) > len(blocks) * SHARE.block_bytes
    source = ours if way == "write" else theirs
    assert not any(source.cache[block].tobytes()[:16] in relay.seen for block in blocks)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), max_size=12))
def test_records_carry_the_ranges_in_order_and_all_but_the_last_are_full(quarters):
    memory, size = BlockMemory(SHARE, 1), RECORD_BYTES // 4
    records = list(cut(memory, [(memory.address + at * size, n * size) for at, n in quarters]))
    carried = [at for parts in records for p in parts for at in range(p.start, p.stop, size)]
    assert carried == [(at + step) * size for at, n in quarters for step in range(n)]
    assert all(sum(p.stop - p.start for p in parts) == RECORD_BYTES for parts in records[:-1])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shift", [-1, 1, "the other region"])
def test_a_range_outside_what_was_offered_is_refused(way, shift):
    ours, theirs = Rank(), Rank()
    name, other = ("inbox", "cache") if way == "write" else ("cache", "inbox")
    wrong = getattr(theirs.endpoint, other)
    if isinstance(shift, int):
        wrong = Region(getattr(theirs.endpoint, name).address + shift, BLOCKS)
    before, ends = theirs.cache.copy(), [0, BLOCKS - 1]
    result = ours.move(way, replace(theirs.endpoint, **{name: wrong}), ends, ends)
    assert result.cause == "protocol" and result.detail.endswith(f"outside its {name}")
    assert (theirs.cache == before).all() and not theirs.inbox.any() and not ours.inbox.any()
    assert not ours.move(way, theirs.endpoint).cause and arrived(way, ours, theirs)


@pytest.mark.parametrize("way", WAYS)
def test_only_a_rank_that_holds_the_secret_moves_anything(way):
    stranger, theirs = Rank("another"), Rank("new ours")
    result = stranger.move(way, theirs.endpoint)
    assert result.cause == "transport" and "does not hold this cluster secret" in result.detail
    assert not theirs.inbox.any() and not stranger.inbox.any()
    ours = Rank()
    assert not ours.move(way, theirs.endpoint).cause and arrived(way, ours, theirs)


def test_a_successor_at_a_ranks_port_is_not_written_to():
    ours, gone, successor = Rank(), Rank(), Rank()
    result = ours.move("write", replace(successor.endpoint, agent=gone.endpoint.agent))
    assert "another rank listens there" in result.detail and not successor.inbox.any()


@pytest.mark.parametrize(("way", "cause"), [("read", "corrupt"), ("write", "transport")])
def test_a_changed_byte_fails_its_transfer_and_the_next_one_works(way, cause):
    ours, relay = Rank(), Relay(theirs := Rank())
    relay.harm = lambda data, at: data if at < HANDSHAKE_BYTES else bytes([data[0] ^ 1]) + data[1:]
    result = ours.move(way, relay.endpoint)
    assert (result.cause, result.may_land) == (cause, False)
    relay.harm = lambda data, at: data
    assert not ours.move(way, relay.endpoint).cause and arrived(way, ours, theirs)


@pytest.mark.parametrize("way", WAYS)
def test_a_stalled_transfer_holds_up_no_other_and_never_lands_once_it_has_settled(way):
    ours, theirs, other = Rank(timeout=1), Rank(), Rank()
    relay, thawed = Relay(theirs), threading.Event()
    relay.harm = lambda data, at: (at < HANDSHAKE_BYTES or thawed.wait(), data)[1]
    while len(relay.seen) < HANDSHAKE_BYTES:  # A loaded machine may not get that far in time.
        stalled = ours.start(way, relay.endpoint)
        wait_until(lambda: not ours.move("write", other.endpoint).cause)
        assert stalled.result(60).cause == "timeout"
        ours.mover.handle(Settle([relay.endpoint])).result(60)
    thawed.set()
    time.sleep(0.2)
    assert not ours.inbox.any() and not theirs.inbox.any()
    wait_until(lambda: not ours.move(way, relay.endpoint).cause)
    assert arrived(way, ours, theirs)


def test_a_peer_that_is_gone_or_never_answers_fails_the_transfer():
    ours, theirs = Rank(timeout=0.2), Rank()
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        peer = replace(theirs.endpoint, tls_address=frozen.getsockname())
        assert ours.move("write", peer).cause == "timeout"
        ours.mover.handle(Settle([peer])).result(60)
    result = Rank().move("write", peer)
    assert (result.cause, result.may_land) == ("transport", False)


def test_a_connection_is_kept_until_it_is_cut_or_its_keys_are_worn_or_its_link_ends(monkeypatch):
    ours, relay = Rank(), Relay(Rank())
    assert ours.mover.handle(Connect([relay.endpoint])).result().transports == ["tls"]

    def connections_after_a_move():
        assert not ours.move("write", relay.endpoint).cause
        return len(relay.sockets) // 2

    assert [connections_after_a_move() for _ in range(2)] == [1, 1]
    relay.cut()
    assert connections_after_a_move() == 2
    monkeypatch.setattr(channel, "_BYTES_PER_KEY", SHARE.block_bytes)
    assert connections_after_a_move() == 3
    ours.mover.handle(Disconnect([relay.endpoint]))
    relay.sockets[-1].settimeout(60)
    assert relay.sockets[-1].recv(1) == b""


def test_callers_that_send_nothing_or_rubbish_keep_no_peer_out(monkeypatch):
    monkeypatch.setattr(listener, "MAX_HANDSHAKES", 3)
    ours, theirs = Rank(), Rank(timeout=600)
    with ExitStack() as stack:
        address = theirs.endpoint.tls_address
        idle = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(5)]
        idle[-1].sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert idle[0].recv(1) == b""
        assert not ours.move("write", theirs.endpoint).cause


def test_a_rank_takes_a_free_port_of_the_range_or_says_that_none_is_left():
    port = free_port()
    assert Rank(ports=f"{port}-{port}").endpoint.tls_address == ("127.0.0.1", port)
    assert Rank(ports=f"{port}-{port + 50}").endpoint.tls_address[1] > port
    with pytest.raises(StartupError, match=f"No port of --nixl-ports {port}-{port} is left"):
        Rank(ports=f"{port}-{port}")


class Nixl:
    """In place of an agent, since there is neither a second host nor an RDMA card."""

    reaches, metadata = True, b""

    def __init__(self, *memory):
        self.name = os.urandom(8).hex()

    def transport(self, peer):
        if not self.reaches:
            raise LoadFailure("transport", "NIXL: unreachable")
        return "nixl"


@pytest.mark.parametrize(
    ("ours", "theirs", "how", "chosen"),
    [
        ("loopback", "loopback", "one host", "nixl"),
        ("loopback", "loopback", "", "tls"),
        ("named", "named", "", "nixl"),
        ("named", "loopback", "one host", "tls"),
        ("loopback rdma", "rdma", "", "nixl"),
        ("loopback rdma", "loopback", "", "tls"),
        ("loopback rdma", "loopback rdma", "no fabric", "tls"),
        ("loopback rdma", "rdma", "required", "nixl"),
        ("loopback rdma", "rdma", "required, no fabric", "transport"),
        ("loopback", "rdma", "required", "refused"),
    ],
)
def test_nixl_is_chosen_only_on_a_shared_network(monkeypatch, caplog, ours, theirs, how, chosen):
    monkeypatch.setattr(carriers, "Agent", Nixl)
    monkeypatch.setattr(Nixl, "reaches", "no fabric" not in how)
    port, movers = TlsPort(None, "127.0.0.1", "127.0.0.1"), []
    for networks, own in ((ours, port), (theirs, None if "required" in how else port)):
        monkeypatch.setattr(ucx_settings, "networks", lambda n=networks: tuple(n.split()))
        movers.append(Mover(BlockMemory(SHARE, 1), BlockMemory(SHARE, 1), 60, own))
    for mover, other in (movers, movers[::-1]):
        peer = other.endpoint if how == "one host" else replace(other.endpoint, agent="far")
        result = mover.handle(Connect([peer])).result()
        assert (result.cause or result.transports[0]) == chosen
    assert ("NIXL does not reach" in caplog.text) == (how == "no fabric")
