"""A profile for hardware that is not at hand: a roofline over its data sheet and a config.json."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from typer import Option

from benchmarks.command import Count
from benchmarks.errors import BenchError
from benchmarks.report.results import Report
from kv_cache.layout import BYTES_PER_VALUE, group_layers
from planner.fit import knots
from planner.options import ProfileOutput
from planner.profile import Profile, ProfiledCost, save

if TYPE_CHECKING:
    from engine.models.config import ModelConfig

BLOCK_SIZE = 16
USABLE_MEMORY = 0.9
GPUS = {
    "a100": (312.0, 2039.0, 80.0),
    "h100": (989.0, 3350.0, 80.0),
    "h200": (989.0, 4800.0, 141.0),
    "l40s": (362.0, 864.0, 48.0),
}
"""Dense bf16 TFLOP/s, GB/s and GB; of the SXM form where there are several."""


@dataclass(frozen=True)
class Sheet:
    gpu: Annotated[
        Literal["a100", "h100", "h200", "l40s"] | None, Option(help="Sets the next three.")
    ] = None
    tflops: Annotated[float | None, Option(help="Dense bf16, without sparsity.")] = None
    memory_bandwidth: Annotated[float | None, Option(help="In GB/s.")] = None
    memory: Annotated[float | None, Option(help="In GB.")] = None
    link_bandwidth: Annotated[float, Option(help="Each GPU's, to other nodes, in GB/s.")] = 25.0
    tensor_parallel_size: Annotated[int, Option(min=1, help="GPUs in a node.")] = 1
    compute_share: Annotated[float, Option(max=1, help="Assumed share of --tflops.")] = 0.5
    bandwidth_share: Annotated[float, Option(max=1, help="Assumed share of bandwidths.")] = 0.75
    step_overhead_ms: Annotated[float, Option(help="Assumed, for each step.")] = 1.0
    request_overhead_ms: Annotated[float, Option(help="Assumed, for a request or hand-off.")] = 3.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not 0 < value < math.inf:
                raise BenchError(f"--{name.replace('_', '-')} must be above 0, not {value}.")

    def figures(self) -> list[float]:
        given = (self.tflops, self.memory_bandwidth, self.memory)
        usual = GPUS[self.gpu] if self.gpu else (0.0, 0.0, 0.0)
        figures = [own or default for own, default in zip(given, usual, strict=True)]
        if not all(figures):
            raise BenchError("Give --gpu, or all of --tflops, --memory-bandwidth and --memory.")
        return figures


class Weights(NamedTuple):
    """Counts of parameters, over all layers."""

    dense: int
    routed: int
    head: int
    total: int


def count_weights(config: "ModelConfig") -> Weights:
    hidden, heads, layers = config.hidden_size, config.heads, len(config.windows)
    attention = 2 * hidden * config.head_dim * (heads + config.kv_heads)
    if latent := config.latent:
        query, rank = heads * (latent.plain_dim + latent.rope_dim), latent.query_rank
        attention = (hidden + query) * rank if rank else hidden * query
        attention += hidden * (latent.rank + latent.rope_dim + heads * latent.value_dim)
        attention += latent.rank * heads * (latent.plain_dim + latent.value_dim)
    dense, routed = layers * (attention + 3 * hidden * config.mlp_size), 0
    if experts := config.experts:
        own = 3 * (experts.shared_size - config.mlp_size) + experts.count
        dense += len(experts.layers) * hidden * own
        routed = len(experts.layers) * experts.count * 3 * hidden * experts.size
    head = hidden * config.vocab_size
    return Weights(dense, routed, head, dense + routed + head * (1 if config.tied else 2))


def derive(
    name: str, config: "ModelConfig", context: int, sheet: Sheet, seqs: int, chunk: int
) -> Profile:
    gpus, (tflops, gb_per_second, gb) = sheet.tensor_parallel_size, sheet.figures()
    flops = gpus * tflops * 1e12 * sheet.compute_share
    bandwidth = gpus * gb_per_second * 1e9 * sheet.bandwidth_share
    weights, layers = count_weights(config), len(config.windows)
    chosen = config.experts.top_k / config.experts.count if config.experts else 0.0

    def matrices(tokens: int) -> float:
        read = weights.dense + weights.routed * (1 - (1 - chosen) ** tokens)
        operations = 2 * tokens * (weights.dense + weights.routed * chosen)
        slowest = max(read * BYTES_PER_VALUE / bandwidth, operations / flops)
        return slowest + sheet.step_overhead_ms / 1000

    head_bytes = (1 if config.latent else 2) * config.head_dim * BYTES_PER_VALUE
    held_bytes = head_bytes * max(config.kv_heads, gpus)  # GPUs beyond the heads hold copies
    group_size = max(len(group.layers) for group in group_layers(list(config.windows)))
    spare = gpus * gb * 1e9 * USABLE_MEMORY - weights.total * BYTES_PER_VALUE
    blocks = int(spare // (held_bytes * group_size * BLOCK_SIZE))
    if (room := blocks * BLOCK_SIZE // math.ceil(layers / group_size)) < BLOCK_SIZE:
        raise BenchError(
            f"The weights take {weights.total * BYTES_PER_VALUE / 1e9:,.1f} GB, which leaves no "
            f"room for KV in {gpus} x {gb:g} GB: raise --tensor-parallel-size."
        )
    pair = 4 * layers * config.heads * config.head_dim / flops
    link = min(gpus, config.kv_heads) * sheet.link_bandwidth * 1e9 * sheet.bandwidth_share
    return Profile(
        source="data sheet",
        model=name,
        hardware=f"{gpus} x {(sheet.gpu or 'GPU').upper()} "
        f"({tflops:g} TFLOP/s, {gb_per_second:g} GB/s, {gb:g} GB)",
        windows=list(config.windows),
        block_size=BLOCK_SIZE,
        kv_blocks=blocks,
        max_model_len=min(context, room),
        max_num_seqs=seqs,
        max_num_batched_tokens=chunk,
        step=ProfiledCost(
            by_tokens=[(tokens, matrices(tokens)) for tokens in knots(max(chunk, 8192))],
            head=weights.head * BYTES_PER_VALUE / bandwidth,
            per_sampled=2 * weights.head / flops,
            per_context=max(layers * held_bytes / bandwidth, pair),
            per_pair=pair,
        ),
        request_seconds=sheet.request_overhead_ms / 1000,
        handoff_seconds=sheet.request_overhead_ms / 1000,
        transfer_seconds_per_token=layers * config.kv_heads * head_bytes / link,
    )


async def run(
    report: Report,
    sheet: Sheet,
    model: Annotated[str, Option(help="A Hugging Face id, a folder or its config.json.")],
    max_num_seqs: Count = 256,
    max_num_batched_tokens: Count = 2048,
    output: ProfileOutput = Path("profile.json"),
) -> None:
    """Derive a node's profile from a GPU's data sheet. Nothing is measured."""
    from planner.model import read_model

    sheet.figures()
    profile = derive(*read_model(model, plain=True), sheet, max_num_seqs, max_num_batched_tokens)
    save(profile, output)
    profile.tabulate(report)
    report.verdict = f"Wrote {output.name} from {profile.origin}."
