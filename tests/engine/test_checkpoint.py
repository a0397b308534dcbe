import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_model import FAMILIES
from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from engine.models import families
from kv_cache.layout import LayerGroup
from tests.support.checkpoints import REAL_MODEL, tiny_model
from tests.support.runners import Bench, assert_close, random_tokens


@pytest.fixture
def copy_of(tmp_path):
    """A private copy of a model, with these entries of its config.json replaced."""

    def copy(model, **entries):
        folder = shutil.copytree(model, tmp_path / "model")
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | entries))
        return folder

    return copy


def layout_of(model):
    return Checkpoint.open(str(model)).layout(16)


def refusal(model):
    with pytest.raises(StartupError) as caught:
        Checkpoint.open(str(model))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_hub_id_and_a_copy_of_its_folder_are_the_same_model(copy_of):
    checkpoint = Checkpoint.open(REAL_MODEL)
    layout = checkpoint.layout(16)
    assert (checkpoint.vocab_size, checkpoint.max_model_len) == (49152, 8192)
    assert (layout.kv_heads, layout.planes, layout.width) == (3, 2, 64)
    assert layout.groups == (LayerGroup(tuple(range(30))),)
    assert layout_of(checkpoint.folder) == layout
    assert layout_of(copy_of(checkpoint.folder)) == layout
    # The file holds the tied weights once, in bf16.
    size = (checkpoint.folder / "model.safetensors").stat().st_size
    assert checkpoint.weight_bytes(1) == pytest.approx(size, rel=0.001)
    assert checkpoint.weight_bytes(1, "int8") == pytest.approx(size / 2, rel=0.01)
    assert checkpoint.weight_bytes(3) == pytest.approx(size, rel=0.01)


def test_other_weights_or_settings_make_another_layout():
    base = layout_of(tiny_model())
    reseeded, rotated = layout_of(tiny_model(seed=1)), layout_of(tiny_model(rope_theta=500.0))
    assert (reseeded.config == base.config, reseeded.weights == base.weights) == (True, False)
    assert (rotated.config == base.config, rotated.weights == base.weights) == (False, True)
    assert layout_of(tiny_model(eos_token_id=0, max_position_embeddings=99)) == base


def test_mla_caches_one_latent_vector_and_its_rope_part():
    layout = layout_of(tiny_model("deepseek_v3"))
    assert (layout.kv_heads, layout.planes, layout.width) == (1, 1, 64 + 16)


def test_every_family_has_a_tiny_model_for_the_tests_to_run():
    tested = {Checkpoint.open(str(tiny_model(family))).config.family for family in FAMILIES}
    assert tested == set(families.FAMILIES)


def test_a_hybrid_model_has_a_group_per_attention_type():
    assert layout_of(tiny_model("gemma3")).groups == (LayerGroup((1, 3)), LayerGroup((0, 2), 40))


def test_qwen2_never_has_a_bias_on_its_output_projection(copy_of):
    model, tokens = tiny_model("qwen2"), random_tokens(8)
    declared = copy_of(model, attention_bias=True)
    assert torch.equal(Bench(declared).logits(tokens), Bench(model).logits(tokens))


def test_yarn_stretches_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert Checkpoint.open(str(tiny_model("qwen2", rope_scaling=yarn))).max_model_len == 16384


def test_gemma_with_a_vision_tower_serves_its_language_model(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = json.loads((tiny_model("gemma3") / "config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 16}
    torch.manual_seed(0)
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    reference = Gemma3ForConditionalGeneration(config).float().eval()
    reference.save_pretrained(tmp_path)
    tokens = random_tokens(60)
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([tokens])).logits[0]
    assert_close(Bench(tmp_path).logits(tokens), expected, 0.04)


@pytest.mark.parametrize(
    ("family", "entries", "named"),
    [
        ("llama", {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"model_type": None}, "model_type"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ("llama", {"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rms_norm_eps": float("inf")}, "rms_norm_eps is not finite"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": float("nan")}}, "not finite"),
        ("deepseek_v3", {"routed_scaling_factor": float("nan")}, "routed_scaling_factor"),
        ("llama", {"hidden_act": "relu"}, "'relu'"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"head_dim": 15}, "head_dim"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 0}, "sliding_window"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 1e4}}, "per layer type"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
    ],
)
def test_what_is_not_built_is_refused_by_name_before_the_weights(family, entries, named, copy_of):
    folder = copy_of(tiny_model(family), **entries)
    (folder / "model.safetensors").unlink()
    assert named in refusal(folder).replace(str(folder), "")


def test_a_folder_without_a_readable_config_is_refused(tmp_path):
    assert "is not a folder" in refusal(tmp_path / "missing")
    assert "has no config.json" in refusal(tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "cannot read" in refusal(tmp_path)
    (tmp_path / "config.json").write_text("[]")
    assert "JSON object" in refusal(tmp_path)


def test_pickled_weights_are_refused(copy_of):
    folder = copy_of(tiny_model())
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "Only safetensors" in refusal(folder)


def test_a_truncated_or_missing_shard_is_named(copy_of):
    folder = copy_of(tiny_model(shards=3))
    shard = folder / "model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} is truncated" in refusal(folder)
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(folder)


@pytest.mark.parametrize(
    ("index", "named"),
    [({}, "no weight_map"), ({"weight_map": {"a": "../a.safetensors"}}, "not a file beside it")],
)
def test_a_bad_index_is_refused(index, named, copy_of):
    folder = copy_of(tiny_model(shards=3))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("replacement", "named"),
    [
        (None, "lack the tensor"),
        (torch.zeros(128, 64), "has shape [128, 64], but config.json implies [128, 128]"),
        (torch.zeros(128, 128, dtype=torch.int8), "is I8"),
    ],
)
def test_a_missing_misshapen_or_quantized_tensor_is_named(replacement, named, copy_of):
    file = copy_of(tiny_model("qwen3_moe")) / "model.safetensors"
    name = "model.layers.1.mlp.experts.7.down_proj.weight"
    tensors = load_file(tiny_model("qwen3_moe") / file.name) | {name: replacement}
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, file)
    message = refusal(file.parent)
    assert name in message
    assert named in message


@pytest.mark.parametrize(
    ("heads", "kv_heads", "sizes"),
    [(8, 2, [1, 2, 4, 8]), (9, 3, [1, 3, 9]), (12, 4, [1, 2, 4, 12])],
)
def test_parallel_sizes_are_those_that_give_each_query_head_its_kv_head(heads, kv_heads, sizes):
    model = tiny_model(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=16)
    checkpoint = Checkpoint.open(str(model))
    layout = checkpoint.layout(16)
    for ranks in range(14):
        if ranks not in sizes:
            with pytest.raises(StartupError, match=f"work: {', '.join(map(str, sizes))}$"):
                checkpoint.check_parallel(ranks)
            continue
        checkpoint.check_parallel(ranks)
        for head in range(heads):
            assert head * kv_heads // heads in layout.heads_of(head * ranks // heads, ranks)
