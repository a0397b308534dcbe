"""The device's limits, and how near the engine and transformers come to them."""

import time
from array import array
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.shapes import CONTEXT, LLAMA_3_8B, TINY_LLAMA
from engine.checkpoint import Checkpoint
from engine.kernels.cuda.ops import TritonKernels
from engine.parallel import Parallel
from engine.plan import Row, StepPlan
from engine.ranks.gpu_sizing import profile, tune_kernels
from engine.ranks.runner import Runner

_BLOCK = 16
_TUNING = 60.0
"""Seconds, as a node spends by default."""


class Sizes(NamedTuple):
    model: dict[str, Any]
    long_prompt: int
    streams: int
    prompt: int
    steps: int
    """Each stream decodes this many tokens, after a `prompt`."""
    probe: int
    """The side of the matrices that measure the device."""
    repeats: int


FULL = Sizes(LLAMA_3_8B, 4096, 64, 256, 64, 8192, 3)
DRY = Sizes(TINY_LLAMA | {"num_hidden_layers": 1}, 20, 2, 3, 2, 64, 1)


class Timer:
    def __init__(self, device: torch.device, repeats: int) -> None:
        self.device = device
        self._repeats = repeats

    def seconds(self, action: Callable[[], object]) -> float:
        """The median, after one run to warm up."""
        times = []
        for _ in range(1 + self._repeats):
            self._wait()
            began = time.perf_counter()
            action()
            self._wait()
            times.append(time.perf_counter() - began)
        return median(times[1:])

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def device_limits(timer: Timer, side: int) -> tuple[float, float]:
    """Bytes per second, of a copy's reads and writes, and bf16 operations per second."""
    source = torch.randn(16, side, side, dtype=torch.bfloat16, device=timer.device)
    target = torch.empty_like(source)
    copies = timer.seconds(lambda: [target.copy_(source) for _ in range(8)])
    products = timer.seconds(lambda: [torch.mm(a, source[0].T, out=target[0]) for a in source])
    return 8 * 2 * source.nbytes / copies, len(source) * 2 * side**3 / products


class Engine:
    """Greedy decoding on the device runner. Samples feed the next step without the host."""

    def __init__(
        self, checkpoint: Checkpoint, load: Sizes, timer: Timer, batch_invariant: bool
    ) -> None:
        self._load, self._timer = load, timer
        self._config, layout = checkpoint.config, checkpoint.shape(_BLOCK)
        kernels, length = TritonKernels(timer.device, batch_invariant), load.long_prompt
        self._runner = Runner(checkpoint, layout, kernels, Parallel.single(), CONTEXT)
        on_gpu = timer.device.type == "cuda"
        self.tuned = tune_kernels(self._runner, length, load.streams, _TUNING) if on_gpu else []
        self._room = profile(self._runner, length, load.streams)
        self._per_stream = -(-(load.prompt + load.steps) // _BLOCK)
        blocks = max(load.streams * self._per_stream, -(-length // _BLOCK))
        self._order = array("i", torch.randperm(blocks).tolist())
        shape = (blocks, layout.kv_heads, layout.unit_bytes)
        cache = torch.zeros(shape, dtype=torch.uint8, device=timer.device)
        self._free = self._free_bytes()
        self._runner.attach(cache, load.streams)

    def prefill_seconds(self) -> float:
        plan = StepPlan([Row(self._tokens(self._load.long_prompt), 0, [self._order.tobytes()], 1)])
        return self._timer.seconds(lambda: self._runner.run(plan))

    def decode_rate(self, streams: int) -> float:
        """Tokens per second over all streams."""
        load, run, size = self._load, self._runner.run, self._per_stream
        tables = [[self._order[n * size : (n + 1) * size].tobytes()] for n in range(streams)]
        prompts = [StepPlan([Row(self._tokens(load.prompt), 0, table, 1)]) for table in tables]
        logits = torch.cat([run(plan) for plan in prompts])

        def decode() -> None:
            last = logits
            for position in range(load.prompt, load.prompt + load.steps):
                rows = [Row([-1 - n], position, table, 1) for n, table in enumerate(tables)]
                last = run(StepPlan(rows), last.argmax(-1))
            if not last.isfinite().all():
                raise ArithmeticError("the logits are not finite")

        return streams * load.steps / self._timer.seconds(decode)

    def step_memory(self) -> tuple[int, int]:
        """What the graphs and the steps so far have taken of the GPU, and what they may take."""
        return self._free - self._free_bytes(), self._room

    def _free_bytes(self) -> int:
        device = self._timer.device
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0

    def _tokens(self, count: int) -> list[int]:
        return torch.randint(self._config.vocab_size, (count,)).tolist()


@torch.inference_mode()
def transformers_decode_rate(load: Sizes, timer: Timer) -> float:
    """The same loop in bf16 with its default attention and cache, without `generate`'s overhead."""
    import transformers

    library: Any = transformers
    with timer.device:
        config = library.AutoConfig.for_model(**load.model)
        model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = torch.randint(config.vocab_size, (load.streams, load.prompt))
    first = model(prompts, use_cache=True, logits_to_keep=1)
    cache = first.cache

    def decode() -> None:
        logits = first.logits
        for _ in range(load.steps):
            logits = model(logits.argmax(-1), cache=cache, use_cache=True).logits
        cache.crop(-load.steps)

    return load.streams * load.steps / timer.seconds(decode)
