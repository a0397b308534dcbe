"""Real nodes of several stages answer as a node of one stage does."""

import asyncio
import logging

import pytest

from engine.ranks import group
from engine.ranks.pipe import RankLost
from engine.sampling.device_sampler import DeviceSampler
from engine.sampling.sampler import Sampler
from node import startup
from protocol.jobs import Grammar
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import RankThread, local_node

OPTIONS = {"lean": True, "max_num_batched_tokens": 32}
SAMPLED = {"temperature": 1.0, "logprobs": 2, "max_tokens": 6}
LOOPING = {"max_tokens": 40, "logit_bias": {7: 100.0}, "logprobs": 0}


async def answers(node, *extra):
    """Requests of many kinds at once, so that their steps overlap."""
    asked = [
        node.ask(prompt_of(150), **SAMPLED),
        node.ask(prompt_of(41), choices=3, **SAMPLED),
        node.ask(prompt_of(70), prompt_logprobs=1, presence_penalty=1.0, **SAMPLED),
        node.ask([7] * 20, **LOOPING),
        *(node.ask(prompt_of(9), **SAMPLED | how) for how in extra),
    ]
    accounts = await asyncio.gather(*asked)
    assert accounts[3].speculation.accepted > 0
    return [(each.choices, each.scores) for each in asked]


@pytest.mark.parametrize(
    ("family", "stages", "size", "extra"),
    [
        ("gemma3", 2, 1, [{"grammar": Grammar("regex", "[a-f]{40}")}]),
        ("qwen3_next", 3, 1, []),
        ("deepseek_v3", 2, 2, []),
    ],
)
async def test_tokens_and_logprobs_are_those_of_one_stage(family, stages, size, extra):
    model, options = tiny_model(family), OPTIONS | {"tensor_parallel_size": size}
    options |= {"enable_expert_parallel": size > 1}
    async with (
        local_node("one", model, **options) as one,
        local_node("several", model, pipeline_parallel_size=stages, **options) as several,
    ):
        assert await answers(several, *extra) == await answers(one, *extra)
        info = several.core.info
        assert info.pipeline_parallel_size == stages and not info.computes_ranges


@pytest.mark.parametrize(("family", "sampler"), [("gemma3", Sampler), ("llama", DeviceSampler)])
async def test_preemptions_and_aborts_change_no_other_answer(monkeypatch, family, sampler):
    """The node must also hold no block at its end, which `local_node` checks."""
    model, long = tiny_model(family, num_hidden_layers=6), SAMPLED | {"max_tokens": 50}
    jobs = [
        long | {"repetition_penalty": 1.5},
        long | {"choices": 3},
        long | {"grammar": Grammar("regex", "[a-f]{30}")},
        long | {"prompt_logprobs": 1},
        LOOPING | {"choices": 2},
    ]

    async def run(**options):
        async with local_node("node", model, max_model_len=128, **OPTIONS | options) as node:
            stream, prompt = node.ask(prompt_of(9), **long), node.ask(prompt_of(100), choices=2)
            asked = [node.ask(prompt_of(30 + index), **how) for index, how in enumerate(jobs)]
            stream.on_token = lambda *_: (stream.running.close(), prompt.running.close())
            await asyncio.gather(*asked)
            return [(each.choices, each.scores) for each in asked], node.count("preemptions")

    monkeypatch.setattr(startup, "Sampler", sampler)
    expected, _ = await run()
    found, preemptions = await run(pipeline_parallel_size=3, kv_cache_tokens=160)
    assert found == expected and preemptions > 0


async def test_a_step_that_fails_because_a_rank_has_died_is_blamed_on_that_rank(monkeypatch):
    failed = asyncio.Event()

    async def step():
        failed.set()
        raise RuntimeError("Connection closed by peer")

    async def listen(rank):
        await failed.wait()
        await asyncio.sleep(0.01)
        raise RankLost("rank 1 died")

    monkeypatch.setattr(RankThread, "listen", listen)
    monkeypatch.setattr(group, "BEAT_SECONDS", 60)
    async with local_node("staged", pipeline_parallel_size=2, **OPTIONS) as node:
        with pytest.raises(RankLost, match="rank 1 died"):
            await node.ranks.while_whole(step())


async def test_a_node_with_stages_says_that_it_runs_no_draft_model(caplog):
    config = {"speculative_config": {"model": str(tiny_model())}, "pipeline_parallel_size": 2}
    with caplog.at_level(logging.WARNING):
        async with local_node("staged", **OPTIONS | config) as node:
            assert node.core.info.drafter is None
            assert (await node.ask([7] * 20, **LOOPING)).speculation.accepted > 0
    assert "runs no draft model or head" in caplog.text
