"""Rehearses steps on a GPU: to tune their kernels, and to learn what they leave for KV."""

from collections.abc import Callable
from itertools import permutations

import msgspec
import torch

from engine.errors import StartupError
from engine.kernels.cuda.graphs import buckets
from engine.kernels.cuda.memory import BATCH_BYTES
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import SCRATCH_BYTES
from engine.kernels.cuda.tuner import Result, tune
from engine.ranks.drafter import RankDrafter
from engine.ranks.home_copies import copy_across
from engine.ranks.runner import Runner
from engine.sampling.device_sampler import sampling_bytes
from engine.settings import EngineSettings
from engine.sizing import GpuMemory, MemoryPlan, plan_gpu_memory

Rehearse = Callable[[int, int], object]
Step = tuple[int, int]
"""Its tokens, and the most in a row."""
_SHORT_ROW = 128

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
    """All ranks come to the same plan: what fits on every GPU, under every host's options."""
    parallel, device = runner.parallel, runner.device
    if device.type == "cuda" and (seconds := settings.gpu_tuning_seconds):
        tune_kernels(runner, max_tokens, settings.most_stream_tokens, seconds, drafter)
    steps = profile(runner, max_tokens, settings.most_stream_tokens)
    if drafter:  # It has graphs of its own, and its steps' results stay while the model's run.
        steps += profile(runner, max_tokens, settings.most_stream_tokens, drafter.rehearse)
    steps += runner.stage.bytes_in_flight(max_tokens, runner.hidden_size)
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
    sizes = parallel.gather_all(torch.tensor([own.kv_blocks, own.inbox_blocks], device=device))
    of_stage = MemoryPlan.common([MemoryPlan(*each.tolist()) for each in sizes])
    plans = runner.stage.exchange(msgspec.json.encode(of_stage))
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
    total = _BYTES_FOR_LATER_KERNELS + SCRATCH_BYTES + _BYTES_PER_GRAPH * len(buckets(max_rows))
    # Graphs keep a memory pool of their own, so the peaks of prefill and of decode add up.
    for steps in _steps(max_tokens, max_rows, runner.max_model_len):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        _rehearse_all(rehearse, steps, device)
        torch.cuda.synchronize(device)
        total += int(_FRAGMENTATION * (torch.cuda.max_memory_reserved(device) - before))
    torch.cuda.empty_cache()
    return total


def tune_kernels(
    runner: Runner,
    max_tokens: int,
    max_rows: int,
    seconds: float,
    drafter: RankDrafter | None = None,
) -> list[Result]:
    """Rehearse every size of step to learn its shapes, and choose their kernels by timing.

    `profile` must follow, to compile what was chosen and to measure its memory.
    """
    prompts, streams = _steps(max_tokens, max_rows, runner.max_model_len)
    _rehearse_all(runner.rehearse, prompts + streams, runner.device)
    if drafter:
        _rehearse_all(drafter.rehearse, prompts + streams, runner.device)
    assert isinstance(runner.kernels, TritonKernels)
    return tune(runner.kernels, seconds, ranks=runner.parallel.ranks)


def _steps(max_tokens: int, max_rows: int, length: int) -> tuple[list[Step], list[Step]]:
    """Steps of prompts and of streams, which between them compile all that a request can need."""

    def sizes(most: int) -> list[int]:  # the largest first, so that the others reuse its memory
        return [most, *(1 << power for power in reversed(range((most - 1).bit_length())))]

    # Long rows and short ones may take different kernels.
    rows = sorted({length, min(length, _SHORT_ROW)}, reverse=True)
    prompts = {(n, min(n, row)): None for n in sizes(max_tokens) for row in rows}
    return list(prompts), [(n, 1) for n in sizes(max_rows)]


def _rehearse_all(rehearse: Rehearse, steps: list[Step], device: torch.device) -> None:
    for tokens, per_row in steps:
        try:
            rehearse(tokens, per_row)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"A step of {tokens} tokens does not fit beside the weights on {device}. "
                "Lower --max-num-batched-tokens, or raise --tensor-parallel-size."
            ) from error
