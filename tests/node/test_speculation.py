"""Real nodes give the same tokens and logprobs with drafts as without them."""

import pytest

from engine import step_output
from engine.sampling.device_sampler import DeviceSampler
from engine.sampling.sampler import Sampler
from engine.speculation import depth, speculator
from engine.speculation.drafter import Draft
from engine.speculation.lookup import LookUp
from node import startup
from protocol.jobs import Grammar, Speculation
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import local_node

PROMPT = prompt_of(45)
HOT = {"temperature": 1.0, "seed": 3}
USUAL = {"max_tokens": 30, "logprobs": 2, "salt": "shared"}
JOBS = [
    {},
    HOT | {"top_p": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 1.0},
    HOT | {"stop_token_ids": list(range(0, 512, 8)), "min_tokens": 7, "logit_bias": {8: 4.0}},
    HOT | {"choices": 3, "top_k": 20, "presence_penalty": 0.5},
    HOT | {"grammar": Grammar("regex", "[a-f]{3} is forced, [a-f]{4} too")},
    HOT | {"allowed_token_ids": [5, 6, 7], "bad_words": [[5, 6]]},
    HOT | {"output": [5, 6, 7], "frequency_penalty": 2.0},
]


@pytest.fixture(autouse=True)
def drafts_always_pay(monkeypatch):
    """What a node has learned of its speed depends on the machine, and a test must not."""
    for module in (depth, speculator):
        monkeypatch.setattr(module, "MARGIN", 1e-6)


def guess(monkeypatch, texts):
    """Have the look-up propose how one of these texts goes on, with every sixth token wrong."""

    def propose(drafter, tokens, most, least_chance):
        text = next(text for text in texts if text[: len(tokens)] == tokens)
        following = list(enumerate(text))[len(tokens) :][: min(most, 4)]
        return Draft([t ^ (at % 6 == 0) for at, t in following], [0.9] * len(following))

    monkeypatch.setattr(LookUp, "propose", propose)


async def answers(local, jobs, source=None):
    """Each job's choices, each whole text, and the jobs' drafts."""
    asked = [local.ask(PROMPT[at:], source, **USUAL | how) for at, how in enumerate(jobs)]
    drafts = [(await each).speculation for each in asked]
    texts = [
        each.running.job.prompt + choice.output + [token.id for token in each.choices[choice.index]]
        for each in asked
        for choice in each.running.job.choices
    ]
    return [each.choices for each in asked], texts, drafts


@pytest.mark.parametrize("sampler", [Sampler, DeviceSampler])
async def test_under_every_kind_of_sampling(monkeypatch, sampler):
    monkeypatch.setattr(startup, "Sampler", sampler)
    async with local_node("plain", lean=True, speculation=False) as local:
        wanted, texts, drafts = await answers(local, JOBS)
    assert set(drafts) == {Speculation()}
    assert wanted[2][0][-1].finish == "stop" and len(wanted[2][0]) > 7
    guess(monkeypatch, texts)
    async with local_node("drafting", lean=True) as local:
        found, _, drafts = await answers(local, JOBS)
        assert found == wanted
        assert all(0 < each.accepted < each.drafted for each in drafts)
        counts = [
            sum(local.count(name, drafter=drafter) for drafter in ("ngram", "grammar"))
            for name in ("drafted_tokens", "accepted_tokens")
        ]
        assert Speculation(*counts) == sum(drafts, Speculation())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"kv_cache_dtype": "fp8"}),
        ("deepseek_v32", {}),
        ("qwen3_next", {"tensor_parallel_size": 2}),
    ],
)
async def test_only_accepted_kv_and_states_are_cached_and_sent(monkeypatch, family, options):
    options, jobs = options | {"model": tiny_model(family), "lean": True}, [HOT]
    async with local_node("plain", speculation=False, **options) as plain:
        wanted, [text], _ = await answers(plain, jobs)
        await (next_turn := plain.ask([*text, 1], **USUAL | {"max_tokens": 2}))
        await plain.empty_cache()
        guess(monkeypatch, [text])
        async with local_node("drafting", **options) as drafting:
            found, _, [drafts] = await answers(drafting, jobs, plain.source)
            assert found == wanted and 0 < drafts.accepted < drafts.drafted
            await plain.empty_cache()
            again = plain.ask([*text, 1], drafting.source, **USUAL | {"max_tokens": 2})
            assert (await again).prompt_tokens.pushed == len(text)
            assert again.served.cached_tokens == 64 and again.choices == next_turn.choices


async def test_by_default_a_request_s_own_text_and_its_grammar_give_drafts(monkeypatch):
    monkeypatch.setattr(step_output, "_MASKS_SHARE", 1000)
    repeating = {"logit_bias": {7: 100.0}}
    forced = {"grammar": Grammar("regex", "[ab]every one of these is forced")}
    async with local_node("node", lean=True) as local:
        await answers(local, [repeating, forced])
        assert local.count("accepted_tokens", drafter="ngram") > 20
        assert local.count("accepted_tokens", drafter="grammar") > 3
