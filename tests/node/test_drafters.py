"""A draft model or a head on real nodes: the same tokens, and its KV handed off and stored."""

from contextlib import AsyncExitStack
from itertools import count

import pytest
import pytest_asyncio
import torch
from msgspec.structs import replace

from engine import draft_planner
from engine.ranks import draft_setup
from engine.speculation import speculator
from node import host_plan
from protocol.jobs import Grammar, Speculation
from protocol.wire import FromRanges, PromptRange
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.drafters import always_draft, twin, with_a_head_that_predicts
from tests.support.each_device import on_each_device
from tests.support.local_nodes import Asked, job_for, local_node, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(150)
HANDED_OFF = len(PROMPT) - 1
WARM = {"temperature": 0.7, "logprobs": 0, "max_tokens": 18}
HEAD = {"method": "mtp"}
WANTS_NEXT_TOKENS = speculator.Speculator.wants_next_tokens


@pytest.fixture(autouse=True)
def _always_draft(monkeypatch):
    always_draft(monkeypatch)


def ids_of(asked):
    return [[token.id for token in choice] for choice in asked.choices.values()]


class Fleet:
    def __init__(self, kind, nodes):
        self.is_head = kind == "head"
        self.nodes = nodes
        self.plain, self.p, self.d, self.wide = nodes

    async def ask(self, node, prompt=PROMPT, source=None, **how):
        """Checks the tokens. Returns the drafts, and the node's new draft KV by its source."""
        peer = source and source.id
        sources = ("computed", "peer", "host", "disk")
        before = [node.count("draft_kv_tokens", source=name) for name in sources]
        account = await (asked := node.ask(prompt, source, **WARM | how))
        after = [node.count("draft_kv_tokens", source=name) for name in sources]
        await (alone := self.plain.ask(prompt, **WARM | how | {"salt": None}))
        assert ids_of(asked) == ids_of(alone) and not account.load_failures
        # Several ranks round their sums differently, which shows in the logprobs.
        assert asked.choices == alone.choices or self.wide.source.id in (node.source.id, peer)
        self.text = prompt + asked.tokens
        gained = {name: b - a for name, a, b in zip(sources, before, after, strict=True) if b > a}
        return account.speculation, gained

    def are_right(self, drafts):
        """The head never sees the first token, so it misses now and then."""
        return drafts.drafted > 8 and drafts.accepted >= drafts.drafted * (
            0.7 if self.is_head else 1
        )


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["wider", "narrower", "head"])
async def started(request, tmp_path_factory):
    """A `wider` draft model's shadow takes two blocks, and a block holds two `narrower` ones.

    Each rank of `wide` has all of a draft model, and a share of the head.
    """
    folder = tmp_path_factory.mktemp("model")
    if request.param == "head":
        model, config = with_a_head_that_predicts(folder), HEAD
    else:
        models = [tiny_model(), twin(folder, kv_heads=4)]
        model, draft = models if request.param == "wider" else reversed(models)
        config = {"model": str(draft)}
    drafting = {
        "speculative_config": config | {"num_speculative_tokens": 3},
        "kv_cache_tokens": 4096,
    }
    disk = {"disk_cache": tmp_path_factory.mktemp("disk")}
    options = {
        "plain": {"speculation": False},
        "p": drafting | disk | {"max_num_batched_tokens": 37},
        "d": drafting | disk,
        "wide": drafting | {"tensor_parallel_size": 4 if request.param == "wider" else 2},
    }
    async with AsyncExitStack() as stack:
        nodes = [
            await stack.enter_async_context(local_node(name, model, lean=True, **own))
            for name, own in options.items()
        ]
        yield Fleet(request.param, nodes)


@pytest_asyncio.fixture(loop_scope="module")
async def fleet(started):
    yield started
    await until(lambda: all(node.holds_nothing for node in started.nodes))


