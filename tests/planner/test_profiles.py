import json
import subprocess
import sys

import msgspec
import pytest
from pytest import approx

from benchmarks.errors import BenchError
from engine.checkpoint import Checkpoint
from planner.compare import EIGHT_BILLION
from planner.datasheet import Sheet, count_weights, derive
from planner.fit import fit_steps, knots, non_negative_fit
from planner.model import read_model
from planner.profile import Attention, ProfiledCost, load, save
from tests.support.checkpoints import tiny_model
from tests.support.profiles import profile_of


def test_a_fit_predicts_steps_that_it_was_not_shown():
    curve = [(1, 0.01), (8, 0.01), (64, 0.05)]
    true = ProfiledCost(
        by_tokens=curve, head=3e-3, per_sampled=2e-4, per_context=1e-6, per_pair=1e-7
    )
    shape = Attention([None]).shape
    shapes = [shape([(start, n)], s) for n in knots(64) for start in (0, 900) for s in (0, 1)]
    shapes += [shape([(10, 1)] * rows, rows) for rows in (4, 16)]
    fitted = fit_steps([(each, true.seconds(each)) for each in shapes], 64)
    unseen = shape([(500, 1)] * 20 + [(3000, 200)], 21)
    assert fitted.seconds(unseen) == approx(true.seconds(unseen))


def test_noise_never_makes_a_cost_negative():
    assert non_negative_fit([(1, 1), (1, 2)], [1.01, 0.99]) == approx([1, 0], abs=0.001)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_weights_counted_from_the_config_are_the_checkpoints(family):
    checkpoint = Checkpoint.open(str(tiny_model(family)))
    stored = (checkpoint.folder / "model.safetensors").read_bytes()
    data = len(stored) - 8 - int.from_bytes(stored[:8], "little")
    assert 2 * count_weights(checkpoint.config).total == approx(data, rel=0.02)  # less the norms


def test_a_data_sheet_gives_the_roofline(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(EIGHT_BILLION))
    model = read_model(str(tmp_path / "config.json"))
    sheet = Sheet("h100", compute_share=1.0, bandwidth_share=1.0, step_overhead_ms=1e-9)
    profile, shape = derive(*model, sheet, 256, 2048), Attention([None]).shape
    assert profile.step.seconds(shape([(0, 1)], 1)) == approx(2 * 7.5e9 / 3350e9, rel=0.01)
    prefill = (2 * 6.98e9 * 2048 + 2 * 32 * 4096 * 2048**2) / 989e12
    assert profile.step.seconds(shape([(0, 2048)], 0)) == approx(prefill, rel=0.01)
    assert 16 * profile.kv_blocks == approx((72e9 - 2 * 8.03e9) / 131072, rel=0.001)
    assert "not measurements" in profile.origin and profile.model == tmp_path.name
    with pytest.raises(BenchError, match="no room for KV"):
        derive(*model, Sheet("h100", memory=16.0), 256, 2048)


def test_a_profile_is_read_back_or_refused_by_cause(tmp_path):
    save(profile_of(), path := tmp_path / "p.json")
    assert load(path) == profile_of()
    entries = msgspec.to_builtins(profile_of())
    for text, cause in [
        (json.dumps(entries | {"format_version": 3}), "format_version 3"),
        (json.dumps(entries | {"kv_blocks": 0}), "kv_blocks"),
        (json.dumps(entries | {"step": entries["step"] | {"by_tokens": []}}), "rising points"),
        ('{"benchmark": "plan-profile"}', "is a report"),
        ("[", "not a profile"),
    ]:
        path.write_text(text)
        with pytest.raises(BenchError, match=cause):
            load(path)


def test_a_real_node_is_profiled(tmp_path):
    words = f"""plan profile --model {tiny_model(max_position_embeddings=8192)} --context 64
        --max-num-seqs 4 --max-num-batched-tokens 16 --kv-cache-tokens 16384 --rounds 2
        --output {tmp_path}/p.json --no-save-result"""
    subprocess.run([sys.executable, "-m", "kvrelay", *words.split()], check=True)
    profile = load(tmp_path / "p.json")
    assert (profile.source, profile.cores, profile.kv_blocks) == ("measured", 1, 1024)
    assert profile.handoff_seconds + profile.transfer_seconds_per_token > 0
    assert profile.step.seconds(Attention([None]).shape([(0, 1)], 1)) > 1e-5
    assert profile.front_cpu_per_request > 0
    assert profile.spread[0] <= 1 <= profile.spread[1]
    assert "/" not in profile.model


def test_a_model_that_would_be_planned_wrongly_is_refused(tmp_path):
    with pytest.raises(BenchError, match="recurrent state"):
        read_model(str(tiny_model("qwen3_next")))
    entries = json.loads((tiny_model("llama") / "config.json").read_text())
    entries["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(entries))
    assert read_model(str(tmp_path))[1].family == "llama"
    with pytest.raises(BenchError, match="bf16 weights"):
        read_model(str(tmp_path), plain=True)
