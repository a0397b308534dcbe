"""A recurrent state between real nodes and their tiers, with the same tokens and logprobs."""

from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from msgspec.structs import replace

from protocol.wire import FromRanges, PromptRange
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import Asked, job_for, local_node, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(150)
SAMPLED = {"temperature": 1.0, "logprobs": 0, "max_tokens": 6}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def started(tmp_path_factory):
    """The nodes cut prompts differently. With one KV head, the ranks of `wide` are replicas."""
    model = tiny_model("qwen3_5", num_key_value_heads=1)
    disk = {"disk_cache": tmp_path_factory.mktemp("disk")}
    options = {
        "plain": {},
        "p": disk | {"max_num_batched_tokens": 37},
        "d": disk | {"max_num_batched_tokens": 64},
        "wide": {"tensor_parallel_size": 2, "cpu_cache": "8MiB", "inbox_tokens": 64},
    }
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(local_node(name, model, lean=True, **own))
            for name, own in options.items()
        ]


@pytest_asyncio.fixture(loop_scope="module")
async def nodes(started):
    yield started
    for node in started:
        node.stepping.set()
    await until(lambda: all(node.holds_nothing for node in started))


async def served(node, prompt, source=None, **how):
    """The choices, and where the prompt's tokens came from."""
    asked = node.ask(prompt, source, **SAMPLED | how)
    counts = (account := await asked).prompt_tokens
    sources = {name: getattr(counts, name) for name in counts.__struct_fields__}
    sources["failures"] = account.load_failures
    return asked.choices, {name: count for name, count in sources.items() if count}


async def alone(node, prompt, **how):
    return (await served(node, prompt, **how))[0]


def blocks_received(node):
    return node.count("transfer_bytes", direction="received") / node.core.bytes_of(1)


