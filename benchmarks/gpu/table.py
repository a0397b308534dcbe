"""Measures the engine on one GPU, and prints the figures beside their targets."""

import gc
from importlib.util import find_spec

import torch
import triton

from benchmarks.gpu import measure
from benchmarks.gpu.shapes import random_checkpoint
from benchmarks.needs import needs
from engine.kernels.cuda.tiles import Rival


def print_table(device: str, dry: bool) -> list[str]:
    """Returns what had to be skipped."""
    load = measure.DRY if dry else measure.FULL
    timer = measure.Timer(torch.device(device), load.repeats)
    bandwidth, peak = measure.device_limits(timer, load.probe)
    checkpoint, rates = random_checkpoint(load.model, timer.device), []
    _, read = needs(checkpoint.config, load.prompt, 1, load.steps)
    operations, _ = needs(checkpoint.config, load.long_prompt, 0, 0)
    limits = [bandwidth / read, load.long_prompt * peak / operations]
    for invariant in (False, True):
        engine = measure.Engine(checkpoint, load, timer, invariant)
        for result in engine.tuned:
            if any(isinstance(candidate, Rival) for candidate in result.outcomes):
                print(result)
        prefill = load.long_prompt / engine.prefill_seconds()
        rates.append((engine.decode_rate(1), prefill, engine.decode_rate(load.streams)))
        figures = ", ".join(f"{rate:,.0f}" for rate in rates[-1])
        print(f"Tokens/s in the table's order{', batch-invariant' * invariant}: {figures}")
        taken, room = (size >> 20 for size in engine.step_memory())
        print(f"Steps and graphs took {taken:,} MiB of the {room:,} that profiling set aside.")
        del engine
        gc.collect()  # its weights must go before the next ones come
    skipped = []
    if find_spec("transformers") is None:
        skipped.append("the comparison with transformers, which is not installed")
    limits.append(0.0 if skipped else measure.transformers_decode_rate(load, timer))
    gc.collect()
    torch.cuda.empty_cache()  # for the tests, which run in another process

    name = "A dry run, whose figures mean nothing" if dry else torch.cuda.get_device_name(device)
    print(f"\n{name}; torch {torch.__version__}, Triton {triton.__version__}")
    print(f"Measured limits: {bandwidth / 1e9:.0f} GB/s, {peak / 1e12:.0f} TFLOP/s in bf16\n")
    print("| | tokens/s | result | target on an H100 | tokens/s, batch-invariant |")
    print("| --- " * 5 + "|")
    rows = [
        ("decode, 1 stream", "{:.0%} of the memory-bandwidth limit", 0.75),
        (f"prefill, {load.long_prompt:,} tokens", "{:.0%} of the matmul peak", 0.6),
        (f"decode, {load.streams} streams", "{:.1f} times transformers", 4.0),
    ]
    for (row, form, target), rate, slower, limit in zip(rows, *rates, limits, strict=True):
        share = form.format(rate / limit) if limit else "skipped"
        verdict = "" if dry or not limit else ": met" if rate / limit >= target else ": missed"
        print(f"| {row} | {rate:,.0f} | {share} | {form.format(target)}{verdict} | {slower:,.0f} |")
    print(flush=True)
    return skipped
