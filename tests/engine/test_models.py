"""Every family against transformers in fp32, and against itself in other company."""

import json
import shutil
from functools import cache
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_model import FAMILIES
from engine.kernels.select import available_kernels
from tests.support.checkpoints import REAL_MODEL, tiny_model
from tests.support.runners import (
    NATIVE_KERNELS,
    Bench,
    assert_close,
    errors,
    makes_choices,
    mixed_schedule,
    random_tokens,
    reference_logits,
)

# The error of a token's logits, relative to their spread. It comes from bf16 KV and, on some
# kernel sets, bf16 activations. docs/models.md states these.
TOLERANCE = 0.05
REAL_TOLERANCE = 0.08  # over 30 layers
INT8_TOLERANCE = 0.15
TOKENS = random_tokens(100, vocab_size=301)  # well past each window and top-k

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
    "mixtral's window and routing": ("mixtral", {"num_hidden_layers": 1, "sliding_window": 24}),
    "minimax routing": ("minimax_m2", {"num_hidden_layers": 1}),
    "biased routing": ("gpt_oss", {"num_hidden_layers": 1}),
    "sinks in both kinds of layer": ("gpt_oss", {"num_experts_per_tok": 8}),
    "glm without norms, grouped routing": (
        "glm4_moe",
        {"use_qk_norm": False, "n_group": 4, "topk_group": 2},
    ),
}


def variant_model(name):
    family, overrides = VARIANTS[name]
    return tiny_model(family, **overrides)


@cache
def expected(model, dtype=torch.float32):
    return reference_logits(model, TOKENS, dtype)


class Computed(NamedTuple):
    logits: torch.Tensor
    kv: torch.Tensor
    state: torch.Tensor
    bench: Bench


@cache
def alone(model, kernels, quantization):
    """All tokens in one row, on one thread. Loading costs more than this, so tests share it."""
    bench = Bench(model, kernels, quantization=quantization)
    return Computed(bench.logits(TOKENS), bench.kv(0), bench.state(0), bench)


@pytest.fixture(scope="module", autouse=True)
def release_the_benches():
    yield
    alone.cache_clear()


@pytest.mark.parametrize("kernels", available_kernels())
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers(family, kernels):
    model = tiny_model(family)
    logits = alone(model, kernels, None).logits
    if kernels == "torch":  # the other sets give the same bits in any chunks, as is tested below
        logits = alone(model, kernels, None).bench.logits(TOKENS, chunk=33, sequence=1)
    assert_close(logits, expected(model), TOLERANCE, share=0.5 if makes_choices(model) else 1.0)