async def test_drafts_are_drawn_as_the_tokens_are(fleet):
    for how in ({"temperature": 0}, {"choices": 3, "top_p": 0.9, "seed": 5}):
        drafts, _ = await fleet.ask(fleet.p, **how)
        assert fleet.are_right(drafts)


def shadows_of(node, tokens, salt):
    """Those of the full blocks that it has cached."""
    cache = node.scheduler.cache
    sequence, ends = cache.open(tokens, salt), range(16, len(tokens), 16)
    blocks = [cache.pool.find(cache.key_at(sequence, end), 0) for end in ends]
    return node.ranks.first._drafter.shadows._data[blocks].view(torch.bfloat16).float()


@pytest.mark.parametrize("transfer", ["push", "pull"])
async def test_a_decode_node_does_not_prefill_for_its_drafter(fleet, transfer):
    """Nor does the parallel size matter. What arrives is what it would have computed."""
    p, d, wide = fleet.p, fleet.d, fleet.wide
    pairs = [(p, d), (wide, d)] if transfer == "push" else [(p, d), (p, wide)]
    for number, (sender, receiver) in enumerate(pairs):
        source = replace(sender.source, transfer=transfer)
        drafts, kv = await fleet.ask(receiver, source=source, salt=f"{transfer} {number}")
        assert kv["peer"] == HANDED_OFF and kv["computed"] < 40 and fleet.are_right(drafts)
    sent, received = (shadows_of(node, PROMPT, f"{transfer} 0") for node in (p, d))
    assert torch.equal(sent, received) and sent.abs().amax(-1).all()


async def test_an_answer_leaves_the_entries_that_a_prompt_would(fleet, monkeypatch):
    """Whether its steps draft, overlap without drafts, or do one after the other."""
    choose, steps = speculator.choose_depths, count()

    def now_and_then(offers, *rest):
        depths = choose(offers, *rest)
        return depths if next(steps) // 6 % 2 else depths._replace(drafts=[0] * len(offers))

    monkeypatch.setattr(speculator, "choose_depths", now_and_then)
    monkeypatch.setattr(speculator.Speculator, "wants_next_tokens", WANTS_NEXT_TOKENS)
    drafts, _ = await fleet.ask(fleet.d, PROMPT[:30], salt="answer", max_tokens=60)
    text = fleet.text
    salts = {fleet.d: "answer", fleet.p: "prompt"}
    for node, salt in salts.items():  # A draft model may be behind by now.
        await node.ask([*text, 1, 2], salt=salt, max_tokens=1)
    assert drafts.accepted
    assert torch.equal(*(shadows_of(node, text, salt) for node, salt in salts.items()))


async def test_through_a_store_and_a_lease(fleet):
    stored = await fleet.p.node.prefill.store(job_for(PROMPT, salt="store"))
    drafts, kv = await fleet.ask(fleet.d, source=stored, salt="store")
    assert kv["disk"] == HANDED_OFF and fleet.are_right(drafts)

    job = replace(job_for(PROMPT, salt="lease"), kv_transfer_params={"do_remote_decode": True})
    await (own := Asked(fleet.p.node, job, None))
    source = fleet.wide.node.decode.redeem(own.served.kv_transfer_params)
    drafts, kv = await fleet.ask(fleet.wide, source=source, salt="lease")
    assert kv["peer"] == HANDED_OFF and fleet.are_right(drafts)


async def test_a_cache_hit_and_a_tier_bring_the_drafter_s_kv_too(fleet):
    await fleet.ask(fleet.d, salt="tier")
    turn = fleet.text + prompt_of(5)
    drafts, kv = await fleet.ask(fleet.d, turn, salt="tier")
    assert kv["computed"] < 90 and fleet.are_right(drafts)
    await fleet.d.empty_cache()
    drafts, kv = await fleet.ask(fleet.p, salt="tier")
    assert kv["disk"] == 128 + 16 * (fleet.p.core.engine.draft_loads._shadows.run_tokens == 16)
    assert fleet.are_right(drafts)


