"""Runs one trial: it checks a choice's results against the default's, and then times it.

A tile counts only if it gives the default tile's very bits, so that with batch invariance two nodes
agree however their timings came out.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from engine.kernels.cuda.graphs import Recorder
from engine.kernels.cuda.launch import ceil_div
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import Choice, Rival, Shape
from engine.kernels.cuda.timings import Outcome
from engine.kernels.cuda.trials import Contest

_TOLERANCE = 0.02
"""How far a rival may be from our result, as a share of its norm. bf16 rounds by up to 0.004."""
CHECKED_VALUES = 1 << 21
"""Rounding to bf16 hides all but one in 2^16 differences in a sum's last bit. Batch invariance
allows none, so it compares this many values, however few a call gives."""


def run_trial(kernels: TritonKernels, contest: Contest, choice: Choice) -> Outcome | None:
    """None if memory ran out. It raises only if this process is no longer fit for trials."""
    try:
        return _check_and_time(kernels, contest, choice)
    except torch.OutOfMemoryError:
        return None
    except Exception as error:  # A tile may not fit the GPU, and a rival may refuse the shape.
        if kernels.device.type == "cuda":
            torch.cuda.synchronize(kernels.device)  # After a kernel's fault, every call fails.
        return f"fails with {shorten(repr(error), 200)}"


def _check_and_time(kernels: TritonKernels, contest: Contest, choice: Choice) -> Outcome:
    default, device = contest.choices[0], kernels.device
    source = torch.Generator(device).manual_seed(0)
    x, run = contest.trial(source)
    usual, tried = (with_choice(kernels, contest.shape, each) for each in (default, choice))
    values = run(tried).numel()  # compiles it
    if choice == default:
        return measure(lambda: run(tried), device)

    exact = not isinstance(choice, Rival) and not isinstance(default, Rival)
    for _ in range(ceil_div(CHECKED_VALUES, values) if kernels.tuning.batch_invariant else 1):
        x.normal_(generator=source)
        with _never_waiting(device):
            result = run(tried)
        if fault := fault_of(result, run(usual), exact):
            return fault
    if isinstance(choice, Rival) and contest.shape.op != "prompt" and device.type == "cuda":
        replay = _record(choice, run, tried)
        x.normal_(generator=source)
        if fault := fault_of(replay(), run(usual), exact):
            return f"{fault} in a graph"
    return measure(lambda: run(tried), device)


def with_choice(kernels: TritonKernels, shape: Shape, choice: Choice) -> TritonKernels:
    other = copy(kernels)
    other.tuning = replace(kernels.tuning, chosen={shape: choice}, seen={})
    return other


def fault_of(result: Tensor, expected: Tensor, exact: bool) -> str | None:
    if exact:
        same = torch.equal(result.view(torch.uint8), expected.view(torch.uint8))
        return None if same else "gives other bits"
    error = float((result - expected).norm() / expected.norm())
    return None if error <= _TOLERANCE else f"is off by {error:.1%}"


def _record(
    rival: Rival, run: Callable[[TritonKernels], Tensor], kernels: TritonKernels
) -> Callable[[], Tensor]:
    try:
        return Recorder(kernels.device)(run, kernels)
    except Exception as error:  # torch's stream and allocator may be left in the capture.
        raise SystemExit(f"{rival} cannot be in a CUDA graph: {error}") from error


@contextmanager
def _never_waiting(device: torch.device) -> Iterator[None]:
    """A call that waits for the GPU could not be in a graph, nor in a step that runs ahead."""
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings(action="ignore"):  # torch calls the check a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def measure(call: Callable[[], object], device: torch.device) -> float:
    """The least of several calls' seconds on the GPU, each with a cold L2 cache, as in a step."""
    if device.type != "cuda":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    # Reading this much also keeps the GPU busy while the host enqueues the call.
    other_data = torch.empty(128 << 20, device=device)
    cuda: Any = torch.cuda  # its events are untyped
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    stream, times = torch.cuda.current_stream(device), list[float]()
    while len(times) < 9 and (len(times) < 3 or sum(times) < 0.02):
        for _ in range(4):
            other_data.sum()
        start.record(stream)
        call()
        end.record(stream)
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)