def shortfall(logits, reference):
    """Per token: how far the greedy choice lies below the best, by the reference's logits."""
    return reference.amax(-1) - reference.gather(-1, logits.argmax(-1, keepdim=True))[:, 0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_nearer_to_fp32_than_transformers_own_bf16(family):
    model = tiny_model(family)
    reference, theirs = expected(model), expected(model, torch.bfloat16)
    for kernels in NATIVE_KERNELS:
        ours = alone(model, kernels, None).logits
        assert errors(ours, reference).median() < errors(theirs, reference).median(), kernels
        # A few tipped ties decide the largest shortfalls, on either side.
        allowed = shortfall(theirs, reference).quantile(0.9) + 0.1
        assert shortfall(ours, reference).quantile(0.9) <= allowed, kernels


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_config_feature_agrees_with_transformers(variant):
    model = variant_model(variant)
    share = 0.9 if variant.endswith("routing") else 1.0
    for kernels in available_kernels():
        assert_close(Bench(model, kernels).logits(TOKENS, 37), expected(model), TOLERANCE, share)


def test_the_tolerance_would_not_hide_a_window_that_is_one_token_too_long():
    logits = Bench(tiny_model("mistral", sliding_window=41)).logits(TOKENS)
    measured = errors(logits, expected(tiny_model("mistral")))
    assert measured[:40].max() < TOLERANCE < measured[40:].median()


@pytest.mark.parametrize(
    ("variant", "tensor", "neutral"),
    [
        ("biased routing", "sinks", -1e4),
        ("biased routing", "router.bias", 0),
        ("biased routing", "gate_up_proj_bias", 0),
        ("biased routing", "down_proj_bias", 0),
        ("minimax routing", "e_score_correction_bias", 0),
        ("minimax routing", "k_norm.weight", 1),
    ],
)
def test_the_tolerance_would_not_hide_a_dropped_tensor(variant, tensor, neutral, tmp_path):
    model = variant_model(variant)
    shutil.copy(model / "config.json", tmp_path)
    tensors = load_file(model / "model.safetensors")
    dropped = {k: torch.full_like(v, neutral) for k, v in tensors.items() if k.endswith(tensor)}
    save_file(tensors | dropped, tmp_path / "model.safetensors")
    assert errors(Bench(tmp_path).logits(TOKENS), expected(model)).quantile(0.9) > TOLERANCE


@pytest.mark.parametrize(
    ("family", "setting", "other"),
    [
        ("gpt_oss", "swiglu_limit", 100.0),
        ("glm4_moe", "partial_rotary_factor", 1.0),
        ("minimax_m2", "rotary_dim", 32),
        ("mistral3", "llama_4_scaling_beta", 0.0),
    ],
)
def test_the_tolerance_would_not_hide_an_ignored_setting(family, setting, other, tmp_path):
    model = tiny_model(family)
    config = json.loads(
        (model / "config.json").read_text(),
        object_hook=lambda entries: entries | ({setting: other} if setting in entries else {}),
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(model / "model.safetensors", tmp_path)
    logits = alone(model, NATIVE_KERNELS[0], None).logits
    assert errors(logits, reference_logits(tmp_path, TOKENS)).median() > TOLERANCE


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
    model, kernels = tiny_model(family), NATIVE_KERNELS[0]
    logits = alone(model, kernels, "int8").logits
    assert errors(logits, expected(model)).median() < INT8_TOLERANCE
    assert not torch.equal(logits, alone(model, kernels, None).logits)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_kv_do_not_depend_on_batch_chunks_or_threads(family, quantization):
    assert NATIVE_KERNELS, "the native kernels are not built"
    model = tiny_model(family)
    # int8 changes only the products, and these two families have every kind of product.
    every_set = not quantization or family in ("deepseek_v3", "gpt_oss")
    for kernels in NATIVE_KERNELS if every_set else NATIVE_KERNELS[:1]:
        one = alone(model, kernels, quantization)
        mixed = Bench(model, kernels, quantization=quantization, threads=2)
        assert torch.equal(mixed_schedule(mixed, TOKENS), one.logits), kernels
        assert torch.equal(mixed.kv(1), one.kv), kernels
        assert torch.equal(mixed.state(1), one.state), kernels

        # As in a hand-off: the prompt without logits, then its last token.
        mixed.run(mixed.row(0, TOKENS[:-1], logits=0))
        last = mixed.run(mixed.row(0, TOKENS[-1:], start=99))
        assert torch.equal(last, one.logits[-1:]), kernels


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_gives_varied_text_that_depends_on_its_kv(family):
    bench = alone(tiny_model(family), NATIVE_KERNELS[0], None).bench

    def continuation(damage):
        tokens = TOKENS[:32]
        bench.run(bench.row(0, tokens[:-1], logits=0))
        if damage:
            bench.memory.data[bench.tables[0][0][0]] = 0
        for _ in range(20):
            tokens.append(int(bench.run(bench.row(0, tokens[-1:], len(tokens) - 1)).argmax()))
        return tokens[32:]

    healthy = continuation(damage=False)
    assert len(set(healthy)) >= 10
    assert continuation(damage=True) != healthy
