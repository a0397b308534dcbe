"""Every family against transformers in fp32, and against itself in other company."""

from functools import cache

import pytest
import torch

from benchmarks.random_model import FAMILIES
from engine.kernels.select import available_kernels
from tests.support.checkpoints import REAL_MODEL, tiny_model
from tests.support.runners import (
    NATIVE_KERNELS,
    Bench,
    assert_close,
    errors,
    mixed_schedule,
    random_tokens,
    reference_logits,
)

# The error of a token's logits, relative to their spread. It comes from bf16 KV and, on some
# kernel sets, bf16 activations. docs/models.md states these.
TOLERANCE = 0.05
REAL_TOLERANCE = 0.08  # over 30 layers
INT8_TOLERANCE = 0.15
TOKENS = random_tokens(100)  # well past the window of 40
ROUTED = ("qwen3_moe", "deepseek_v2", "deepseek_v3")

YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# With every expert chosen there are no ties to tip, so every token must be within the tolerance.
ALL_EXPERTS = {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
VARIANTS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "one layer": ("llama", {"num_hidden_layers": 1}),
    "odd sizes": ("llama", {"vocab_size": 301, "intermediate_size": 101, "head_dim": 20}),
    "multi-head": ("llama", {"num_key_value_heads": 8}),
    "biases": ("llama", {"attention_bias": True}),
    "fp16 files": ("llama", {"torch_dtype": "float16"}),
    "fp32 shards": ("llama", {"torch_dtype": "float32", "shards": 3}),
    "llama3 rope": ("llama", {"rope_scaling": LLAMA3}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "yarn, tuned": (
        "qwen3",
        {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_fast": 4, "truncate": False}},
    ),
    "no window": ("mistral", {"sliding_window": None}),
    "late window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "window switched off": ("qwen2", {"sliding_window": 24, "max_window_layers": 0}),
    "padded group, scaled full layers": (
        "gemma3",
        {
            "num_hidden_layers": 7,
            "sliding_window_pattern": 3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "some dense layers": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]} | ALL_EXPERTS,
    ),
    # With experts in the last layer only, a tipped tie moves no other token.
    "softmax routing": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "unnormalised routing": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "sigmoid routing": ("deepseek_v3", {"first_k_dense_replace": 2}),
    "grouped routing": (
        "deepseek_v2",
        {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1}
        | {"routed_scaling_factor": 2.0, "first_k_dense_replace": 2},
    ),
    "latent yarn": (
        "deepseek_v2",
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}} | ALL_EXPERTS,
    ),
    "latent halves, biases": (
        "deepseek_v3",
        {"rope_interleave": False, "attention_bias": True, "shards": 4} | ALL_EXPERTS,
    ),
}


@cache
def expected(model):
    return reference_logits(model, TOKENS)


@pytest.mark.parametrize("kernels", available_kernels())
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers(family, kernels):
    model = tiny_model(family)
    logits = mixed_schedule(Bench(model, kernels), TOKENS)
    assert_close(logits, expected(model), TOLERANCE, share=0.5 if family in ROUTED else 1.0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_config_feature_agrees_with_transformers(variant):
    family, overrides = VARIANTS[variant]
    model = tiny_model(family, **overrides)
    tokens = [token % 300 for token in TOKENS]
    reference = reference_logits(model, tokens)
    share = 0.9 if variant.endswith("routing") else 1.0
    for kernels in available_kernels():
        assert_close(Bench(model, kernels).logits(tokens, 37), reference, TOLERANCE, share)


def test_the_tolerance_would_not_hide_a_window_that_is_one_token_too_long():
    logits = Bench(tiny_model("mistral", sliding_window=41)).logits(TOKENS)
    measured = errors(logits, expected(tiny_model("mistral")))
    assert measured[:40].max() < TOLERANCE < measured[40:].median()


def test_the_real_model_agrees_with_transformers():
    from transformers import AutoTokenizer

    text = (
        "A relay passes a message on. The capital of France is Paris, and the capital of Italy is"
    )
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    tokens = tokenizer.encode(text)
    reference = reference_logits(REAL_MODEL, tokens)
    their_bf16 = errors(reference_logits(REAL_MODEL, tokens, torch.bfloat16), reference)
    for kernels in available_kernels():
        logits = Bench(REAL_MODEL, kernels, sequences=1).logits(tokens, chunk=len(tokens) - 1)
        assert_close(logits, reference, REAL_TOLERANCE)
        assert errors(logits, reference).mean() < their_bf16.mean()
        assert tokenizer.decode(logits[-1].argmax()) == " Rome"


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_stays_near_the_model(family):
    model = tiny_model(family)
    logits = Bench(model, quantization="int8").logits(TOKENS)
    assert errors(logits, expected(model)).median() < INT8_TOLERANCE
    assert not torch.equal(logits, Bench(model).logits(TOKENS))


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_kv_do_not_depend_on_batch_chunks_or_threads(family, quantization):
    assert NATIVE_KERNELS, "the native kernels are not built"
    for kernels in NATIVE_KERNELS:
        alone = Bench(tiny_model(family), kernels, quantization=quantization)
        logits = alone.logits(TOKENS)
        mixed = Bench(tiny_model(family), kernels, quantization=quantization, threads=2)
        assert torch.equal(mixed_schedule(mixed, TOKENS), logits), kernels
        assert torch.equal(mixed.kv(1), alone.kv(0)), kernels

        # As in a hand-off: the prompt without logits, then its last token.
        mixed.run(mixed.row(0, TOKENS[:-1], logits=0))
        assert torch.equal(mixed.run(mixed.row(0, TOKENS[-1:], start=99)), logits[-1:]), kernels


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_gives_varied_text_that_depends_on_its_kv(family):
    def continuation(damage):
        bench, tokens = Bench(tiny_model(family)), TOKENS[:32]
        bench.run(bench.row(0, tokens[:-1], logits=0))
        if damage:
            bench.memory.data[bench.tables[0][0][0]] = 0
        for _ in range(20):
            tokens.append(int(bench.run(bench.row(0, tokens[-1:], len(tokens) - 1)).argmax()))
        return tokens[32:]

    healthy = continuation(damage=False)
    assert len(set(healthy)) >= 10
    assert continuation(damage=True) != healthy
