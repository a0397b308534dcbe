"""transformers as a peer: a worker process that times bare forward passes, with no server."""

import copy
import functools
import json
import sys
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM


class Peer:
    def __init__(self, name: str, dtype: str) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        self.caches: dict[tuple[int, int], Any] = {}

    def prefill(self, tokens: int) -> float:
        start = perf_counter()
        self._step(self._prompt(tokens), None)
        return tokens / (perf_counter() - start)

    def decode(self, streams: int, context: int, steps: int) -> float:
        if (streams, context) not in self.caches:
            _, cache = self._step(self._prompt(context), None)
            if streams > 1:
                cache.batch_repeat_interleave(streams)  # real copies, as if the prompts differed
            self.caches[streams, context] = cache
        # The steps run on a copy, as a window or a recurrent state cannot be wound back.
        cache, tokens = copy.deepcopy(self.caches[streams, context]), self._prompt(streams).T
        start = perf_counter()
        for _ in range(steps):
            tokens, cache = self._step(tokens, cache)
        return streams * steps / (perf_counter() - start)

    def _prompt(self, tokens: int) -> torch.Tensor:
        return torch.randint(self.model.config.vocab_size, (1, tokens))

    def _step(self, tokens: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        output = self.model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        return output.logits.argmax(-1), output.cache


def main(name: str, threads: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    torch.set_num_threads(int(threads))
    peer = functools.cache(lambda dtype: Peer(name, dtype))
    with torch.inference_mode():
        for line in sys.stdin:
            dtype, method, *arguments = json.loads(line)
            print(getattr(peer(dtype), method)(*arguments), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
