import tempfile
from pathlib import Path
from typing import Annotated, Any

import psutil
from typer import Option

from benchmarks import machine, servers
from benchmarks.command import Count, Length, Rounds
from benchmarks.options import parse_names
from benchmarks.peers import ours
from benchmarks.report.results import Report
from benchmarks.suites import shapes
from benchmarks.suites.shapes import Shape

SIZES: dict[str, Any] = {
    "vocab_size": 16384,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "moe_intermediate_size": 384,
    "num_attention_heads": 12,
    "num_experts_per_tok": 4,
}
REACH = 128
"""The tokens in a sliding window, and those that sparse attention picks."""
_DEEPSEEK = {
    "n_routed_experts": 16,
    "num_key_value_heads": 12,
    "q_lora_rank": 384,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}
MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v3": _DEEPSEEK,
    "qwen3_moe": {"num_experts": 16, "num_key_value_heads": 4, "head_dim": 64},
    "gpt_oss": {
        "num_local_experts": 16,
        "intermediate_size": 384,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": REACH,
    },
    # Its heads have the real widths, and are as many for the hidden size as in the real model.
    "qwen3_next": {
        "num_experts": 12,
        "shared_expert_intermediate_size": 384,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 12,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "deepseek_v32": _DEEPSEEK | {"index_n_heads": 6, "index_head_dim": 64, "index_topk": REACH},
}
OVER_TRANSFORMERS = dict.fromkeys(MODELS, 3.0) | {"deepseek_v3": 1.5, "qwen3_moe": 1.5}


async def run(
    report: Report,
    families: Annotated[str, Option(help="The models to write.")] = ",".join(MODELS),
    layers: Annotated[int, Option(min=2, help="8 gives about 150M parameters.")] = 8,
    prompt_len: Length = 512,
    steps: Count = 32,
    rounds: Rounds = 3,
    ranks: Annotated[bool, Option(help="Also compare a rank's memory at sizes 1 and 2.")] = True,
) -> None:
    """Each kind of layer's speed beside transformers, and a rank's share of the weights."""
    from benchmarks.random_model import write_model

    chosen = parse_names("--families", families, list(MODELS))
    if prompt_len <= REACH:
        report.warn(f"Windows and sparse attention leave tokens out only after the first {REACH}.")
    cores, wanted = machine.cores(), [Shape(prompt_len), Shape(prompt_len, 1, steps)]
    longest = prompt_len + steps + 16
    options: dict[str, Any] = {"prefill": 0, "disaggregate": "always", "max_model_len": longest}
    for family in chosen:
        config: dict[str, Any] = SIZES | MODELS[family] | {"num_hidden_layers": layers}
        if family == "qwen3_next":
            config["full_attention_interval"] = min(4, layers)
        with tempfile.TemporaryDirectory() as folder:
            path = write_model(Path(folder), family, **config)
            size = (path / "model.safetensors").stat().st_size // 2
            contenders = [ours("kvrelay", "", folder, cores[:1], **options)]
            dtypes = ["bfloat16", "float32"]
            title = f"{family}, {size / 1e6:.0f}M random parameters, on one core"
            rates = await shapes.measure(
                report, title, contenders, folder, dtypes, cores[:1], wanted, rounds
            )
            for shape in wanted:
                mine, theirs = (shapes.best(rates, shape, f) for f in ("kvrelay", "transformers"))
                what, bound = f"{family}, {shape}: over transformers", OVER_TRANSFORMERS[family]
                report.at_least(what, mine / theirs, bound, "x")
            if ranks:
                await _ranks(report, family, folder, options)


async def _ranks(report: Report, family: str, model: str, options: dict[str, Any]) -> None:
    rows = report.table(f"{family}: a rank's memory, MB", "ranks", "weights", "resident in all")
    weights = []
    for size in (1, 2):
        launch = servers.kvrelay(model, machine.cores(), tensor_parallel_size=size, **options)
        async with launch as server:
            weights.append((await server.metrics())("kvrelay_weight_bytes") / 1e6)
            node = psutil.Process((await server.nodes())[0]["pid"])
            resident = max(rank.memory_info().rss for rank in (node, *node.children()))
            rows.append([size, weights[-1], resident / 1e6])
    report.at_most(f"{family}: a rank's weights at size 2", 100 * weights[1] / weights[0], 60, "%")
