"""The families that pass the Triton kernels something that no other family does."""

import pytest

from tests.support.devices import TINY, Rig
from tests.support.runners import assert_close, random_tokens

TOKENS = random_tokens(14, vocab_size=256)
ONE_LAYER = TINY["llama"] | {"num_hidden_layers": 1, "head_dim": 32}
EXPERTS = {"intermediate_size": 48, "num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt_oss": {"sliding_window": 10},  # sinks, and biased and clamped experts
    "minimax_m2": {"rotary_dim": 16},  # q, k and v lie in three tensors
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_and_a_decode_step_give_the_reference_s_logits(device, family):
    entries = ONE_LAYER | EXPERTS | FAMILIES[family] | {"model_type": family}
    rig, reference = Rig(entries, device), Rig(entries, None)
    for tokens, start in ((TOKENS[:13], 0), (TOKENS[13:], 13)):
        logits, expected = (each.run(each.row(0, tokens, start)) for each in (rig, reference))
        assert_close(logits.cpu(), expected, 0.03)
