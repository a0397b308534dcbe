"""Every kind of hand-off between real nodes, over the encrypted link."""

from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from msgspec.structs import replace

from protocol.wire import FromRanges, PromptRange
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.drafters import always_draft
from tests.support.local_nodes import local_node, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(150)
SAMPLED = {"temperature": 1.0, "max_tokens": 6}
both_ways = pytest.mark.parametrize(
    ("transfer", "origin"), [("push", "pushed"), ("pull", "pulled")]
)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def nodes():
    """Only `p` has NIXL, which is of no use with a peer that lacks it."""
    off = {"nixl_devices": "none"}
    options = {
        "p": {"max_num_batched_tokens": 37},
        "d": off,
        "wide": off | {"tensor_parallel_size": 2},
    }
    drafter = {"speculative_config": {"model": str(tiny_model())}}
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(local_node(name, lean=True, **drafter, **own))
            for name, own in options.items()
        ]


async def handed_off(node, source, origin, **how):
    """How many tokens came from `source`, once the answer has proved the same as without it."""
    await (alone := node.ask(PROMPT, **SAMPLED))
    account = await (asked := node.ask(PROMPT, source, **SAMPLED | how))
    assert (asked.tokens, account.load_failures, account.transport) == (alone.tokens, 0, "tls")
    assert node.node.status().links[account.prefill_node] == "tls"
    return getattr(account.prompt_tokens, origin)


@both_ways
async def test_blocks_and_a_drafters_bundles_move_between_any_ranks(
    nodes, monkeypatch, transfer, origin
):
    always_draft(monkeypatch)
    p, d, wide = nodes
    for sender, receiver in ((p, d), (p, wide), (wide, p)):
        before = receiver.count("draft_kv_tokens", source="peer")
        assert await handed_off(receiver, replace(sender.source, transfer=transfer), origin) == 149
        assert receiver.count("draft_kv_tokens", source="peer") - before == 149


async def test_a_voucher_is_redeemed(nodes):
    p, d, _ = nodes
    _, source = p.lease(PROMPT, "lease")
    assert await handed_off(d, source, "pulled", salt="lease") == 149


async def test_a_moved_stream_takes_its_kv_along(nodes):
    p, d, _ = nodes
    how = SAMPLED | {"max_tokens": 60, "salt": "move"}
    old = p.ask(PROMPT, **how)
    await until(lambda: len(old.tokens) >= 30)
    before = d.count("loaded_tokens", source="peer")
    await (moved := d.ask(PROMPT, replace(p.source, holds=176), output=old.tokens[:30], **how))
    await old
    assert d.count("loaded_tokens", source="peer") - before == 176
    assert moved.tokens == old.tokens[30:]


@both_ways
async def test_a_split_prompt_passes_its_parcels_on(nodes, transfer, origin):
    p, d, _ = nodes
    source = FromRanges(ranges=[PromptRange(p.source.id, p.source.url, 96)], transfer=transfer)
    assert await handed_off(d, source, origin) == 96


async def test_a_recurrent_state_moves_and_a_probe_names_the_link():
    model = tiny_model("qwen3_5", num_key_value_heads=1)
    async with (
        local_node("p", model, nixl_devices="none") as p,
        local_node("d", model, lean=True, nixl_devices="none") as d,
    ):
        for transfer in ("push", "pull"):
            assert await handed_off(d, replace(p.source, transfer=transfer), f"{transfer}ed") == 149
        reports = []
        await d.node.decode.probe(p.source.url, reports.append)
        found = [(each.way, each.transports) for each in reports[0].measurements]
        assert found == [("push", ["tls"]), ("pull", ["tls"])]
