"""Real nodes whose ranks hold whole experts and divide MLA's cache: one answer, from any home."""

import asyncio
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from msgspec.structs import replace

from engine.errors import StartupError
from protocol.wire import FromRanges, PromptRange
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.drafters import always_draft, with_a_latent_head_that_predicts
from tests.support.local_nodes import local_node

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(150)
WARM = {"temperature": 0.7, "logprobs": 0, "max_tokens": 12}
BY_EXPERTS = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "lean": True}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def nodes(tmp_path_factory):
    model, disk = tiny_model("deepseek_v32"), tmp_path_factory.mktemp("disk")
    options = BY_EXPERTS | {"max_model_len": 256, "kv_cache_tokens": 512, "disk_cache": disk}
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(
                local_node(name, model, pipeline_parallel_size=stages, **options)
            )
            for name, stages in {"a": 1, "b": 1, "staged": 2}.items()
        ]


@pytest.fixture
def place(monkeypatch):
    """Sends a node's next sequences to one home."""

    def place(node, home):
        monkeypatch.setattr(node.scheduler.cache, "best_homes", lambda *_: [home])

    return place


async def answer(node, prompt=PROMPT, source=None, **how):
    account = await (asked := node.ask(prompt, source, **WARM | how))
    assert not account.load_failures
    return asked.choices, account


async def test_a_crowd_that_overfills_both_homes_gets_the_answers_of_single_requests(nodes):
    node, prompts = nodes[0], [PROMPT[start : start + 40] for start in range(4)]
    how = {"max_tokens": 60, "choices": 2}
    crowd = await asyncio.gather(*(answer(node, prompt, **how) for prompt in prompts))
    assert node.count("preemptions")
    for prompt, (choices, _) in list(zip(prompts, crowd, strict=True))[-1:]:
        assert choices == (await answer(node, prompt, **how))[0]


@pytest.mark.parametrize("index", [0, 2], ids=["one stage", "two stages"])
async def test_a_prefix_in_another_home_is_copied_and_not_computed(nodes, place, index):
    node, salt = nodes[index], f"copy {index}"
    place(node, 0)
    expected, _ = await answer(node, salt=salt)
    place(node, 1)
    choices, account = await answer(node, salt=salt)
    assert choices == expected and account.prompt_tokens.local == 144
    assert node.count("loaded_tokens", source="local") >= 144


@pytest.mark.parametrize(("transfer", "homes"), [("push", (0, 1)), ("pull", (1, 0))])
async def test_a_hand_off_goes_from_home_to_home(nodes, place, transfer, homes):
    decode, _, prefill = nodes
    place(prefill, homes[0])
    place(decode, homes[1])
    choices, account = await answer(decode, source=replace(prefill.source, transfer=transfer))
    assert account.prompt_tokens.computed == 1 and choices == (await answer(prefill))[0]


async def test_what_one_home_has_stored_loads_into_any_other(nodes, place):
    place(nodes[0], 1)
    expected, _ = await answer(nodes[0], salt="disk")
    await nodes[0].empty_cache()
    place(nodes[1], 0)
    choices, account = await answer(nodes[1], salt="disk")
    assert choices == expected and account.prompt_tokens.offloaded == 144


async def test_a_split_prompt_passes_through_each_node_s_home(nodes, place):
    first, second, _ = nodes
    place(first, 1)
    place(second, 1)
    source = FromRanges(ranges=[PromptRange(first.source.id, first.source.url, 48)])
    choices, account = await answer(second, PROMPT[:70], source)
    assert account.prompt_tokens.pushed == 48
    assert choices == (await answer(first, PROMPT[:70]))[0]


def shadows_in(node, home, salt):
    """The bytes of the drafter's KV for the prompt's first eight blocks."""
    cache, rank = node.scheduler.cache, node.ranks._others[0].rank if home else node.ranks.first
    refs = cache.lacking(cache.open(PROMPT, salt), 0, 128)
    places = [cache.pool.find(ref.key, 0, home) // 2 for ref in refs]
    return rank._drafter.shadows._data[places].numpy().tobytes()


@pytest.mark.parametrize("drafter", ["head", "model"])
async def test_a_drafter_s_kv_follows_its_blocks_between_homes_and_nodes(
    drafter, place, tmp_path, monkeypatch
):
    always_draft(monkeypatch)
    model = with_a_latent_head_that_predicts(tmp_path)
    config = {"method": "mtp"} if drafter == "head" else {"model": str(model)}
    options = BY_EXPERTS | {"speculative_config": config | {"num_speculative_tokens": 2}}
    options |= {"cpu_cache": "8MiB"}
    prompt = PROMPT[:140]  # Its full blocks are whole runs, which is all that a tier keeps.
    monkeypatch.setattr("engine.tier_source._MOST_BORROWED", 4)
    async with local_node("a", model, **options) as a, local_node("b", model, **options) as b:
        results = []
        for node, home, source in [(a, 0, None), (a, 1, None), (b, 1, a.source), (b, 0, None)]:
            await b.empty_cache()  # The last finds the prompt only in the other home's host tier.
            place(node, home)
            choices, account = await answer(node, prompt, source, salt="s", max_tokens=20)
            drafts = account.speculation
            assert drafts.accepted > 0.6 * drafts.drafted > 5
            results.append((choices, shadows_in(node, home, "s")))
        assert a.count("draft_kv_tokens", source="computed") < 2 * len(prompt)
        assert b.count("draft_kv_tokens", source="peer") == len(prompt) - 1
        assert b.count("loaded_tokens", source="host") == 128
        assert b.count("draft_kv_tokens", source="host") == 128
    assert results == [results[0]] * 4


async def test_a_node_reports_all_homes_blocks_and_refuses_a_context_that_none_holds(nodes):
    assert nodes[0].core.info.kv_blocks == nodes[0].scheduler.cache.pool.size == 512 // 16
    options = BY_EXPERTS | {"max_model_len": 512, "kv_cache_tokens": 512}
    with pytest.raises(StartupError, match=r"one of 2 ranks.*--max-model-len 256 would fit"):
        async with local_node("small", tiny_model("deepseek_v32"), **options):
            pass
