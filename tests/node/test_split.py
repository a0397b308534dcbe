"""Real nodes that each compute a range of a prompt, and what is left when one of them fails."""

from contextlib import AsyncExitStack
from math import inf
from time import monotonic

import pytest
import pytest_asyncio

from engine.metrics import LOAD_CAUSES
from protocol.jobs import Targets
from protocol.wire import FromRanges, PromptRange
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import local_node, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(300)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def started():
    """Gemma has full and sliding layers, and with five, one of its groups is padded."""
    model = tiny_model("gemma3", num_hidden_layers=5)
    options = {"max_num_batched_tokens": 48, "kv_load_failure_policy": "fail"}
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(local_node(name, model, **options)) for name in "abc"
        ]


@pytest_asyncio.fixture(loop_scope="module")
async def nodes(started):
    yield started
    for node in started:
        node.stepping.set()
    await until(lambda: all(node.holds_nothing for node in started))


def ranges(*parts, **how):
    return FromRanges(
        ranges=[PromptRange(node.source.id, node.source.url, end) for node, end in parts], **how
    )


def count(node, name, **labels):
    return node.core.metrics.registry.get_sample_value(f"kvrelay_{name}_total", labels)


def computed(node):
    return count(node, "computed_tokens", phase="prompt")


def failures(node):
    return sum(count(node, "load_failures", source="peer", cause=cause) for cause in LOAD_CAUSES)


def cached_kv(node, salt, length):
    """The bytes of the last full block of each group, without the layers that only pad it."""
    cache, layout = node.scheduler.cache, node.core.engine.layout
    refs = cache.lacking(cache.open(PROMPT, salt), 0, length)[-len(layout.groups) :]
    layer_bytes = layout.unit_bytes // layout.layers_per_group
    return [
        node.ranks.first.cache.data[
            cache.pool.find(ref.key, ref.group),
            :,
            : len(layout.groups[ref.group].layers) * layer_bytes,
        ].tobytes()
        for ref in refs
    ]


async def unsplit(node, salt=None):
    asked = node.ask(PROMPT, salt=salt)
    await asked
    return asked.tokens


@pytest.mark.parametrize("ends", [(176,), (128, 224), (16, 32), (160, 299)], ids=str)
async def test_each_node_computes_only_its_range_and_keeps_ordinary_blocks(nodes, ends):
    *others, last = chain = nodes[-1 - len(ends) :]
    salt, before = str(ends), [computed(node) for node in chain]
    loaded = count(last, "loaded_tokens", source="peer")
    asked = last.ask(PROMPT, ranges(*zip(others, ends, strict=True)), salt=salt)
    account = await asked
    shares = [end - start for start, end in zip((0, *ends), (*ends, 300), strict=True)]
    assert [computed(node) - old for node, old in zip(chain, before, strict=True)] == shares
    assert (account.prompt_tokens.pushed, account.prompt_tokens.computed) == (ends[-1], shares[-1])
    assert (account.load_failures, asked.served.cached_tokens) == (0, 0)
    assert count(last, "loaded_tokens", source="peer") == loaded + ends[-1]
    assert account.prefill_node == others[-1].source.id

    assert asked.tokens == await unsplit(last, f"{salt} whole")
    assert cached_kv(last, salt, 288) == cached_kv(last, f"{salt} whole", 288)
    for node, end in zip(others, ends, strict=True):
        end -= end % 16
        await node.ask(PROMPT[: end + 1], salt=f"{salt} {end}")
        assert cached_kv(node, salt, end) == cached_kv(node, f"{salt} {end}", end)


@pytest.mark.parametrize(
    ("holder", "length", "shares", "cached"),
    [(0, 64, [64, 96, 76], 64), (0, 160, [0, 96, 76], 128), (1, 160, [0, 64, 76], 160)],
)
async def test_a_cached_prefix_is_not_computed_again(nodes, holder, length, shares, cached):
    (a, b, c), salt = nodes, f"{holder} {length}"
    await nodes[holder].ask(PROMPT[: length + 1], salt=salt)
    before = [computed(node) for node in nodes]
    asked = c.ask(PROMPT, ranges((a, 128), (b, 224)), salt=salt)
    await asked
    assert [computed(node) - old for node, old in zip(nodes, before, strict=True)] == shares
    assert (asked.served.cached_tokens, asked.tokens) == (cached, await unsplit(c))


