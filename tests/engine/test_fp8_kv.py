"""`--kv-cache-dtype fp8`, from the option to a hand-off."""

import pytest
import torch
from msgspec.structs import replace

from engine.checkpoint import Checkpoint
from engine.settings import EngineSettings
from protocol.wire import disagreement
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import local_node
from tests.support.runners import (
    Bench,
    compute_in_two_ranges,
    errors,
    mixed_schedule,
    random_tokens,
)

TOKENS = random_tokens(100)
FAMILIES = ("llama", "gemma3", "deepseek_v3", "deepseek_v32")


def test_vllm_s_two_spellings_are_one_layout():
    dtypes = [EngineSettings(kv_cache_dtype=name).kv_dtype for name in ("auto", "fp8", "fp8_e4m3")]
    assert dtypes == ["bfloat16", "fp8", "fp8"]


@pytest.mark.parametrize(
    ("shape", "bf16", "fp8"),
    [
        ({"width": 128}, 256, 132),
        ({"width": 576, "planes": 1}, 1152, 584),
        ({"width": 576, "planes": 1, "index_width": 128}, 1408, 716),
    ],
)
def test_a_row_of_a_real_model_takes_about_half(shape, bf16, fp8):
    layout = replace(Checkpoint.open(str(tiny_model())).shape(16), **shape)
    assert (layout.row_bytes, replace(layout, kv_dtype="fp8").row_bytes) == (bf16, fp8)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_stay_near_and_do_not_depend_on_batch_or_chunks(family):
    bench = Bench(tiny_model(family), kv_dtype="fp8", threads=2)
    logits = bench.logits(TOKENS)
    assert 0 < errors(logits, Bench(tiny_model(family)).logits(TOKENS)).median() < 0.2
    assert torch.equal(mixed_schedule(bench, TOKENS), logits)
    assert torch.equal(bench.kv(1), bench.kv(0))


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v32"])
def test_parcels_carry_the_scales_and_the_index(family):
    bench, tokens = Bench(tiny_model(family), sequences=12, kv_dtype="fp8"), random_tokens(128)
    bench.run(bench.row(0, tokens, logits=0))
    compute_in_two_ranges(bench, tokens, cut=80, chunk=23)
    assert bench.kv(0).any() and torch.equal(bench.kv(2), bench.kv(0))


async def test_nodes_hand_off_fp8_and_an_index_but_not_to_a_node_with_bf16():
    model, fp8 = tiny_model("glm_moe_dsa"), {"kv_cache_dtype": "fp8"}
    async with local_node("p", model, **fp8) as sender, local_node("d", model, **fp8) as receiver:
        await (alone := sender.ask(TOKENS, max_tokens=12))
        for transfer in ("push", "pull"):
            source = replace(sender.source, transfer=transfer)
            account = await (handed := receiver.ask(TOKENS, source, max_tokens=12))
            assert (account.prompt_tokens.computed, handed.tokens) == (1, alone.tokens)
        assert not sender.core.info.computes_ranges  # its layers share a choice of tokens

        async with local_node("other", model) as other:
            account = await other.ask(TOKENS, sender.source)
            assert (account.load_failures, account.prompt_tokens.computed) == (1, len(TOKENS))
            reason = disagreement(other.core.info, sender.core.info)
            assert reason == "kv_dtype is fp8 on p but bfloat16 on other"
