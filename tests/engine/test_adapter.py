"""An adapter's model is compared with a checkpoint that the test merges whole, by the formula."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from engine.models import merging
from planner.model import read_model
from tests.support.adapters import load_tensors, save_tensors, write_adapter
from tests.support.checkpoints import tiny_model
from tests.support.runners import Bench, random_tokens

LINEAR = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down", "q_b", "kv_b")]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Q = "model.layers.0.self_attn.q_proj"


def weights_of(base):
    weights = load_file(base / "model.safetensors")
    weights.setdefault(HEAD, weights[EMBEDDING])
    return {name: weight.double() for name, weight in weights.items()}


def merged_weights(base, adapter, scale=lambda module: 2):
    weights = weights_of(base)
    own = {name: tensor.double() for name, tensor in load_tensors(adapter).items()}
    weights |= {name: tensor for name, tensor in own.items() if name in weights}
    for module in {name.partition(".lora_")[0] for name in own if ".lora_" in name}:
        if module == "model.embed_tokens":
            update = (own[f"{module}.lora_embedding_B"] @ own[f"{module}.lora_embedding_A"]).T
        else:
            update = own[f"{module}.lora_B.weight"] @ own[f"{module}.lora_A.weight"]
        weight = weights[f"{module}.weight"] + scale(module) * update
        if (length := own.get(f"{module}.lora_magnitude_vector")) is not None:
            weight = length[:, None] * torch.nn.functional.normalize(weight)
        if (bias := own.get(f"{module}.lora_B.bias")) is not None:
            weights[f"{module}.bias"] = weights[f"{module}.bias"] + scale(module) * bias
        weights[f"{module}.weight"] = weight
    return weights


def assert_loads(model, weights, ranks=(1, 2, 4)):
    """Every slice that any rank takes at these parallel sizes has exactly these weights."""
    checkpoint, parts = Checkpoint.open(str(model)), []
    checkpoint.tensors.check = parts.append
    for size in ranks:
        checkpoint.weight_bytes(size)
    assert {part.name for part in parts} | {HEAD} == set(weights) - {"mtp.norm.weight"}
    with checkpoint.tensors.mapped() as view:
        for part in set(parts):
            expected = weights[part.name]
            for dimension, cut in enumerate((part.rows, part.columns)):
                expected = expected.narrow(dimension, cut.start, len(cut)) if cut else expected
            expected = expected.T if part.transposed else expected
            dtype = torch.bfloat16 if expected.dim() == 2 else torch.float32
            assert torch.equal(view(part).to(dtype), expected.to(dtype)), part


def refusal(model):
    with pytest.raises(StartupError) as caught:
        Checkpoint.open(str(model))
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(model), "")


@pytest.mark.parametrize(
    "family", ["gemma3", "qwen2", "qwen3_moe", "qwen3_next", "deepseek_v2", "deepseek_v3"]
)
def test_every_kind_of_layer_takes_a_lora_at_every_parallel_size(family, tmp_path):
    base = tiny_model(family)
    delta = ["in_proj_qkvz", "in_proj_ba", "out_proj"]
    write_adapter(tmp_path, base, [*LINEAR, *delta, "gate", "embed_tokens", "lm_head"])
    assert_loads(tmp_path, merged_weights(base, tmp_path), ranks=(1, 4))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"use_rslora": True}, lambda module: 8 / 4**0.5),
        ({"rank_pattern": {"v_proj": 16}}, lambda module: 0.5 if "v_proj" in module else 2),
        (
            # The first pattern that matches wins, and only whole parts of a name match.
            {"alpha_pattern": {"proj": 1, r"^model\.layers\.0\..*": 4, "layers.0.mlp.up_proj": 9}},
            lambda module: 1 if ".0." in module else 2,
        ),
        ({"use_dora": True}, lambda module: 2),
        ({"whole": ["norm", "input_layernorm", "v_proj", "lm_head"]}, lambda module: 2),
        ({"targets": ["k_proj", "o_proj"], "lora_bias": True}, lambda module: 2),
        ({"whole": ["embed_tokens", "lm_head"], "vocab_size": 519}, lambda module: 2),
    ],
    ids=["rslora", "rank_pattern", "alpha_pattern", "dora", "whole", "lora_bias", "resized"],
)
def test_each_setting_is_merged_as_peft_defines_it(settings, scale, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_PIECE", 3000)  # so that these small matrices come in pieces too
    base = tiny_model(attention_bias=True)
    write_adapter(tmp_path, base, **{"targets": LINEAR} | settings)
    assert_loads(tmp_path, merged_weights(base, tmp_path, scale))


@pytest.mark.parametrize(
    ("family", "quantization"), [("llama", None), ("llama", "int8"), ("gpt_oss", None)]
)
def test_beside_its_base_an_adapter_gives_the_logits_of_the_merged_model(
    family, quantization, tmp_path
):
    base, tokens = tiny_model(family), random_tokens(20)
    both, merged = (shutil.copytree(base, tmp_path / name) for name in ("both", "merged"))
    write_adapter(both, base, LINEAR, base_model_name_or_path="/where/it/was/trained")
    weights = {name: weight.bfloat16() for name, weight in merged_weights(base, both).items()}
    save_file(weights, merged / "model.safetensors")
    ours, expected, plain = (
        Bench(model, quantization=quantization).logits(tokens) for model in (both, merged, base)
    )
    assert torch.equal(ours, expected)
    assert not torch.allclose(ours, plain, atol=0.5)


@pytest.mark.parametrize(
    "change", [{"targets": ["embed_tokens"]}, {"targets": ["lm_head"]}, {"whole": ["embed_tokens"]}]
)
def test_of_a_tied_embedding_and_head_only_the_adapted_one_changes(change, tmp_path):
    base = tiny_model(tie_word_embeddings=True)
    write_adapter(tmp_path, base, **change)
    assert not Checkpoint.open(str(tmp_path)).config.tied
    assert_loads(tmp_path, merged_weights(base, tmp_path))


def test_a_resized_embedding_and_its_trained_tokens_reach_a_tied_head(tmp_path):
    base, ids = tiny_model(tie_word_embeddings=True), [515, 3, 300]
    write_adapter(tmp_path, base, trainable_token_indices=ids)
    resized, rows = torch.rand(520, 128), torch.rand(3, 128)
    prefix = "model.embed_tokens.token_adapter"
    saved = {f"{prefix}.base_layer.weight": resized, f"{prefix}.trainable_tokens_delta": rows}
    save_tensors(tmp_path, saved)
    resized[ids] = rows
    assert_loads(tmp_path, weights_of(base) | {EMBEDDING: resized, HEAD: resized})
    assert read_model(str(tmp_path))[1] == Checkpoint.open(str(tmp_path)).config  # `kvrelay plan`


def test_a_lora_on_fused_experts_is_dealt_out_to_each_expert(tmp_path):
    base = tiny_model("qwen3_moe", moe_intermediate_size=48)
    settings = {"target_parameters": ["down_proj", "gate_up_proj"]}
    settings |= {"rank_pattern": {r".*\.gate_up_proj": 8}}
    write_adapter(tmp_path, base, **settings)
    experts, weights, tensors = "model.layers.1.mlp.experts", weights_of(base), {}
    for wrapper, rank, outputs, inputs, parts in [
        (".base_layer", 8, 96, 128, ["gate", "up"]),
        ("", 4, 128, 48, ["down"]),
    ]:
        a, b = torch.randn(8, rank, inputs), torch.randn(outputs, rank, 8)
        tensors[f"{experts}{wrapper}.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"{experts}{wrapper}.lora_B.weight"] = b.flatten(1)
        for expert in range(8):
            update = 8 / rank * b[:, :, expert].double() @ a[expert].double()
            for part, own in zip(parts, update.chunk(len(parts)), strict=True):
                weights[f"{experts}.{expert}.{part}_proj.weight"] += own
    save_tensors(tmp_path, tensors)
    assert_loads(tmp_path, weights)

    write_adapter(tmp_path, base, peft_version="0.18.1", **settings)  # it saved them transposed
    save_tensors(tmp_path, tensors)
    assert "peft 0.19 and later" in refusal(tmp_path)

    write_adapter(tmp_path, tiny_model("gpt_oss"), **settings)  # its gates and ups alternate
    save_tensors(tmp_path, tensors)
    assert "gpt-oss's experts is not supported" in refusal(tmp_path)


def test_beside_a_vision_tower_only_the_language_models_tensors_count(tmp_path):
    base = tiny_model("gemma3")
    write_adapter(tmp_path, base, alpha_pattern={"language_model.layers.0.*": 4})
    expected = merged_weights(base, tmp_path, lambda module: 1 if ".0." in module else 2)
    own = load_tensors(tmp_path)
    own = {name.replace("model.", "model.language_model."): own[name] for name in own}
    save_tensors(tmp_path, own | {"model.vision_tower.q_proj.lora_A.weight": torch.ones(4, 8)})
    assert_loads(tmp_path, expected, ranks=[1])


def test_the_root_of_the_keys_names_the_adapter_and_is_unchanged_without_one(tmp_path):
    def root(folder):
        return Checkpoint.open(str(folder)).layout(16).weights

    base = tiny_model()
    file = hashlib.sha256((base / "model.safetensors").read_bytes()).hexdigest()
    assert root(base) == hashlib.sha256(file.encode()).hexdigest()
    others = [{}, {"seed": 1}, {"lora_alpha": 9}, {"use_rslora": True}]
    others += [
        {"alpha_pattern": {"q_proj": 1}},
        {"base_model_name_or_path": str(tiny_model(seed=1))},
    ]
    roots = [root(write_adapter(tmp_path / "alone", base, **settings)) for settings in others]
    assert len({root(base), *roots}) == 1 + len(others)
    beside = shutil.copytree(base, tmp_path / "beside")
    assert root(write_adapter(beside, base, base_model_name_or_path="other/name")) == roots[0]


def test_a_trainers_config_beside_an_adapter_does_not_make_it_a_base(tmp_path):
    write_adapter(tmp_path, tiny_model())
    (tmp_path / "config.json").write_text('{"quantization_config": {"load_in_4bit": true}}')
    assert Checkpoint.open(str(tmp_path)).config == Checkpoint.open(str(tiny_model())).config


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"a_future_variant": {"on": True}}, "a_future_variant"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"r": 0}, "$.r"),
        ({"r": 8}, "has shape [4, 128], but the base model with adapter_config.json implies [8,"),
        ({"alpha_pattern": {"*_proj": 2}}, "'*_proj'"),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "Name its base model"),
        (
            {"base_model_name_or_path": "/gone"},
            "base_model_name_or_path, but /gone is not a folder",
        ),
    ],
)
def test_a_setting_that_is_not_merged_is_refused_by_name(settings, named, tmp_path):
    path = write_adapter(tmp_path, tiny_model()) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        ("model.layers.2.self_attn.q_proj.lora_A.weight", torch.ones(4, 128), "nothing in the"),
        ("score.weight", torch.ones(2, 128), "nothing in the model takes"),
        (f"{Q}.lora_B.bias", torch.ones(128), "nothing in the model takes"),
        (f"{Q}.lora_magnitude_vector", torch.ones(128), "nothing in the model takes"),
        (f"{Q}.lora_diag", torch.ones(4), "nothing in the model takes"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", torch.ones(4, 128), "other half"),
        (f"{Q}.lora_B.weight", torch.ones(64, 4), "has shape [64, 4]"),
        (f"{Q}.lora_B.weight", torch.ones(128, 4).fill_diagonal_(torch.nan), "holds NaN"),
    ],
)
def test_a_tensor_that_is_left_over_or_unfit_is_refused_by_name(name, tensor, named, tmp_path):
    write_adapter(tmp_path, tiny_model())
    save_tensors(tmp_path, load_tensors(tmp_path) | {name: tensor})
    message = refusal(tmp_path)
    assert name in message
    assert named in message


def test_an_incomplete_adapter_is_never_served_as_its_base(tmp_path):
    folder = write_adapter(shutil.copytree(tiny_model(), tmp_path / "both"), tiny_model())
    assert "an adapter too" in refusal(write_adapter(tmp_path / "stacked", folder))
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "truncated" in refusal(folder)
    save_tensors(folder, {})
    assert "holds no tensor" in refusal(folder)
    weights.rename(folder / "adapter_model.bin")
    assert "Only safetensors" in refusal(folder)
    (folder / "adapter_config.json").unlink()
    assert "no adapter_config.json" in refusal(folder)