async def test_nodes_that_speculate_differently_hand_off_to_each_other(fleet, monkeypatch):
    before = fleet.p.count("draft_kv_tokens", source="computed")
    asked = fleet.plain.ask(PROMPT, fleet.p.source, **WARM)
    assert (await asked).prompt_tokens.pushed == HANDED_OFF
    assert fleet.is_head or fleet.p.count("draft_kv_tokens", source="computed") == before

    monkeypatch.setattr(draft_planner, "CATCH_UP_TOKENS", 50)
    drafts, kv = await fleet.ask(fleet.d, source=fleet.plain.source)
    assert asked.tokens == fleet.text[len(PROMPT) :] and set(kv) == {"computed"}
    assert fleet.are_right(drafts) != fleet.is_head and drafts.drafted


async def test_damage_costs_no_load_and_leaves_nothing_of_other_requests(
    fleet, monkeypatch, caplog
):
    rank, groups = fleet.d.ranks.first, 1 + fleet.d.core.engine.layout.state_blocks
    unpack = rank.cache.unpack

    def spoil(inbox, refs, slots):
        inbox.data[slots[0], 0, 0] ^= refs[0].group >= groups and refs[0].depth > 3
        return unpack(inbox, refs, slots)

    monkeypatch.setattr(rank.cache, "unpack", spoil)
    failures, results = fleet.d.count("draft_load_failures", source="peer"), []
    for left_behind in (0x3F, 0x42):
        await fleet.d.empty_cache()
        rank._drafter.shadows._data.fill_(left_behind)
        results.append(await fleet.ask(fleet.d, source=fleet.wide.source))
    (drafts, kv), again = results
    assert again == (drafts, kv) and kv["peer"] == 64
    assert fleet.is_head or fleet.are_right(drafts)
    assert fleet.d.count("draft_load_failures", source="peer") == failures + 2
    assert "The drafter's KV for 85 tokens did not load from the peer (corrupt" in caplog.text


@pytest.mark.parametrize("transfer", ["push", "pull"])
async def test_a_sender_gives_only_the_bundles_that_it_has(fleet, transfer):
    """It got the prompt from a node without a drafter, and has drafted nothing for it."""
    how = {"salt": transfer, "max_tokens": 1}
    await fleet.wide.ask(PROMPT, fleet.plain.source, **how)
    source = replace(fleet.wide.source, transfer=transfer, holds=128)
    failures = fleet.d.count("draft_load_failures", source="peer")
    if fleet.is_head:  # A recurrent state moves only from a snapshot, and this node has none.
        source = replace(source, holds=None)
    drafts, kv = await fleet.ask(fleet.d, source=source, salt=transfer)
    assert fleet.is_head or (fleet.are_right(drafts) and set(kv) == {"computed"})
    assert fleet.d.count("draft_load_failures", source="peer") == failures


async def test_no_entry_holds_a_token_of_another_request(fleet):
    """They part at the end of a block, where a head's entry has the next token in it."""
    await fleet.ask(fleet.p, PROMPT[:76], salt="parting")
    first = shadows_of(fleet.p, PROMPT[:65], "parting")
    await fleet.ask(fleet.p, [*PROMPT[:64], 1, *PROMPT[:11]], salt="parting")
    first[-1, :, :, -1] *= not fleet.is_head
    assert torch.equal(shadows_of(fleet.p, PROMPT[:65], "parting"), first)


