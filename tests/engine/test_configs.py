"""config.json as publishers write it, with the published sizes, and as transformers saves it."""

import json
import shutil

import pytest
from msgspec import UNSET

from api.model.files import ModelFiles
from api.settings import ServiceSettings
from benchmarks.random_model import FAMILIES
from engine.errors import StartupError
from engine.models.families import read_config
from tests.support.checkpoints import tiny_model


def sizes(vocab, hidden, inner, layers, heads, kv_heads, positions):
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
    }


def yarn(factor, original, **more):
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": original} | more


def named(model_type, architecture):
    return {"model_type": model_type, "architectures": [architecture]}


GPT_OSS_20B = named("gpt_oss", "GptOssForCausalLM") | {
    **sizes(201_088, 2880, 2880, 24, 64, 8, 131_072),
    "head_dim": 64,
    "hidden_act": "silu",
    "attention_bias": True,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "experts_per_token": 4,
    "swiglu_limit": 7.0,
    "eos_token_id": 200_002,
    "rope_theta": 150_000,
    "rope_scaling": yarn(32.0, 4096, truncate=False),
    "quantization_config": {"quant_method": "mxfp4"},
}
GLM_47 = named("glm4_moe", "Glm4MoeForCausalLM") | {
    **sizes(151_552, 5120, 12_288, 92, 96, 8, 202_752),
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "rope_scaling": None,
    "first_k_dense_replace": 3,
    "n_routed_experts": 160,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
MINIMAX_M2 = named("minimax_m2", "MiniMaxM2ForCausalLM") | {
    **sizes(200_064, 3072, 1536, 62, 48, 8, 196_608),
    "auto_map": {"AutoConfig": "configuration_minimax_m2.MiniMaxM2Config"},
    "head_dim": 128,
    "rotary_dim": 64,
    "rope_theta": 5_000_000,
    "attn_type_list": [1] * 62,
    "qk_norm_type": "per_layer",
    "use_qk_norm": True,
    "use_routing_bias": True,
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "sliding_window": None,
    "num_local_experts": 256,
    "use_mtp": True,
}
MIXTRAL_8X22B = named("mixtral", "MixtralForCausalLM") | {
    **sizes(32_000, 6144, 16_384, 56, 48, 8, 65_536),
    "rope_theta": 1_000_000,
    "sliding_window": None,
}
KIMI_K2 = named("kimi_k2", "DeepseekV3ForCausalLM") | {
    **sizes(163_840, 7168, 18_432, 61, 64, 64, 131_072),
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "rope_theta": 50_000.0,
    "rope_scaling": yarn(32.0, 4096, beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
}
KIMI_K25 = named("kimi_k25", "KimiK25ForConditionalGeneration") | {
    "text_config": KIMI_K2
    | {
        "max_position_embeddings": 262_144,
        "rope_scaling": yarn(64.0, 4096, mscale=1.0, mscale_all_dim=1.0),
        "eos_token_id": 163_585,
        "top_k": 50,  # for sampling, not for experts
        "quantization_config": {"quant_method": "compressed-tensors"},
    },
    "vision_config": {"vt_hidden_size": 1152},
}
MINISTRAL_8B = sizes(131_072, 4096, 12_288, 36, 32, 8, 32_768) | {"rope_theta": 1e8}
MISTRAL3 = named("mistral3", "Mistral3ForConditionalGeneration")
MISTRAL_SMALL = sizes(131_072, 5120, 32_768, 40, 32, 8, 131_072) | {
    "model_type": "mistral",
    "head_dim": 128,
    "rope_theta": 1e9,
    "sliding_window": None,
}
MINISTRAL_3_3B = sizes(131_072, 3072, 9216, 26, 32, 8, 262_144) | {
    "model_type": "ministral3",
    "eos_token_id": 2,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "rope_parameters": yarn(16.0, 16_384, rope_type="yarn", rope_theta=1e6, mscale=1.0)
    | {"mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}


def settings(entries):
    return read_config(entries)[0].normalise()


def test_gpt_oss():
    config = settings(GPT_OSS_20B)
    assert (config.windows, config.activation) == ((128, None) * 12, "clamped_swiglu")
    assert (config.experts.count, config.experts.size, config.experts.top_k) == (32, 2880, 4)
    assert (config.ropes[0].truncate, config.ropes[1].rope_theta) == (False, 150_000)
    assert settings(GPT_OSS_20B | {"layer_types": None, "rope_scaling": None}) == config


def test_glm_rotates_half_of_each_head_and_only_some_models_have_norms():
    config = settings(GLM_47)
    assert (config.head_dim, config.rotary, config.qk_norm) == (128, 64, True)
    experts = config.experts
    assert (experts.layers, experts.count, experts.shared_size) == (tuple(range(3, 92)), 160, 1536)
    assert (experts.scoring, experts.normalize, experts.scale) == ("sigmoid", True, 2.5)
    assert settings(GLM_47 | {"use_qk_norm": False}).qk_norm is UNSET


def test_minimax_spells_partial_rope_in_three_ways():
    config = settings(MINIMAX_M2)
    assert (config.rotary, config.experts.size, config.experts.biased) == (64, 1536, True)
    factor = {"partial_rotary_factor": 0.5}
    assert settings(MINIMAX_M2 | factor) == config
    assert settings(MINIMAX_M2 | {"rotary_dim": None, "rope_parameters": factor}) == config
    assert settings(MINIMAX_M2 | {"rotary_dim": None}).rope_dim == 128


def test_mixtral():
    config = settings(MIXTRAL_8X22B)
    assert (config.windows, config.head_dim) == ((None,) * 56, 128)
    assert (config.experts.count, config.experts.size, config.experts.top_k) == (8, 16_384, 2)


@pytest.mark.parametrize(
    ("entries", "context", "scale"), [(KIMI_K2, 131_072, 0.13086), (KIMI_K25, 262_144, 0.14468)]
)
def test_kimi_has_deepseeks_layers(entries, context, scale):
    config = settings(entries)
    assert (config.family, config.head_dim, config.vocab_size) == ("kimi_k2", 576, 163_840)
    assert (config.experts.count, config.experts.groups, config.experts.top_k) == (384, 1, 8)
    assert config.scale == pytest.approx(scale, abs=1e-5)
    assert read_config(entries)[0].max_model_len() == context


@pytest.mark.parametrize(
    "names",
    [
        named("mistral", "MistralForCausalLM"),
        named("ministral", "MistralForCausalLM"),
        named("ministral", "MinistralForCausalLM"),
    ],
)
def test_ministrals_windows_are_layer_types_or_a_repeating_list(names):
    types = (["full_attention"] + ["sliding_attention"] * 3) * 9
    config = settings(MINISTRAL_8B | names | {"sliding_window": 32_768, "layer_types": types})
    assert config.windows == (None, 32_768, 32_768, 32_768) * 9
    assert settings(MINISTRAL_8B | names | {"sliding_window": list(config.windows[:4])}) == config


def test_mistral3_serves_the_language_model_that_it_names():
    small = settings(MISTRAL3 | {"text_config": MISTRAL_SMALL})
    assert (small.family, small.tied, small.windows) == ("mistral", False, (None,) * 40)
    assert small == settings(MISTRAL_SMALL)
    tiny = settings(MISTRAL3 | {"text_config": MINISTRAL_3_3B})
    assert (tiny.family, tiny.tied, tiny.windows) == ("ministral3", True, (None,) * 26)
    assert (tiny.ropes[0].llama_4_scaling_beta, tiny.ropes[0].amplitude) == (0.1, 1.0)
    assert tiny == settings(MINISTRAL_3_3B | named("ministral3", "Ministral3ForCausalLM"))


def test_the_language_models_entries_come_before_its_wrappers():
    outer = MISTRAL3 | {"tie_word_embeddings": True}
    assert settings(outer | {"text_config": MISTRAL_SMALL}).tied
    untied = MISTRAL_SMALL | {"tie_word_embeddings": False}
    assert not settings(outer | {"text_config": untied}).tied


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (GPT_OSS_20B | {"swiglu_limit": 10.0}, "swiglu_limit"),
        (GLM_47 | {"partial_rotary_factor": 0.0}, "partial_rotary_factor"),
        (GLM_47 | {"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        (GLM_47 | {"rope_parameters": {"partial_rotary_factor": "half"}}, "partial_rotary_factor"),
        (MINIMAX_M2 | {"rotary_dim": 63}, "63"),
        (MINIMAX_M2 | {"attn_type_list": [0, 1] * 31}, "attn_type_list"),
        (MINIMAX_M2 | {"qk_norm_type": "per_head"}, "qk_norm_type"),
        (MINIMAX_M2 | {"shared_intermediate_size": 1536}, "shared_intermediate_size"),
        (MISTRAL_SMALL | {"sliding_window": [512, 4096]}, "more than one size"),
        (MISTRAL_SMALL | {"sliding_window": []}, "sliding_window"),
        (MISTRAL3 | {"text_config": MISTRAL_SMALL | {"model_type": "mistral4"}}, "'mistral4'"),
        (MISTRAL3 | {"text_config": "text"}, "text_config"),
        (KIMI_K25 | {"architectures": ["KimiK25ForTokenClassification"]}, "TokenClassification"),
    ],
)
def test_what_is_not_built_is_refused_by_name(entries, cause):
    with pytest.raises(StartupError, match=cause):
        settings(entries)


@pytest.mark.parametrize(
    "entries", [GPT_OSS_20B, KIMI_K25, MISTRAL3 | {"text_config": MINISTRAL_3_3B}]
)
def test_the_proxy_reads_the_vocabulary_and_context_that_a_node_reads(entries, tmp_path):
    shutil.copy(tiny_model() / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(entries))
    files, spelled = ModelFiles.load(ServiceSettings(model=str(tmp_path))), read_config(entries)[0]
    assert (files.vocab_size, files.max_model_len) == (spelled.vocab_size, spelled.max_model_len())
    assert files.end_tokens == [entries.get("text_config", entries)["eos_token_id"]]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_older_and_the_current_spelling_are_the_same_model(family, scaled, tmp_path):
    from transformers import AutoConfig

    scaling = {"rope_type": "linear", "factor": 8} if family == "gemma3" else yarn(4, 1024)
    overrides = {"rope_theta": 5e4, "rope_scaling": scaling if scaled else None}
    if family.startswith("kimi"):  # transformers has no such type
        overrides["model_type"] = "deepseek_v3"
    older = FAMILIES[family](overrides).stored_config()
    (tmp_path / "config.json").write_text(json.dumps(older))
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    current = json.loads((tmp_path / "config.json").read_text())
    text = current.get("text_config", current)
    assert "rope_parameters" in text
    assert not {"rope_theta", "rope_scaling"} & set(text)
    assert settings(current) == settings(older)
