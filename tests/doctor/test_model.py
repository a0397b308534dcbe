"""What the doctor says of a model whose weights it has not seen, held to what a rank then takes."""

import json
import os
import shutil

import pytest
from typer.testing import CliRunner

from benchmarks.random_model import FAMILIES
from engine.checkpoint import Checkpoint
from kvrelay.cli import app
from kvrelay.doctor import memory, model
from kvrelay.launcher import Launch
from kvrelay.options import load
from kvrelay.settings import ClusterSettings, ProcessSettings
from node.settings import NodeSettings
from proxy.settings import ProxySettings
from tests.support import chat_families
from tests.support.call_families import CALL_FAMILIES
from tests.support.checkpoints import tiny_model
from tests.support.quantized import quantized_model
from tests.support.runners import Bench


def launch_of(folder, **options):
    kinds = (ClusterSettings, ProxySettings, NodeSettings, ProcessSettings)
    return Launch(*(load(kind, {"model": str(folder)} | options) for kind in kinds))


def small_files(source, tmp_path, **changes):
    folder = shutil.copytree(source, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def figures(folder, **options):
    return {each.check: each.data for each in model.check(launch_of(folder, **options))}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_proxy_and_the_engine_read_the_same_sizes(family):
    files, checkpoint = (
        chat_families.load(tiny_model(family)),
        Checkpoint.open(str(tiny_model(family))),
    )
    assert (files.vocab_size, files.max_model_len) == (
        checkpoint.vocab_size,
        checkpoint.max_model_len,
    )
    assert files.end_tokens == [2]


@pytest.mark.parametrize("format", ["fp8", "awq", "gptq"])
def test_weights_are_sized_in_their_format(tmp_path, format):
    source = quantized_model(format)
    found = figures(small_files(source, tmp_path))
    assert (found["model"]["format"], found["model"]["downloaded"]) == (format, False)
    held = Bench(source, "portable").runner.weight_bytes
    assert found["weights"]["bytes"] == pytest.approx(held, rel=0.05)
    assert found["weights"]["bytes"] < 0.7 * figures(tiny_model())["weights"]["bytes"]


def test_kv_follows_its_type_and_counts_the_copies_among_ranks(tmp_path):
    folder = small_files(tiny_model(head_dim=64), tmp_path)
    layers, planes, kv_heads = 2, 2, 2
    one = figures(folder, max_model_len=512)
    assert one["kv-cache"]["token_bytes"] == layers * planes * kv_heads * 64 * 2
    assert one["kv-cache"]["context_bytes"] >= 512 * one["kv-cache"]["token_bytes"]
    assert "state" not in one
    halved = figures(folder, kv_cache_dtype="fp8")["kv-cache"]["token_bytes"]
    assert 0.5 < halved / one["kv-cache"]["token_bytes"] < 0.55
    four = figures(folder, tensor_parallel_size=4)
    assert four["kv-cache"]["token_bytes"] == 2 * one["kv-cache"]["token_bytes"]
    assert four["weights"]["rank_bytes"] < 0.35 * one["weights"]["bytes"]


def test_a_recurrent_state_is_sized_for_each_sequence(tmp_path):
    source = tiny_model("qwen3_next")
    found = figures(small_files(source, tmp_path))
    assert found["state"]["sequence_bytes"] == Bench(source).state(0).numel()


def test_a_drafter_is_sized_without_its_weights(tmp_path):
    draft = small_files(tiny_model(num_hidden_layers=1, num_key_value_heads=1), tmp_path)
    alone, config = figures(draft), {"speculative_config": {"model": str(draft)}}
    for ranks in (1, 2):  # Its KV heads are not the model's, so each rank has all of it.
        found = figures(tiny_model(), tensor_parallel_size=ranks, **config)["drafter"]
        assert found["bytes"] == ranks * alone["weights"]["bytes"]
        assert found["token_bytes"] == ranks * alone["kv-cache"]["token_bytes"]
    found = figures(tiny_model("glm4_moe", head=True), speculative_config={"method": "mtp"})
    assert found["drafter"]["token_bytes"] == found["kv-cache"]["token_bytes"] // 2


def test_a_module_is_left_unquantized_by_name_glob_or_expression(tmp_path):
    source = quantized_model("fp8")
    settings = json.loads((source / "config.json").read_text())["quantization_config"]

    def size(i, names):
        changed = settings | {"modules_to_not_convert": names}
        folder = small_files(source, tmp_path / str(i), quantization_config=changed)
        (folder / "model.safetensors.index.json").unlink(missing_ok=True)
        return figures(folder)["weights"]["bytes"]

    spellings = ["model.layers.1.mlp", "layers.1.mlp.", "*.1.m?p", r"re:.*\.1\.mlp", "ayers.1.mlp"]
    *matching, partial = (size(i, [name]) for i, name in enumerate(spellings))
    assert len(set(matching)) == 1 and matching[0] > partial == size("none", [])


@pytest.mark.parametrize(("family", "format"), [("glm47", "glm47"), ("unknown", None)])
def test_the_format_of_tool_calls_is_named_or_warned_of(caplog, family, format):
    template, _, _ = CALL_FAMILIES[family]
    assert figures(tiny_model(), chat_template=template)["model"]["tool_calls"] == format
    assert ("unknown format of tool calls" in caplog.text) == (format is None)


def test_memory_is_planned_without_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(memory.memory_claims, "running_nodes", lambda: 0)
    folder = small_files(tiny_model(), tmp_path, vocab_size=2**24)
    [finding] = memory.check(launch_of(folder, prefill=0, memory_budget="2GB"))
    assert finding.status == "fail" and "the weights take 8.0 GiB" in finding.detail
    drafting = {"prefill": 0, "memory_budget": "2GB", "speculative_config": {"model": str(folder)}}
    [finding] = memory.check(launch_of(tiny_model(), **drafting))
    assert finding.status == "fail" and "the weights take 8.0 GiB" in finding.detail


@pytest.mark.parametrize(
    ("changes", "options", "status", "words"),
    [
        ({}, [], 0, "is served: llama in bf16"),
        ({"model_type": "mamba"}, [], 1, "mamba"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], 1, "bitsandbytes"),
        ({}, ["--speculative-config", '{"method": "mtp"}'], 1, "no multi-token head"),
        ({}, ["--tensor-parallel-size", "3"], 1, "Sizes that work"),
    ],
)
def test_the_command_names_the_cause_of_a_refusal(tmp_path, changes, options, status, words):
    folder = small_files(tiny_model(), tmp_path, **changes)
    done = CliRunner().invoke(app, ["doctor", str(folder), "--only", "model", *options])
    assert done.exit_code == status and words in done.output
    assert "kernels" not in done.output