async def test_a_drafter_stops_where_it_is_unsure(monkeypatch):
    """Both ranks must stop at the same draft. When cold, it is sure of nearly every one."""
    choose = speculator.choose_depths

    def at_even_odds(offers, *rest):
        return choose(offers, *rest)._replace(rate=0.3 / (offers[0].prices[0] + offers[0].per_pass))

    monkeypatch.setattr(speculator, "choose_depths", at_even_odds)
    options = {"speculative_config": {"model": str(tiny_model())}, "tensor_parallel_size": 2}
    async with local_node("node", lean=True, **options) as node:
        accounts = [await node.ask(PROMPT, temperature=t, max_tokens=30) for t in (2.0, 0.05)]
    unsure, sure = (account.speculation for account in accounts)
    assert unsure == Speculation(14, 14) and sure.accepted == sure.drafted > 20


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"kv_cache_dtype": "fp8", "kv_cache_tokens": 208}),
        ("deepseek_v32", {"tensor_parallel_size": 2, "kv_cache_tokens": 352}),
    ],
)
async def test_in_a_crowded_cache_under_every_kind_of_request(family, options):
    """With windows, or with a head on ranks that are replicas. Not all requests fit at once."""
    has_head = family == "deepseek_v32"
    model = tiny_model(family, head=has_head)
    options = options | {"model": model, "lean": True, "max_model_len": 96, "cpu_cache": "8MiB"}
    options |= {"speculative_config": HEAD if has_head else {"model": str(model)}}
    jobs = [
        {"choices": 2},
        {"prompt_logprobs": 0},
        {"grammar": Grammar("regex", "[a-z ]{200}")},
        {"output": [5, 6, 7], "repetition_penalty": 1.3},
        {},
        {},
    ]
    async with local_node("p", **options) as p, local_node("d", **options) as d:
        split = FromRanges([PromptRange(p.source.id, p.source.url, 32)], "push")
        sources = [p.source, None, replace(p.source, transfer="pull"), p.source, split, p.source]

        def ask_all(node, salt, sources):
            hows = [WARM | {"max_tokens": 24, "salt": salt} | job for job in jobs]
            return [node.ask(prompt_of(60, i), sources[i], **how) for i, how in enumerate(hows)]

        asked = ask_all(d, "drafted", sources)
        accounts = [await each for each in asked]
        p.core.engine.drafters = None
        for each, plain in zip(asked, ask_all(p, "plain", [None] * len(jobs)), strict=True):
            await plain
            assert each.choices == plain.choices
        assert sum(account.speculation.drafted for account in accounts) > 20
        assert d.count("draft_kv_tokens", source="peer")
        assert not d.count("draft_load_failures", source="peer")


async def test_another_drafter_is_no_obstacle():
    drafters = [{"model": str(tiny_model(name, seed=1))} for name in ("gemma3", "qwen2")]
    async with (
        local_node("one", lean=True, speculative_config=drafters[0]) as one,
        local_node("other", lean=True, speculative_config=drafters[1]) as other,
    ):
        await (alone := one.ask(PROMPT, **WARM))
        account = await (handed := other.ask(PROMPT, one.source, **WARM))
        assert handed.choices == alone.choices and account.prompt_tokens.pushed == HANDED_OFF
        assert account.speculation.drafted and not other.count("draft_kv_tokens", source="peer")


@on_each_device
@pytest.mark.parametrize("kind", ["model", "head"])
async def test_on_the_triton_kernels(monkeypatch, device, kind):
    options = {"kernels": "triton", "device": device, "batch_invariant": True, "max_num_seqs": 1}
    options |= {"max_num_batched_tokens": 6, "max_model_len": 32, "kv_cache_tokens": 256}
    if device == "cpu":  # the rank sizes its own memory, as it does on a GPU
        monkeypatch.setattr(host_plan, "plan_memory", lambda *_: None)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**32, 2**33))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(draft_setup, "_TRIALS", 1)
    small = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    if kind == "head":
        model = tiny_model("glm4_moe", head=True, first_k_dense_replace=2, **small)
    else:
        model = tiny_model(**small)
    config, how = HEAD if kind == "head" else {"model": str(model)}, WARM | {"max_tokens": 5}
    async with local_node("node", model, lean=True, speculative_config=config, **options) as node:
        account = await (asked := node.ask(PROMPT[:4], **how))
        node.core.engine.drafters = None
        assert (await (plain := node.ask(PROMPT[:4], **how))).speculation == Speculation()
    assert asked.choices == plain.choices and account.speculation.drafted
    assert kind == "head" or account.speculation.accepted == account.speculation.drafted
