"""Other formats are refused before the weights are needed, and malformed tensors are named."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.quantize import FORMATS
from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from tests.support.adapters import write_adapter
from tests.support.checkpoints import tiny_model
from tests.support.format_writers import edit_config
from tests.support.quantized import quantized_model
from tests.support.runners import Bench

DOWN = "model.layers.1.mlp.down_proj"


def refusal(model, action=Checkpoint.open):
    with pytest.raises(StartupError) as caught:
        action(str(model))
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(model), "")


def small_files(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def folder(tmp_path):
    return small_files(tiny_model(), tmp_path / "model")


def compressed(weights=None, **entries):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32} | (weights or {})
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": groups} | entries


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes'"),
        ({"load_in_8bit": True}, "'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'modelopt NVFP4'"),
        ({"quant_method": "quark"}, "'quark'"),
        ({"bits": 4}, "no quant_method"),
        ("awq", "not an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "multiples of 16"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "bits": 8}, "bits = 8"),
        ({"quant_method": "awq", "group_size": 0}, "group_size = 0"),
        ({"quant_method": "gptq"}, "`bits`"),
        ({"quant_method": "gptq", "bits": 3}, "bits = 3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 2}}}, "bits = 2"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, "pattern '('"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "marlin"),
        (compressed(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed({"type": "float", "strategy": "tensor_group"}), "tensor_group"),
        (compressed({"num_bits": 3}), "num_bits = 3"),
        (compressed({"type": "codebook"}), "codebook"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed(ignore=["re:["]), "pattern '['"),
    ],
)
def test_another_format_is_refused_by_name_before_the_weights(config, named, folder):
    edit_config(folder, quantization_config=config)
    assert named in refusal(folder)


def test_a_format_is_found_wherever_its_tool_describes_it(folder):
    edit_config(folder, text_config={"quantization_config": {"quant_method": "hqq"}})
    assert "'hqq'" in refusal(folder)
    edit_config(folder, text_config=None)
    (folder / "quantize_config.json").write_text("{}")
    assert "quantize_config.json" in refusal(folder)
    edit_config(folder, quantization={"group_size": 64, "bits": 4})
    assert "MLX" in refusal(folder)
    (folder / "hf_quant_config.json").write_text("{}")
    assert "ModelOpt" in refusal(folder)


@pytest.mark.parametrize("action", [Checkpoint.open, Checkpoint.preview])
def test_gguf_is_refused_however_it_is_named(action, folder):
    (folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (folder, folder / "model-Q4_K_M.gguf", "owner/name:Q4_K_M", "owner/name:UD-IQ1_S"):
        assert "GGUF is not supported" in refusal(model, action)
    (folder / "config.json").unlink()
    assert "only GGUF" in refusal(folder, action)


def test_an_adapter_on_a_quantized_base_is_refused_before_the_weights(tmp_path):
    base = small_files(quantized_model("awq"), tmp_path / "base")
    adapter = write_adapter(tmp_path / "a", tiny_model(), base_model_name_or_path=str(base))
    assert "cannot be merged into weights quantized as awq" in refusal(adapter)


def altered(model, folder, changes):
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    for name, change in changes.items():
        if (changed := change(tensors.pop(name, None))) is not None:
            tensors[name] = changed.contiguous()
    save_file(tensors, folder / "model.safetensors")
    return folder


def with_code(weights, code):
    weights.view(torch.uint8)[-1, -1] = code
    return weights


@pytest.mark.parametrize(
    ("format", "last", "change", "named"),
    [
        ("fp8", "weight_scale_inv", lambda t: None, "weight is F8_E4M3"),
        (
            "fp8",
            "weight_scale_inv",
            lambda t: t.T,
            "has shape [2, 1], but config.json implies [1, 2]",
        ),
        ("fp8", "weight", lambda t: t.view(torch.float8_e5m2), "weight is F8_E5M2"),
        ("fp8", "weight", lambda t: with_code(t, 0x7F), "weight holds a NaN"),
        ("fp8-channel", "weight", lambda t: with_code(t, 0xFF), "weight holds a NaN"),
        ("int4", "weight_scale", lambda t: None, f"lack the tensor {DOWN}.weight_scale"),
        ("int4", "weight_packed", lambda t: t[:, 1:], "weight_packed has shape [128, 31]"),
        ("mxfp4", "weight_scale", lambda t: t.float(), "weight_scale is F32"),
        ("awq", "qweight", lambda t: t.T, "qweight has shape"),
        ("awq", "qzeros", lambda t: None, f"lack the tensor {DOWN}.qzeros"),
        ("gptq", "g_idx", lambda t: t[1:], "g_idx has shape"),
        ("gptq", "g_idx", lambda t: t.flip(0), "desc_act is not set"),
        ("gptq", "qzeros", lambda t: t // 2, "qzeros is not symmetric"),
        ("int4", "weight_g_idx", lambda t: torch.arange(256), "names a group outside 0 to 7"),
    ],
)
def test_a_malformed_tensor_is_named(format, last, change, named, tmp_path):
    model = altered(quantized_model(format), tmp_path / "model", {f"{DOWN}.{last}": change})
    message = refusal(model, Bench)
    assert DOWN in message
    assert named in message


def test_experts_of_which_only_some_are_quantized_are_refused(tmp_path):
    name = "model.layers.1.mlp.experts.3.down_proj.weight"
    changes = {name: lambda t: t.bfloat16(), f"{name}_scale_inv": lambda t: None}
    model = altered(quantized_model("fp8", "qwen3_moe"), tmp_path / "model", changes)
    assert "cannot be one stack: only some of its parts are quantized" in refusal(model)


@pytest.mark.parametrize("shards", [1, 3], ids=["config", "index"])
@pytest.mark.parametrize(
    ("format", "family"),
    [(None, "gpt_oss"), ("mxfp4", "gpt_oss"), ("fp8", "deepseek_v3")]
    + [(format, "llama") for format in FORMATS],
)
def test_the_small_files_foretell_the_memory(format, family, shards, tmp_path):
    options = {"shards": shards} if shards > 1 else {}
    model = quantized_model(format, family, **options) if format else tiny_model(family, **options)
    whole = Checkpoint.preview(str(model))
    small = Checkpoint.preview(str(small_files(model, tmp_path / "model")))
    assert (whole.downloaded, small.downloaded) == (True, False)
    assert (small.format, small.shape(16)) == (whole.format, whole.shape(16))
    assert small.rank_bytes(2) == whole.rank_bytes(2)


def test_an_index_that_lacks_a_tensor_fails_the_preview(tmp_path):
    folder = small_files(quantized_model("awq", shards=3), tmp_path / "model")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    del index["weight_map"][f"{DOWN}.scales"]
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert f"lack the tensor {DOWN}.scales" in refusal(folder, Checkpoint.preview)
