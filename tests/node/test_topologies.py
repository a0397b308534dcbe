"""Real nodes with different stages hand off and store KV, and give the tokens of one stage."""

from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from msgspec.structs import replace

from node.store_probe import probe_store
from protocol.wire import ProbeStore
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import job_for, local_node, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(150)
SAMPLED = {"temperature": 1.0, "logprobs": 0, "max_tokens": 6}
MODELS = {
    # Its sliding layers make a family of three groups, and the last of those has padding.
    "gemma3": {"num_hidden_layers": 7, "sliding_window_pattern": 3},
    "qwen3_5": {},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=MODELS)
async def nodes(request, tmp_path_factory):
    """By their number of stages. The last uses no NIXL, and its inbox is smaller than a state."""
    model = tiny_model(request.param, **MODELS[request.param])
    disk = tmp_path_factory.mktemp("disk")
    usual = {"lean": True, "disk_cache": disk, "max_num_batched_tokens": 64}
    options = {1: {}, 2: {"cpu_cache": "8MiB"}, 3: {"inbox_tokens": 64, "nixl_devices": "none"}}
    async with AsyncExitStack() as stack:
        yield {
            stages: await stack.enter_async_context(
                local_node(f"s{stages}", model, pipeline_parallel_size=stages, **usual | own)
            )
            for stages, own in options.items()
        }


async def served(node, source=None, **how):
    """The choices, and where the prompt's tokens came from."""
    asked = node.ask(PROMPT, source, **SAMPLED | how)
    counts = (account := await asked).prompt_tokens
    sources = {name: getattr(counts, name) for name in counts.__struct_fields__}
    sources["failures"] = account.load_failures
    return asked.choices, {name: count for name, count in sources.items() if count}


@pytest.mark.parametrize(
    ("sender", "receiver", "transfer"),
    [(2, 1, "push"), (1, 2, "push"), (3, 2, "push"), (2, 3, "pull"), (3, 1, "pull")],
)
async def test_a_hand_off_recomputes_nothing(nodes, sender, receiver, transfer):
    source = replace(nodes[sender].source, transfer=transfer)
    choices, sources = await served(nodes[receiver], source)
    assert sources == {f"{transfer}ed": len(PROMPT) - 1, "computed": 1}
    assert choices == (await served(nodes[1]))[0]


async def test_stages_keep_a_block_s_checksum_only_if_it_covers_no_other_block(nodes):
    """A family's blocks are evicted singly, and one that returns may be rounded differently."""
    await served(nodes[1], nodes[2].source, salt="sums")
    cache, layout = nodes[2].scheduler.cache, nodes[2].core.engine.layout
    key = cache.key_at(cache.open(PROMPT, "sums"), 144)
    for family in layout.families:
        kept = {bool(cache.pool.checksums(cache.pool.find(key, group))) for group in family}
        assert kept == {len(family) == 1}


async def test_a_lease_is_pulled_from_stages(nodes):
    _, source = nodes[3].lease(PROMPT, "leased")
    choices, sources = await served(nodes[2], source, salt="leased")
    assert sources == {"pulled": len(PROMPT) - 1, "computed": 1}
    assert choices == (await served(nodes[1]))[0]


async def test_stages_hand_off_through_a_store(nodes):
    stored = await nodes[2].node.prefill.store(job_for(PROMPT, salt="store"))
    choices, sources = await served(nodes[3], stored, salt="store")
    assert sources == {"offloaded": len(PROMPT) - 1, "computed": 1}
    assert choices == (await served(nodes[1]))[0]


@pytest.mark.parametrize(
    ("writer", "reader", "tier"), [(3, 1, "disk"), (1, 3, "disk"), (2, 2, "host")]
)
async def test_what_one_stored_is_a_hit_for_another(nodes, writer, reader, tier):
    salt = f"stored by {writer}"
    expected, _ = await served(nodes[writer], salt=salt)
    await nodes[writer].empty_cache()
    before = nodes[reader].count("loaded_tokens", source=tier) or 0
    choices, sources = await served(nodes[reader], salt=salt)
    loaded = nodes[reader].count("loaded_tokens", source=tier) - before
    assert loaded >= 128 and sources == {"offloaded": loaded, "computed": len(PROMPT) - loaded}
    assert choices == expected


async def test_a_stream_moves_from_stages_to_others(nodes):
    how = SAMPLED | {"max_tokens": 70, "salt": "move"}
    old = nodes[2].ask(PROMPT, **how)
    await until(lambda: len(old.tokens) >= 60)
    before = nodes[3].count("loaded_tokens", source="peer")
    source = replace(nodes[2].source, holds=192)
    await (moved := nodes[3].ask(PROMPT, source, output=old.tokens[:60], **how))
    await old
    assert nodes[3].count("loaded_tokens", source="peer") - before == 192
    assert moved.choices[0] == old.choices[0][60:]


async def test_a_probe_of_the_store_passes_between_stages(nodes):
    for stages, step in (2, "store"), (3, "load"), (1, "delete"):
        probed = await probe_store(nodes[stages].core, ProbeStore(id="", step=step, seed="seed"))
        assert (probed.cause, probed.detail) == (None, "")


async def test_a_damaged_entry_leaves_no_block_of_its_family_in_a_stage_s_cache(nodes, monkeypatch):
    """The blocks before it were verified, but a stage keeps some of its bytes in those."""
    node, layout = nodes[3], nodes[3].core.engine.layout
    expected, _ = await served(node, salt="damaged")
    await node.empty_cache()
    sequence = node.core.engine.open_sequence(PROMPT, "damaged")
    key = node.scheduler.cache.key_at(sequence, 128 if layout.state else 144)
    family = max([*layout.families, layout.state_groups], key=len)
    [entry] = node.core.settings.disk_cache.rglob(f"{key.hex()}-{family[-1]}-0-*")
    entry.write_bytes(entry.read_bytes()[:-1])
    kept, end_load = [], node.scheduler.cache.end_load

    def noting(sequence, tokens, refs, verified):
        kept.extend(refs[:verified])
        return end_load(sequence, tokens, refs, verified)

    monkeypatch.setattr(node.scheduler.cache, "end_load", noting)
    choices, sources = await served(node, salt="damaged")
    assert kept and len(family) > 1
    assert not [ref for ref in kept if ref.key == key and ref.group in family]
    assert (choices, sources["failures"]) == (expected, 1)


async def test_homes_in_stages_hand_off_and_find_each_other_s_host_tiers():
    model, usual = tiny_model("deepseek_v3"), {"lean": True, "enable_expert_parallel": True}
    usual |= {"tensor_parallel_size": 2}
    async with (
        local_node("plain", model, **usual) as plain,
        local_node("staged", model, pipeline_parallel_size=2, cpu_cache="8MiB", **usual) as staged,
    ):
        expected, _ = await served(plain)

        def use_home(node, home):
            node.scheduler.cache.best_homes = lambda *_: [home]

        for transfer, home in ("push", 0), ("pull", 1):
            for sender, receiver in (plain, staged), (staged, plain):
                use_home(sender, 1 - home)
                use_home(receiver, home)
                source = replace(sender.source, transfer=transfer)
                assert await served(receiver, source) == (
                    expected,
                    {f"{transfer}ed": 149, "computed": 1},
                )
        for stored_in, home in (0, 1), (1, 1):
            use_home(staged, stored_in)
            await served(staged, salt=(salt := f"home {stored_in}"))
            await staged.empty_cache()
            use_home(staged, home)
            assert await served(staged, salt=salt) == (expected, {"offloaded": 144, "computed": 6})
