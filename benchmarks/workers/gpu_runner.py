"""A worker process that writes a random model, and then times the bare runner on it on a GPU."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.needs import needs
from benchmarks.quantize import write_quantized
from benchmarks.random_model import write_model
from engine.checkpoint import Checkpoint
from engine.kernels.cuda import use_device

_SHARDS = 8
"""A node hashes this many files at once."""


class GpuRunner:
    def __init__(self, device: str) -> None:
        self._device = use_device(device)

    def card(self) -> str:
        on_gpu = self._device.type == "cuda"
        return torch.cuda.get_device_name(self._device) if on_gpu else "none"

    def write(self, folder: str, format: str, config: dict[str, Any]) -> None:
        """Into `folder`/`format`. A quantized model is rounded from the one in bf16."""
        if not (whole := Path(folder, "bf16")).exists():
            write_model(whole, config["model_type"], shards=_SHARDS, device=self._device, **config)
        if format != "bf16":
            write_quantized(whole, Path(folder, format), format)

    def load(self, model: str, sizes: list[int]) -> None:
        # Triton must be imported after use_device, which turns on its interpreter for the CPU.
        from benchmarks.gpu import measure

        self._checkpoint = Checkpoint.open(model)
        load = measure.Sizes._make([{}, *sizes, 1])
        if self._device.type == "cpu":  # The interpreter takes most of a second for a step.
            load = load._replace(steps=measure.DRY.steps)
        timer = measure.Timer(self._device, load.repeats)
        self._bandwidth, self._peak = measure.device_limits(timer, load.probe)
        torch.cuda.empty_cache()
        self._engine = measure.Engine(self._checkpoint, load, timer, batch_invariant=False)

    def limit(self, tokens: int, streams: int, steps: int) -> float:
        """The most tokens a second that the card allows a prefill, or one stream."""
        layer_bytes = 1 if self._checkpoint.format else 2
        operations, read = needs(self._checkpoint.config, tokens, streams, steps, layer_bytes)
        return self._bandwidth / read if streams else tokens * self._peak / operations

    def rate(self, tokens: int, streams: int, steps: int) -> float:
        """The runner's tokens a second, at the sizes that it was loaded for."""
        engine = self._engine
        return engine.decode_rate(streams) if streams else tokens / engine.prefill_seconds()


def main(device: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    runner = GpuRunner(device)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(runner, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
