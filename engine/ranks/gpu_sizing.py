"""Measures how much of a GPU the steps need, so that the KV buffers can have the rest."""

from collections.abc import Callable
from itertools import permutations

import msgspec
import torch

from engine.errors import StartupError
from engine.kernels.cuda.graphs import buckets
from engine.kernels.cuda.memory import BATCH_BYTES
from engine.ranks.drafter import RankDrafter
from engine.ranks.home_copies import copy_across
from engine.ranks.runner import Runner
from engine.sampling.device_sampler import sampling_bytes
from engine.settings import EngineSettings
from engine.sizing import GpuMemory, MemoryPlan, plan_gpu_memory

Rehearse = Callable[[int, int], object]

# Allowances for what a profiling step cannot show.
_FRAGMENTATION = 1.25
_BYTES_PER_GRAPH = 16 << 20
_BYTES_FOR_LATER_KERNELS = 256 << 20
_CONTEXT_BYTES = 2**30
"""What CUDA and NCCL hold outside torch's allocator."""
_COPY_BYTES = 16 * BATCH_BYTES
"""The batches that the tiers' threads copy, and UCX's buffers."""


def size_buffers(
    settings: EngineSettings, runner: Runner, drafter: RankDrafter | None, max_tokens: int
) -> MemoryPlan:
    """All ranks come to the same plan. A stage's ranks raise the same error: its fullest GPU's."""
    parallel, device = runner.parallel, runner.device
    steps = profile(runner, max_tokens, settings.most_stream_tokens)
    if drafter:  # It has graphs of its own, and its steps' results stay while the model's run.
        steps += profile(runner, max_tokens, settings.most_stream_tokens, drafter.rehearse)
    if runner.stage.is_last:
        steps += sampling_bytes(runner.vocab_size, settings.most_stream_tokens)
    free, total = torch.cuda.mem_get_info(device)
    held = torch.cuda.memory_reserved(device) + _CONTEXT_BYTES
    table = torch.zeros(parallel.ranks, 4, dtype=torch.int64)
    table[parallel.rank] = torch.tensor([total, free, held, steps + _COPY_BYTES])
    gpus = [GpuMemory(*row) for row in parallel.sum(table.to(device)).tolist()]
    fullest = min(gpus, key=lambda gpu: gpu.room(settings.gpu_memory_share))
    shadow = drafter.shadow_bytes if drafter else 0
    own = plan_gpu_memory(settings, runner.layout, runner.max_model_len, fullest, shadow)
    plans = runner.stage.exchange(msgspec.json.encode(own))
    return MemoryPlan.common([msgspec.json.decode(plan, type=MemoryPlan) for plan in plans])


def profile(
    runner: Runner, max_tokens: int, max_rows: int, rehearse: Rehearse | None = None
) -> int:
    """How many bytes of the device to keep free for steps and graphs: the runner's by default."""
    device, rehearse = runner.device, rehearse or runner.rehearse
    if device.type != "cuda":
        return 0
    # NCCL takes memory for two ranks at their first send, which must come before the sizing.
    runner.share([torch.zeros(1, device=device)])
    routes = permutations(range(runner.parallel.home.homes), 2)
    copy_across(torch.zeros(1, 1, device=device), routes, runner.parallel)
    total = _BYTES_FOR_LATER_KERNELS + _BYTES_PER_GRAPH * len(buckets(max_rows))
    # Graphs keep a memory pool of their own, so the peaks of a prefill and a decode step add up.
    for tokens, per_row in ((max_tokens, runner.max_model_len), (max_rows, 1)):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        try:
            rehearse(tokens, per_row)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"A step of {tokens} tokens does not fit beside the weights on {device}. "
                "Lower --max-num-batched-tokens, or raise --tensor-parallel-size."
            ) from error
        torch.cuda.synchronize(device)
        total += int(_FRAGMENTATION * (torch.cuda.max_memory_reserved(device) - before))
    # Tile sizes change with the size of a step. Compile them all now, so no request waits for it.
    for power in range(1, max_tokens.bit_length()):
        rehearse(1 << power, runner.max_model_len)
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return total