@pytest.mark.parametrize(("transfer", "origin"), [("push", "pushed"), ("pull", "pulled")])
@pytest.mark.parametrize("length", [2, 49, 500])
async def test_a_hand_off_moves_one_state_however_long_the_prompt(nodes, transfer, origin, length):
    (plain, p, d, _), prompt = nodes, prompt_of(length)
    before = blocks_received(d)
    choices, sources = await served(d, prompt, replace(p.source, transfer=transfer), choices=3)
    assert sources == {origin: length - 1, "computed": 1}
    assert choices == await alone(plain, prompt, choices=3)
    assert blocks_received(d) - before == -(-(length - 1) // 16) + d.core.engine.layout.state_blocks


async def test_a_state_is_handed_off_through_a_store(nodes):
    plain, p, d, _ = nodes
    stored = await p.node.prefill.store(job_for(PROMPT, salt="store"))
    choices, sources = await served(d, PROMPT, stored, salt="store")
    assert (choices, sources) == (await alone(plain, PROMPT), {"offloaded": 149, "computed": 1})


async def test_a_leased_state_stays_as_it_was_while_its_own_job_goes_on(nodes):
    plain, p, d, _ = nodes
    job = job_for(PROMPT, salt="lease", **SAMPLED)
    job = replace(job, kv_transfer_params={"do_remote_decode": True})
    await (own := Asked(p.node, job, None))
    source = d.node.decode.redeem(own.served.kv_transfer_params)
    choices, sources = await served(d, PROMPT, source, salt="lease")
    assert (choices, sources) == (await alone(plain, PROMPT), {"pulled": 149, "computed": 1})
    assert own.choices == choices


async def test_the_last_answer_goes_back_to_the_prefill_node_with_its_state(nodes):
    plain, _, d, _ = nodes
    first, _ = await served(d, PROMPT, plain.source, salt="chat", max_tokens=60)
    turn = [*PROMPT, *(token.id for token in first[0]), *prompt_of(40)]
    before = plain.count("computed_tokens", phase="prompt")
    choices, sources = await served(d, turn, plain.source, salt="chat")
    assert sources == {"local": 192, "pushed": 57, "computed": 1}
    assert plain.count("computed_tokens", phase="prompt") - before == 57
    assert choices == await alone(plain, turn)


async def test_kv_that_is_cached_without_a_snapshot_is_not_sent_again(nodes):
    plain, p, _, _ = nodes
    await served(plain, PROMPT, p.source, salt="rewritten")
    turn, before = PROMPT[:-4] + prompt_of(40), blocks_received(plain)
    choices, sources = await served(plain, turn, p.source, salt="rewritten")
    assert (choices, sources) == (await alone(p, turn), {"pushed": 185, "computed": 1})
    assert blocks_received(plain) - before == 3 + p.core.engine.layout.state_blocks


async def test_a_stream_moves_from_its_last_snapshot_while_it_runs_on(nodes):
    plain, p, _, _ = nodes
    how = SAMPLED | {"max_tokens": 120, "salt": "move"}
    old = plain.ask(PROMPT, **how)
    await until(lambda: len(old.tokens) >= 60)
    moved = p.ask(PROMPT, replace(plain.source, holds=208), output=old.tokens[:60], **how)
    before = p.count("loaded_tokens", source="peer")
    await moved
    await old
    assert p.count("loaded_tokens", source="peer") - before == 192
    assert moved.choices[0] == old.choices[0][60:]


async def test_a_state_that_is_damaged_on_its_way_is_computed_again(nodes, monkeypatch, caplog):
    plain, p, _, _ = nodes
    cache, inbox = plain.ranks.first.cache, plain.ranks.first.inbox
    unpack = cache.unpack

    def spoil(_, refs, slots):
        inbox.data[slots[-1], 0, 0] ^= refs[-1].group > 0
        return unpack(inbox, refs, slots)

    monkeypatch.setattr(cache, "unpack", spoil)
    choices, sources = await served(plain, PROMPT, p.source)
    assert (choices, sources) == (await alone(p, PROMPT), {"computed": 150, "failures": 1})
    assert "KV for 149 tokens did not load" in caplog.text and "recurrent state" in caplog.text


@pytest.mark.parametrize(
    ("harm", "sources"),
    [
        (lambda entry: None, {"offloaded": 288, "computed": 12}),
        (lambda entry: entry.unlink(), {"offloaded": 128, "computed": 172}),
        (
            lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
            {"computed": 300, "failures": 1},
        ),
    ],
    ids=["whole", "missing", "damaged"],
)
async def test_a_tier_gives_its_last_whole_snapshot(nodes, request, harm, sources):
    (plain, p, d, _), salt, prompt = nodes, request.node.name, prompt_of(300)
    await served(p, prompt, salt=salt)
    await p.empty_cache()
    cache = p.scheduler.cache
    ref = cache.state_at(cache.open(prompt, salt), 288)[0]
    [entry] = p.core.settings.disk_cache.glob(f"*/{ref.key.hex()}-{ref.group}-*")
    harm(entry)
    assert await served(d, prompt, salt=salt) == (await alone(plain, prompt), sources)


async def test_a_system_prompt_in_a_tier_gets_a_snapshot_at_its_second_use(nodes):
    plain, p, _, _ = nodes
    loaded = []
    for seed in range(3):
        prompt = prompt_of(100) + prompt_of(40, seed)
        choices, sources = await served(p, prompt, salt="system")
        assert choices == await alone(plain, prompt)
        loaded.append(sources.get("offloaded", 0))
        await p.empty_cache()
    assert loaded[1] < loaded[2] == 96


async def test_replicas_get_a_state_from_a_tier_and_through_an_inbox_smaller_than_it(nodes):
    (plain, _, _, wide), prompt = nodes, prompt_of(129)
    assert wide.node.decode.inbox.size < wide.core.engine.layout.state_blocks
    expected = await alone(wide, prompt + prompt_of(10), salt="wide")
    await served(plain, prompt, wide.source, salt="wide")
    await wide.empty_cache()
    choices, sources = await served(wide, prompt + prompt_of(10), salt="wide")
    assert (choices, sources) == (expected, {"offloaded": 128, "computed": 11})

    await wide.empty_cache()
    host = wide.ranks.first._tiers._host
    host.drop(list(host._slot_of))
    source = replace(plain.source, holds=128)
    choices, sources = await served(wide, prompt + prompt_of(10), source, salt="wide")
    assert (choices, sources) == (expected, {"pulled": 128, "computed": 11})


async def test_a_scored_prompt_is_computed_whole_in_spite_of_its_snapshots(nodes):
    plain, p, _, _ = nodes
    await served(p, PROMPT, salt="scored")
    asked = [node.ask(PROMPT, salt="scored", prompt_logprobs=0, **SAMPLED) for node in (plain, p)]
    for each in asked:
        assert (await each).prompt_tokens.computed == 150
    assert len(asked[0].scores) == 149 and asked[0].scores == asked[1].scores


async def test_a_request_that_ends_inside_a_step_leaves_only_true_snapshots(nodes):
    plain, p, _, _ = nodes
    prompt = prompt_of(60)
    expected = await alone(p, prompt, max_tokens=5)
    stop = expected[0][-1].id  # It comes with 64 tokens computed, and the next row is queued.
    await served(plain, prompt, salt="stop", max_tokens=30, stop_token_ids=[stop])
    turn = [*prompt, *(token.id for token in expected[0]), *prompt_of(9)]
    choices, sources = await served(plain, turn, salt="stop")
    assert (choices, sources["local"]) == (await alone(p, turn), 64)


async def test_such_a_prompt_is_not_split(nodes, caplog):
    plain, p, d, _ = nodes
    assert not d.core.info.computes_ranges
    split = FromRanges(ranges=[PromptRange(p.source.id, p.source.url, 64)])
    choices, sources = await served(d, PROMPT, split)
    assert (choices, sources) == (await alone(plain, PROMPT), {"computed": 150, "failures": 1})
    assert "cannot be split" in caplog.text


async def test_a_reset_drops_snapshots_too_and_a_running_answer_goes_on(nodes):
    plain, *_ = nodes
    expected = await alone(plain, PROMPT, max_tokens=80)
    asked = plain.ask(PROMPT, salt="reset", **SAMPLED | {"max_tokens": 80})
    await until(lambda: asked.tokens)
    plain.core.engine.forget_cached()
    assert not plain.scheduler.cache.states.snapshots
    await asked
    assert asked.choices == expected
    assert (await served(plain, PROMPT, salt="reset"))[1] == {"computed": len(PROMPT)}
