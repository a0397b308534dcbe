"""What Qwen3-Next and Qwen3.5 have beyond the families' common tests."""

import pytest
import torch

from engine.errors import StartupError
from engine.models.families import read_config
from tests.support.checkpoints import tiny_model
from tests.support.runners import Bench, assert_close, errors, random_tokens, reference_logits

TOLERANCE = 0.05
TOKENS = random_tokens(80)
LINEAR, FULL = "linear_attention", "full_attention"
ODD_HEADS = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 10,
    "linear_conv_kernel_dim": 3,
}
VARIANTS = {
    "interleaved, all experts": ("qwen3_next", ODD_HEADS | {"num_experts_per_tok": 8}),
    "biases, no experts": ("qwen3_next", {"attention_bias": True, "num_experts": 0}),
    "last layer recurrent": (
        "qwen3_5",
        ODD_HEADS | {"layer_types": [FULL, LINEAR, LINEAR], "num_hidden_layers": 3},
    ),
    "wrapped, all experts": ("qwen3_5_moe", {"num_experts_per_tok": 8}),
}

# The entries of two published config.json files that shape the model.
_PUBLISHED = {
    "hidden_size": 2048,
    "head_dim": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 262_144,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "mlp_only_layers": [],
}
CODER_NEXT = _PUBLISHED | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "vocab_size": 151_936,
    "num_hidden_layers": 48,
    "intermediate_size": 5120,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "partial_rotary_factor": 0.25,
    "rope_scaling": None,
    "rope_theta": 5_000_000,
    "use_sliding_window": False,
}
QWEN3_5_35B = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "text_config": _PUBLISHED
    | {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "num_hidden_layers": 40,
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 10,
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "partial_rotary_factor": 0.25,
            "rope_theta": 10_000_000,
            "rope_type": "default",
        },
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_agrees_with_transformers_after_a_prompt_without_logits(variant):
    family, overrides = VARIANTS[variant]
    model = tiny_model(family, **overrides)
    bench = Bench(model)
    bench.run(bench.row(0, TOKENS[:9], logits=0))
    logits = [bench.run(bench.row(0, TOKENS[9:40], 9, logits=20))]
    logits += [bench.run(bench.row(0, TOKENS[at : at + 1], at)) for at in range(40, 80)]
    assert_close(torch.cat(logits), reference_logits(model, TOKENS)[20:], TOLERANCE)


def test_the_tolerance_would_not_hide_a_lost_state():
    bench = Bench(tiny_model("qwen3_5"))
    expected = bench.logits(TOKENS, chunk=40, sequence=1)[40:]
    bench.run(bench.row(0, TOKENS[:40]))
    bench.memory.data[bench.states[0]] = 0
    assert errors(bench.run(bench.row(0, TOKENS[40:], 40)), expected).min() > TOLERANCE


@pytest.mark.parametrize(("entries", "recurrent"), [(CODER_NEXT, 36), (QWEN3_5_35B, 30)])
def test_a_published_config_has_a_state_without_padding(entries, recurrent):
    config = read_config(entries)[0].normalise()
    assert config.delta.layers[:4] == (0, 1, 2, 4)
    assert (config.rotary, config.experts.shared_size, config.experts.normalize) == (64, 512, True)
    state, tails, matrices = config.delta.state(2), 3 * 8192, 32 * 128 * 128
    assert 2 * state.lines * state.line_bytes == recurrent * 4 * (tails + matrices)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"num_hidden_layers": 3}, "without a full_attention layer"),
        ({"linear_num_value_heads": 24}, "must divide linear_num_value_heads = 24"),
        ({"linear_num_key_heads": 1}, "multiple of num_key_value_heads = 2"),
        ({"layer_types": [FULL, "sliding_attention"] * 24}, "sliding_attention"),
        ({"layer_types": [LINEAR, FULL]}, "layer_types has 2 entries"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"hidden_act": "gelu_new"}, "hidden_act"),
    ],
)
def test_what_the_layers_cannot_compute_is_refused_by_name(entries, cause):
    with pytest.raises(StartupError, match=cause):
        read_config(CODER_NEXT | entries)[0].normalise()
