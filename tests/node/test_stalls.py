"""Faults inside a node whose heartbeat goes on. None of them may leave a request waiting."""

import asyncio

import pytest
from msgspec.structs import replace

from decode_node.peers import ReceivingLink
from engine.request import State
from node.backend import LocalBackend
from prefill_node.sending import SendingLink
from protocol.link import Link
from tests.support.answers import prompt_of
from tests.support.local_nodes import PATIENCE, job_for, local_node, until

PROMPT = prompt_of(100)


async def health_becomes(local, status):
    async with asyncio.timeout(PATIENCE):
        while (response := await local.http.get("/health")).status_code != status:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return response.json()["status"]


async def first_leg(local):
    """Another router's request for a lease. It holds up no node, so it must not be given up."""
    job = replace(job_for(PROMPT), kv_transfer_params={"do_remote_decode": True})
    return await LocalBackend(local.node).start(job)


async def is_answered(leg, decode):
    assert [token async for batch in leg for token in batch]
    decode.node.decode.decline(leg.served.kv_transfer_params)


async def test_a_stuck_engine_is_red_until_it_moves_and_its_peers_do_not_wait_for_it():
    async with local_node("p", stall_timeout=2) as prefill, local_node("d") as decode:
        prefill.stepping.clear()
        account = await decode.ask(PROMPT, prefill.source)
        assert (account.prompt_tokens.computed, account.load_failures) == (100, 1)
        await asyncio.sleep(1.2)  # it has no request left, which must not pass for health
        assert "one step has been running" in await health_becomes(prefill, 503)
        prefill.stepping.set()
        assert await health_becomes(prefill, 200) == "ok"
        assert (await decode.ask(PROMPT, prefill.source)).prompt_tokens.pushed == 99


async def test_two_nodes_that_are_full_of_requests_for_each_other_get_on():
    async with local_node("a", max_num_seqs=1) as a, local_node("b", max_num_seqs=1) as b:
        both = a.ask(PROMPT, b.source), b.ask(PROMPT, a.source)
        leg = await first_leg(a)
        assert sum([(await asked).load_failures for asked in both]) in (1, 2)
        assert both[0].tokens == both[1].tokens
        await is_answered(leg, b)


@pytest.mark.parametrize("place", [(SendingLink, "_send_chunk"), (ReceivingLink, "_received")])
async def test_a_fault_at_either_end_of_a_link_costs_only_that_hand_off(monkeypatch, place):
    def fault(*_):
        raise RuntimeError("a fault")

    async with local_node("p") as prefill, local_node("d") as decode:
        with monkeypatch.context() as patch:
            patch.setattr(*place, fault)
            assert (await decode.ask(PROMPT, prefill.source)).load_failures == 1
        assert (await decode.ask(PROMPT, prefill.source)).prompt_tokens.pushed == 99


async def test_a_link_that_was_replaced_while_silent_is_closed(monkeypatch):
    async with local_node("p") as prefill, local_node("d") as decode:
        await decode.ask(PROMPT, prefill.source)
        with monkeypatch.context() as patch:
            patch.setattr(Link, "silent", True)
            assert (await decode.ask(PROMPT, prefill.source)).prompt_tokens.pushed == 99
        await until(lambda: (prefill.core.peer_links, decode.core.peer_links) == (["d"], ["p"]))


async def test_a_lease_is_pulled_though_its_claim_was_lost(monkeypatch):
    async with local_node("p") as prefill, local_node("d") as decode:
        _, lease = prefill.lease(PROMPT, "s")
        monkeypatch.setattr(decode.node.decode, "_claim", lambda *_: None)
        assert (await decode.ask(PROMPT, lease, salt="s")).prompt_tokens.pulled == 99


SMALL = {"max_model_len": 128, "kv_cache_tokens": 160, "max_num_seqs": 1, "peer_timeout": 1}
"""Room for one lease of PROMPT."""


async def leased(local, salt):
    export, lease = local.lease(PROMPT, salt)
    await until(lambda: export.state is State.HELD)
    return lease


async def test_nodes_that_are_full_of_leases_for_each_others_queues_get_on():
    async with local_node("a", **SMALL) as a, local_node("b", **SMALL) as b:
        from_a, from_b = await leased(a, "a"), await leased(b, "b")
        both = a.ask(PROMPT, from_b, salt="b"), b.ask(PROMPT, from_a, salt="a")
        assert sum([(await asked).load_failures for asked in both]) in (1, 2)

        # A hand-off waits for the blocks of a lease, whose request waits for the hand-off's slot.
        from_a = await leased(a, "c")
        first, second = b.ask(PROMPT, a.source), b.ask(PROMPT, from_a, salt="c")
        leg = await first_leg(a)
        assert (await first).load_failures == 1
        assert (await second).prompt_tokens.pulled == 99
        await is_answered(leg, b)


async def test_a_preemption_in_the_middle_of_a_leased_pull_is_no_failed_load():
    async with local_node("p") as prefill, local_node("d", kv_load_failure_policy="fail") as decode:
        prefill.stepping.clear()
        _, lease = prefill.lease(PROMPT, "s")
        asked, engine = decode.ask(PROMPT, lease, salt="s"), decode.core.engine
        link = await decode.node.decode._peers.link_to(lease.url)
        await until(lambda: link.is_busy_with(lease.lease))
        engine._scheduler._preempt(engine._scheduler.active[0])
        engine._wake.set()
        assert (await asked).prompt_tokens.computed == 100
        prefill.stepping.set()


async def test_a_prompt_that_is_scored_again_after_a_preemption_keeps_all_its_scores():
    async with local_node("d") as local:
        prompt, scheduler = prompt_of(400), local.scheduler
        await (alone := local.ask(prompt, prompt_logprobs=0))
        asked, step_ended = local.ask(prompt, choices=2, prompt_logprobs=0), scheduler.step_ended

        def preempt_the_leader_at_the_fork(*ended):
            step_ended(*ended)
            if len(scheduler.active) == 2:
                scheduler.step_ended = step_ended
                scheduler._preempt(scheduler.active[0])

        scheduler.step_ended = preempt_the_leader_at_the_fork
        await asked
        assert scheduler.step_ended is step_ended
        assert asked.scores == alone.scores and len(asked.scores) == 399