@pytest.mark.parametrize("transfer", ["push", "pull"])
async def test_parcels_are_pulled_by_choice_or_when_the_inbox_is_full(nodes, monkeypatch, transfer):
    a, b, c = nodes
    if transfer == "push":
        monkeypatch.setattr(c.node.decode.inbox, "reserve_for_push", lambda count: None)
    asked = c.ask(PROMPT, ranges((a, 128), (b, 224), transfer=transfer), choices=2)
    account = await asked
    assert (account.prompt_tokens.pulled, account.load_failures) == (224, 0)
    assert asked.tokens[::2] == await unsplit(c)


@pytest.mark.parametrize("ends", [(0,), (100,), (304,), (160, 160), (160, 32), (-16, 32)], ids=str)
async def test_bad_ranges_are_a_failed_load(nodes, ends):
    last = nodes[-1]
    before = count(last, "load_failures", source="peer", cause="protocol")
    asked = last.ask(PROMPT, ranges(*zip(nodes, ends, strict=False)))
    assert (await asked).prompt_tokens.computed == 300
    assert count(last, "load_failures", source="peer", cause="protocol") == before + 1


async def test_a_node_that_is_named_twice_is_a_failed_load(nodes):
    a, _, c = nodes
    for source in (ranges((c, 160)), ranges((a, 96), (a, 160))):
        assert (await c.ask(PROMPT, source)).load_failures == 1


@pytest.mark.parametrize("failing", range(3))
async def test_a_node_without_spare_blocks_costs_only_time(nodes, failing):
    (a, b, c), full = nodes, nodes[failing]
    waiting = nodes[min(failing + 1, 2)]
    before = failures(waiting)
    needed = full.scheduler.cache.peak_blocks((128, 224, 316)[failing], 48)
    with full.core.engine.borrow(full.scheduler.spare_blocks - needed):
        asked = c.ask(PROMPT, ranges((a, 128), (b, 224)))
        await asked
    assert failures(waiting) == before + 1
    assert asked.tokens == await unsplit(c)


async def test_a_split_that_finds_no_spare_blocks_becomes_a_hand_off(nodes):
    a, _, c = nodes
    with c.core.engine.borrow(c.scheduler.spare_blocks - c.scheduler.cache.peak_blocks(316, 48)):
        asked = c.ask(PROMPT, ranges((a, 176)))
        account = await asked
    assert (account.load_failures, account.prompt_tokens.pushed) == (1, 299)
    assert asked.tokens == await unsplit(c)


async def test_a_stream_that_needs_a_block_preempts_a_split_and_is_not_preempted_itself(nodes):
    a, _, c = nodes
    before = count(c, "preemptions")
    a.stepping.clear(), c.stepping.clear()
    stream, split = c.ask(prompt_of(20), max_tokens=60), c.ask(PROMPT, ranges((a, 176)))
    await until(lambda: c.core.engine.ranges.holds_blocks)
    with c.core.engine.io.scratch(c.scheduler.cache.pool.free):
        c.stepping.set()
        await stream
    a.stepping.set()
    await split
    assert count(c, "preemptions") == before + 1


@pytest.mark.parametrize("failing", range(2))
async def test_a_node_that_fails_between_two_layers_costs_only_time(nodes, monkeypatch, failing):
    (a, b, c), engine = nodes, nodes[failing].core.engine
    before, pack = failures(nodes[failing + 1]), engine.pack

    async def pack_and_cut_the_link(parcels):
        await pack(parcels)
        if len(layers) == 2:
            for link in nodes[failing + 1].node.decode._peers._links.values():
                link.result().link.abort()
        layers.append(parcels)

    layers = []
    monkeypatch.setattr(engine, "pack", pack_and_cut_the_link)
    asked = c.ask(PROMPT, ranges((a, 128), (b, 224)))
    await asked
    assert failures(nodes[failing + 1]) == before + 1
    assert asked.tokens == await unsplit(c)


