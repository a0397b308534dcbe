import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Length, Model, Rounds
from benchmarks.load.generator import send_new
from benchmarks.options import parse_names
from benchmarks.report.results import Report
from benchmarks.suites.models import SIZES
from benchmarks.suites.turns import take_turns

PARTS = ("first-token", "weights", "experts")
MOST_WEIGHTS = 55
"""The percentage of one rank's weights that each of two may hold."""
MIXTURE: dict[str, Any] = {
    "vocab_size": 16384,
    "hidden_size": 512,
    "intermediate_size": 2736,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 352,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
}
"""Four of DeepSeek-V2-Lite's 27 layers and about that share of its vocabulary, at a quarter of its
width, but with its whole latent vector."""
_BUDGET = "2200MB"
_FILLER_TOKENS = 256


async def run(
    report: Report,
    model: Model = SMALL_MODEL,
    prompt_len: Length = 4096,
    rounds: Rounds = 5,
    parts: Annotated[str, Option(help="What to measure.")] = ",".join(PARTS),
) -> None:
    """What a node of two ranks gains over one: a long prompt's first token, and a rank's memory."""
    chosen = parse_names("--parts", parts, list(PARTS))
    if "first-token" in chosen:
        await _first_token(report, model, prompt_len, rounds)
    if "weights" in chosen:
        await _weights(report)
    if "experts" in chosen:
        await _experts(report)


async def _first_token(report: Report, model: str, prompt_len: int, rounds: int) -> None:
    cores, longest = machine.cores(2), prompt_len + 16
    options: dict[str, Any] = {"prefill": 0, "max_model_len": longest, "kv_cache_tokens": longest}
    async with (
        servers.kvrelay(model, cores[:1], name="one stage", **options) as one,
        servers.kvrelay(model, cores, name="two", pipeline_parallel_size=2, **options) as two,
    ):
        setups = {"one stage on one core": one, "two stages on two cores": two}

        async def first_token(name: str) -> float:
            return 1000 * (await send_new(setups[name].client, prompt_len)).ttft

        await take_turns(1, setups, first_token)  # The nodes learn what a long context costs.
        times = await take_turns(rounds, setups, first_token)
        columns = ("set-up", "first token, ms", "a rank's weights, MB")
        rows = report.table(f"A prompt of {prompt_len:,} tokens", *columns)
        for name, server in setups.items():
            rows.append([name, times[name], await _rank_megabytes(server)])
    alone, staged = times.values()
    report.at_least("first token, two stages over one core", alone.over(staged), 1.6, "x")


async def _weights(report: Report) -> None:
    """With tied weights, the first and the last stage would each hold the embedding."""
    from benchmarks.random_model import write_model

    config: dict[str, Any] = SIZES | {"num_hidden_layers": 8, "num_key_value_heads": 4}
    rows = report.table("A random Llama with an untied head", "stages", "a rank's weights, MB")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), "llama", **config)
        sizes = [await _weights_with(folder, pipeline_parallel_size=size) for size in (1, 2)]
    rows += [[1, sizes[0]], [2, sizes[1]]]
    share = 100 * sizes[1] / sizes[0]
    report.at_most("a rank's weights at pipeline size 2", share, MOST_WEIGHTS, "%")


async def _experts(report: Report) -> None:
    from benchmarks.random_model import write_model

    title = f"A random DeepSeek-V2, with --memory-budget {_BUDGET} for two ranks"
    rows = report.table(title, "set-up", "a rank's weights, MB", "tokens that the node holds")
    options: dict[str, Any] = {"prefill": 0, "tensor_parallel_size": 2, "memory_budget": _BUDGET}
    setups = {"two ranks": (), "two ranks with whole experts": ("--enable-expert-parallel",)}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), "deepseek_v2", **MIXTURE)
        rows.append(["one rank", whole := await _weights_with(folder), None])
        held = []
        for name, words in setups.items():
            async with servers.kvrelay(folder, machine.cores(), *words, **options) as server:
                held.append(await _tokens_held(server))
                rows.append([name, weights := await _rank_megabytes(server), held[-1]])
    report.at_most("a rank's weights at expert size 2", 100 * weights / whole, MOST_WEIGHTS, "%")
    report.at_least("MLA tokens of two ranks, with over without", held[1] / held[0], 1.9, "x")


async def _tokens_held(server: servers.Server) -> int:
    """How many tokens of distinct prompts the node takes before it evicts a block."""
    tokens = 0
    while True:
        await send_new(server.client, _FILLER_TOKENS)
        if (await server.metrics())("kvrelay_kv_blocks_evicted_total"):
            return tokens
        tokens += _FILLER_TOKENS


async def _weights_with(model: str, *words: str, **options: Any) -> float:
    options |= {"prefill": 0, "max_model_len": 256}
    async with servers.kvrelay(model, machine.cores(), *words, **options) as server:
        return await _rank_megabytes(server)


async def _rank_megabytes(server: servers.Server) -> float:
    """Those of the fullest rank."""
    return (await server.metrics())("kvrelay_weight_bytes") / 1e6
