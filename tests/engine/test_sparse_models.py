"""What the generic tests of families cannot tell about sparse attention."""

import pytest
import torch

from benchmarks.random_model import FAMILIES
from engine.errors import StartupError
from engine.models.families import read_config
from tests.support.checkpoints import tiny_model
from tests.support.runners import Bench, errors, random_tokens, reference_logits

TOKENS, TOP_K = random_tokens(100), 32
DENSE = {"first_k_dense_replace": 9}  # so that only the top-k has ties to tip


def shared_layers(**entries):
    config = FAMILIES["glm_moe_dsa"].CONFIG | {"indexer_types": None, "num_hidden_layers": 8}
    return read_config(config | entries)[0].normalise().indexer.shared


@pytest.mark.parametrize(
    ("family", "layers"), [("deepseek_v32", {"num_hidden_layers": 1}), ("glm_moe_dsa", {})]
)
def test_past_top_k_the_logits_are_transformers_and_no_other_choice_s(family, layers):
    model = tiny_model(family, **DENSE | layers)
    expected = reference_logits(model, TOKENS)
    measured = errors(Bench(model).logits(TOKENS, 37), expected)
    assert measured[:TOP_K].max() < 0.05
    assert measured[TOP_K:].quantile(0.7) < 0.05, measured
    for other in [{"index_topk": 100}, {"indexer_rope_interleave": family == "deepseek_v32"}]:
        logits = Bench(tiny_model(family, **DENSE | layers | other)).logits(TOKENS)
        assert errors(logits, expected)[TOP_K:].median() > 0.15


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_a_prompt_that_wants_few_logits_gives_the_same_ones_and_the_same_blocks(family):
    bench = Bench(tiny_model(family))
    bench.memory.data[:] = 0xFF
    whole = bench.logits(TOKENS[:96])
    bench.memory.data[bench.tables[1]] = 0
    bench.run(bench.row(1, TOKENS[:50], logits=0))
    assert torch.equal(bench.run(bench.row(1, TOKENS[50:96], 50, logits=2)), whole[-2:])
    assert torch.equal(bench.kv(1)[:, :6], bench.kv(0)[:, :6])


def test_every_spelling_of_shared_layers_is_read():
    expected = (3, 4, 5, 7)  # as GLM-5.2 begins
    kinds = ["shared" if layer in expected else "full" for layer in range(8)]
    assert shared_layers(indexer_types=kinds, index_topk_freq=2) == expected
    assert shared_layers(index_topk_pattern="FFFSSSFS") == expected
    assert shared_layers(index_topk_freq=4, index_skip_topk_offset=3) == expected
    assert shared_layers() == ()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"index_topk_pattern": "SFFFFFFF"}, "the first layer has no earlier one"),
        ({"index_topk_pattern": "FFFFFFFX"}, "index_topk_pattern"),
        ({"indexer_types": ["full"]}, "indexer_types has 1 entries, not 8"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types has 1 entries, not 8"),
        ({"index_head_dim": 8}, "index_head_dim = 8 has no room"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_an_indexer_that_cannot_work_is_refused(entries, message):
    with pytest.raises(StartupError, match=message):
        shared_layers(**entries)
