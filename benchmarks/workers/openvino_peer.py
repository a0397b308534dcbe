"""OpenVINO GenAI as a peer: a worker process that times its batching pipeline, with no server.

It runs as a script in the peer's own Python, and so imports nothing of ours.
"""

import functools
import itertools
import json
import sys
from time import perf_counter
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

TOKEN_IDS = 1000, 10_000
"""As in the load generator's made-up prompts."""


class Peer:
    def __init__(self, folder: str, threads: int, cache_tokens: int, chunk: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = chunk
        scheduler.num_kv_blocks = cache_tokens // 32 + 1  # its blocks on a CPU hold 32 tokens
        scheduler.enable_prefix_caching = True
        # Its default KV has 8 bits, and ours 16.
        has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        options = {
            "INFERENCE_NUM_THREADS": threads,
            "KV_CACHE_PRECISION": "bf16" if has_bf16 else "f16",
        }
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", options)
        self._ids = itertools.count()
        self._prompts: dict[tuple[int, int], list[Any]] = {}

    def prefill(self, tokens: int) -> float:
        start = perf_counter()
        self._finish([self._add(_prompt(tokens), 1)])
        return tokens / (perf_counter() - start)

    def decode(self, streams: int, context: int, steps: int) -> float:
        if (streams, context) not in self._prompts:
            # Each prompt is computed once beforehand, so that the streams all start together.
            self._prompts[streams, context] = [_prompt(context) for _ in range(streams)]
            self._finish([self._add(prompt, 1) for prompt in self._prompts[streams, context]])
        handles = [self._add(prompt, steps + 1) for prompt in self._prompts[streams, context]]
        while not all(handle.can_read() for handle in handles):
            self._pipeline.step()
        start, taken = perf_counter(), 0
        while all(handle.get_status() == genai.GenerationStatus.RUNNING for handle in handles):
            self._pipeline.step()
            taken += 1
        seconds = perf_counter() - start
        self._finish(handles)
        return streams * taken / seconds

    def _add(self, prompt: Any, new_tokens: int) -> Any:
        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        return self._pipeline.add_request(next(self._ids), openvino.Tensor(prompt), config)

    def _finish(self, handles: list[Any]) -> None:
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        if any(handle.get_status() != genai.GenerationStatus.FINISHED for handle in handles):
            sys.exit("OpenVINO dropped a request.")


def _prompt(tokens: int) -> Any:
    return np.random.default_rng().integers(*TOKEN_IDS, (1, tokens), np.int64)


def main(folder: str, threads: str, cache_tokens: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    peer = functools.cache(lambda chunk: Peer(folder, int(threads), int(cache_tokens), chunk))
    print(json.dumps(genai.get_version()), file=answers, flush=True)
    sys.stdin.readline()
    for line in sys.stdin:
        chunk, method, *arguments = json.loads(line)
        print(getattr(peer(chunk), method)(*arguments), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
