"""A worker process that holds a model as a rank does, on one thread, with no server around it."""

import json
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil
import torch

from engine.checkpoint import Checkpoint
from engine.kernels.select import select_kernels
from engine.parallel import Parallel
from engine.plan import Row, StepPlan
from engine.ranks.runner import Runner
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share

BLOCK_SIZE = 16


class BareRunner:
    def __init__(self, model: str, kv_dtype: str, positions: int) -> None:
        checkpoint, kernels = Checkpoint.open(model), select_kernels("auto", 1)
        self._stored = sum(file.stat().st_size for file in checkpoint.folder.glob("*.safetensors"))
        self._layout = checkpoint.shape(BLOCK_SIZE, None, kv_dtype)
        before, peak_before = _resident(), _peak()
        self._runner = Runner(checkpoint, self._layout, kernels, Parallel.single(), positions)
        self._resident, self._peak = _resident() - before, _peak() - peak_before
        self._streams: list[tuple[list[bytes], bytes]] = []
        """Each one's block tables, and its blocks of recurrent state."""

    def memory(self) -> dict[str, int]:
        """The checkpoint's bytes, and what loading it added to this process."""
        return {"stored": self._stored, "resident": self._resident, "peak": self._peak}

    def fill(self, streams: int) -> int:
        """Give each stream a whole context in blocks of its own. Returns the cache's bytes.

        Computing the contexts would take far longer than the steps to be timed. A step's time does
        not depend on the values that it reads, so every block is a copy of one computed block.
        """
        layout = self._layout
        groups, depth = len(layout.groups), -(-self._runner.max_model_len // BLOCK_SIZE)
        ids = np.arange(streams * (groups * depth + layout.state_blocks), dtype=np.int32)
        tables = ids[: streams * groups * depth].reshape(streams, groups, depth)
        states = ids[tables.size :].reshape(streams, layout.state_blocks)
        self._streams = [
            ([table.tobytes() for table in own], state.tobytes())
            for own, state in zip(tables, states, strict=True)
        ]
        cache = BlockMemory(Share(layout, range(layout.kv_heads)), len(ids))
        self._runner.attach(torch.from_numpy(cache.data), streams)
        first, state = self._streams[0]
        self._runner.run(StepPlan([Row(list(range(BLOCK_SIZE)), 0, first, 1, state)]))
        cache.data[tables] = cache.data[tables[0, :, :1]]
        cache.data[states] = cache.data[states[0]]
        return cache.nbytes

    def decode(self, context: int, steps: int) -> float:
        """Tokens a second, with greedy choices."""
        tokens, began = list(range(len(self._streams))), perf_counter()
        for position in range(context, context + steps):
            rows = [
                Row([token], position, tables, 1, state)
                for token, (tables, state) in zip(tokens, self._streams, strict=True)
            ]
            tokens = self._runner.run(StepPlan(rows)).argmax(-1).tolist()
        return len(tokens) * steps / (perf_counter() - began)


def _resident() -> int:
    """Mapped files count, since weights may lie in them. The code of libraries does not."""
    return sum(area.rss for area in psutil.Process().memory_maps() if ".so" not in area.path)


def _peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main(model: str, kv_dtype: str, positions: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    runner = BareRunner(model, kv_dtype, int(positions))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(runner, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