@pytest.mark.parametrize("slow", range(3))
async def test_an_abort_leaves_only_the_blocks_of_the_running_step(nodes, slow):
    a, b, c = nodes
    nodes[slow].stepping.clear()
    asked = c.ask(PROMPT, ranges((a, 128), (b, 224)))
    await until(lambda: nodes[slow].core.engine.ranges.oldest_step)
    assert nodes[slow].node.status().queued_tokens > 0
    asked.running.close()
    await until(lambda: all(node.holds_nothing for node in nodes if node is not nodes[slow]))
    assert not nodes[slow].holds_nothing and not asked.tokens


async def test_a_slice_that_hangs_turns_its_node_red_and_the_next_node_goes_on(nodes):
    a, _, c = nodes
    a.stepping.clear()
    asked, watchdog = c.ask(PROMPT, ranges((a, 176))), a.core.engine.watchdog
    await until(lambda: a.core.engine.ranges.oldest_step)
    assert a.node.status().schedule.late > 0
    for node in (a, a, c, c):
        node.core.engine.watchdog.tick(100, 0)
    assert "one step has been running" in watchdog.trouble and not c.core.engine.watchdog.trouble
    assert (await asked).load_failures == 1
    a.stepping.set()
    await until(lambda: not watchdog.trouble)


async def test_a_node_learns_its_speed_from_its_ranges(nodes):
    a, _, c = nodes
    timer = a.core.engine.step_timer
    before = timer.cost
    await c.ask(PROMPT, ranges((a, 176)))
    assert timer.cost.token != before.token


async def test_splits_that_cross_both_finish_beside_a_stream(nodes):
    a, b, c = nodes
    stream = a.ask(prompt_of(20), max_tokens=60)
    there, back = c.ask(PROMPT, ranges((a, 128), (b, 224))), a.ask(PROMPT, ranges((c, 176)))
    accounts = [await there, await back, await stream]
    assert [account.load_failures for account in accounts] == [0, 0, 0]
    assert there.tokens == back.tokens == await unsplit(b)
    alone = b.ask(prompt_of(20), max_tokens=60)
    await alone
    assert stream.tokens == alone.tokens


async def test_replicas_get_the_parcels_that_the_first_rank_has_received():
    """With MLA, both ranks hold the one KV head."""
    model = tiny_model("deepseek_v2")
    async with (
        local_node("one", model) as one,
        local_node("two", model, tensor_parallel_size=2, threads=2) as two,
    ):
        # Sums over ranks round differently, so the first range is compared as a plain hand-off.
        await two.ask(PROMPT[:177], one.source, salt="plain")
        plain = two.ask(PROMPT, salt="plain")
        split = two.ask(PROMPT, ranges((one, 176)), salt="split")
        assert (await plain).prompt_tokens.local == (await split).prompt_tokens.pushed == 176
        assert split.tokens == plain.tokens
        assert cached_kv(two, "split", 288) == cached_kv(two, "plain", 288)
        assert (await one.ask(PROMPT, ranges((two, 176)))).prompt_tokens.pushed == 176


async def test_a_prompt_waits_for_a_split_only_until_that_is_late_even_if_its_peer_hangs(nodes):
    a, _, c = nodes
    a.stepping.clear()
    split = c.ask(PROMPT, ranges((a, 128)), targets=Targets(1.5, 0.1))
    await until(lambda: c.core.engine.ranges.holds_blocks)
    lapses = c.core.engine.ranges.claim(monotonic()).lapses
    await c.ask(prompt_of(40), targets=Targets(60, 0.1))
    assert monotonic() > lapses or lapses == inf  # It is late at once on a very slow machine.
    assert not split.tokens
    a.stepping.set()
    assert (await split).load_failures == 0
