"""A real prefill node freezes in mid-transfer. Its slots stay unused until nothing can land."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from decode_node import lost_writers
from engine.ranks.commands import Result
from protocol.link import LinkError, PeerFrozen
from protocol.wire import BEAT_SECONDS, FromPeer
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import service
from tests.support.local_nodes import local_node, until
from tests.support.transports import ONLY_TCP
from transfer.commands import Measure, Pull, Settle, Write

PROMPT = prompt_of(400)
PEER_TIMEOUT = 1.0


@pytest.fixture(scope="module")
def prefill():
    """Over shared memory, a read needs no help from the peer, and so would not stall."""
    options = {"max_model_len": 512, "max_num_batched_tokens": 16, "peer_timeout": 30}
    with service("prefill", tiny_model(), env={"UCX_TLS": ONLY_TCP}, **options) as running:
        running.source = FromPeer(id="p", url=running.url, transfer="push")
        yield running


@asynccontextmanager
async def decode_that_freezes(prefill, when=None):
    """A decode node that stops the prefill node just before the first such command of its own.

    With no `when`, it does so as it offers slots for a push. Any later, the push might have ended.
    """
    async with local_node("d", peer_timeout=PEER_TIMEOUT) as decode:
        inbox, decode.frozen = decode.node.decode.inbox, False
        ask, reserve = decode.ranks.ask, inbox.reserve_for_push

        def freeze():
            if not decode.frozen:
                decode.frozen = True
                os.kill(prefill.pid, signal.SIGSTOP)
                os.waitpid(prefill.pid, os.WUNTRACED)

        def freeze_and_ask(command):
            if when(command):
                freeze()
            return ask(command)

        def freeze_and_reserve(count):
            freeze()
            return reserve(count)

        if when:
            decode.ranks.ask = freeze_and_ask
        else:
            inbox.reserve_for_push = freeze_and_reserve
        try:
            yield decode
        finally:
            prefill.process.send_signal(signal.SIGCONT)


async def cut_links(decode):
    for dialled in decode.node.decode._peers._links.values():
        dialled.result().link.abort()
    await until(lambda: not decode.core.peer_links)


@pytest.fixture
def refusals(monkeypatch):
    """What each attempt to revoke a permit has run into."""
    ask, errors = lost_writers._ask, []

    async def ask_and_note(*arguments):
        try:
            return await ask(*arguments)
        except LinkError as error:
            errors.append(error)
            raise

    monkeypatch.setattr(lost_writers, "_ask", ask_and_note)
    return errors


async def test_a_late_read_lands_in_slots_that_nobody_else_was_given(prefill):
    async with (
        decode_that_freezes(prefill, lambda command: isinstance(command, Pull)) as decode,
        local_node("healthy") as healthy,
    ):
        inbox, memory = decode.node.decode.inbox, decode.ranks.first.inbox.data
        account = await (stalled := decode.ask(PROMPT, replace(prefill.source, transfer="pull")))
        assert (account.load_failures, account.prompt_tokens.computed) == (1, len(PROMPT))
        await cut_links(decode)
        late = sorted(inbox._aside)
        assert late and not memory[late].any()

        account = await (other := decode.ask(PROMPT, replace(healthy.source, transfer="pull")))
        assert (account.prompt_tokens.computed, other.tokens) == (1, stalled.tokens)
        assert sorted(inbox._aside) == late and not memory[late].any()

        os.kill(prefill.pid, signal.SIGCONT)
        await until(lambda: not inbox.aside)
        assert memory[late].any(axis=(1, 2)).all()


async def test_a_probes_late_read_keeps_its_slots(prefill):
    def is_read(command):
        return isinstance(command, Measure) and command.direction == "read"

    async with decode_that_freezes(prefill, is_read) as decode:
        reports = []
        probing = asyncio.create_task(decode.node.decode.probe(prefill.url, reports.append))
        await until(lambda: decode.node.decode.inbox.aside)
        probing.cancel()
        await asyncio.sleep(0.1)
        assert decode.node.decode.inbox.aside
        os.kill(prefill.pid, signal.SIGCONT)
        await until(lambda: decode.holds_nothing)


@pytest.mark.parametrize("link", ["kept", "lost"])
async def test_a_late_write_fails_its_load_at_once_and_keeps_its_slots_until_it_ends(link):
    async with local_node("p") as sender, local_node("d") as decode:
        loop, ask = asyncio.get_running_loop(), sender.ranks.ask
        answers = {Write: loop.create_future(), Settle: loop.create_future()}
        answers[Write].set_result([Result("timeout", "it took too long", may_land=True)])
        sender.ranks.ask = lambda command: answers.get(type(command)) or ask(command)
        assert (await decode.ask(PROMPT, sender.source)).load_failures == 1
        if link == "lost":
            await cut_links(decode)
            await asyncio.sleep(2 * BEAT_SECONDS)  # long enough to ask the sender, and to release
        assert (
            decode.node.decode.inbox.aside
            and sender.holds_nothing
            and sender.node.prefill._permits.writing
        )
        answers[Settle].set_result([Result()])
        await until(lambda: decode.holds_nothing)
        assert not sender.node.prefill._permits.writing


async def test_a_pull_does_not_wait_for_ever_for_slots_that_late_reads_hold():
    async with local_node("p") as sender, local_node("d", peer_timeout=PEER_TIMEOUT) as decode:
        inbox, late = decode.node.decode.inbox, []
        while slots := inbox.reserve_for_pull(inbox.size, f"frozen-{len(late)}"):
            late += slots
        inbox.set_aside(late)
        account = await decode.ask(PROMPT, replace(sender.source, transfer="pull"))
        assert (account.load_failures, account.prompt_tokens.computed) == (1, len(PROMPT))
        inbox.release(late)


async def test_a_host_that_stays_unreachable_is_taken_for_dead(prefill, monkeypatch, caplog):
    async def no_route(*arguments):
        raise LinkError("no route to host")

    monkeypatch.setattr(lost_writers, "_ask", no_route)
    monkeypatch.setattr(lost_writers, "HOST_LOST_SECONDS", 0.1)
    async with decode_that_freezes(prefill) as decode:
        asked = decode.ask(PROMPT, prefill.source)
        await until(lambda: decode.frozen)
        await cut_links(decode)
        await asked
        await until(lambda: decode.holds_nothing)
        assert "Taking it for dead" in caplog.text


@pytest.mark.parametrize("end", [signal.SIGCONT, signal.SIGKILL], ids=["wakes", "dies"])
async def test_a_frozen_senders_slots_outlast_its_link(prefill, refusals, monkeypatch, end):
    monkeypatch.setattr(lost_writers, "HOST_LOST_SECONDS", 0.1)  # which a frozen peer never uses up
    async with decode_that_freezes(prefill) as decode:
        asked = decode.ask(PROMPT, prefill.source)
        await until(lambda: decode.frozen)
        await cut_links(decode)
        assert (await asked).load_failures == 1
        await until(lambda: refusals)
        assert isinstance(refusals[0], PeerFrozen) and decode.node.decode.inbox.aside
        os.kill(prefill.pid, end)
        await until(lambda: decode.holds_nothing)
        if end == signal.SIGCONT:
            assert (await decode.ask(PROMPT, prefill.source)).prompt_tokens.computed == 1
