"""How many blocks the paged cache and the inbox get, given the memory that is left for them."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from engine.errors import StartupError
from engine.settings import EngineSettings
from kv_cache.layout import KVLayout
from kv_cache.manager import blocks_to_serve


@dataclass(frozen=True)
class MemoryPlan:
    """Of one rank."""

    kv_blocks: int
    inbox_blocks: int

    @classmethod
    def common(cls, plans: Sequence["MemoryPlan"]) -> "MemoryPlan":
        """What fits wherever one of these does. A block has the same number on all ranks."""
        return cls(min(each.kv_blocks for each in plans), min(each.inbox_blocks for each in plans))


@dataclass(frozen=True)
class GpuMemory:
    """Bytes of one rank's GPU, after the profiling step."""

    total: int
    free: int
    held: int
    """What this rank holds already."""
    steps: int
    """What must stay free for steps, graphs, sampling and copies."""

    def limit(self, share: float) -> int:
        return min(self.free + self.held, int(self.total * share))

    def room(self, share: float) -> int:
        return self.limit(share) - self.held - self.steps


def plan_gpu_memory(
    settings: EngineSettings,
    layout: KVLayout,
    max_model_len: int,
    gpu: GpuMemory,
    shadow_bytes: int = 0,
) -> MemoryPlan:
    """Size the KV buffers to fill what the weights and the steps leave of each rank's GPU."""
    block_bytes = len(layout.heads_of(0, settings.tensor_parallel_size)) * layout.unit_bytes
    block_bytes += shadow_bytes
    limit = gpu.limit(settings.gpu_memory_share)
    source = "are free" if limit == gpu.free + gpu.held else "are this node's --gpu-memory-share"
    account = (
        f"{gib_or_mib(limit)} of the GPU {source}; the weights and the runtime take "
        f"{gib_or_mib(gpu.held)}, the steps {gib_or_mib(gpu.steps)}"
    )
    sizes = BufferSizes(settings, layout, max_model_len, block_bytes, share=1.0)
    return sizes.fit(gpu.room(settings.gpu_memory_share) // block_bytes, account)


@dataclass(frozen=True)
class BufferSizes:
    """The arithmetic of a plan, in blocks of one rank. A context must fit into one home."""

    settings: EngineSettings
    layout: KVLayout
    context: int
    block_bytes: int
    share: float
    """The part of the room that the buffers take, unless options give their sizes."""

    def fit(self, room: int, account: str) -> MemoryPlan:
        """Plan for a `room` of blocks. An error quotes `account`, which says where memory went."""
        asked = self.settings.kv_cache_tokens
        least = self._to_serve(self.context)
        # The largest cache that leaves room for the smallest inbox.
        most = room - self._least_inbox()
        if asked is None:
            if least > most:
                raise StartupError(
                    f"too little memory for a context of {self.context} tokens, whose KV takes "
                    f"{gib_or_mib(least * self.block_bytes)}: {account}. {self._advice(most)}"
                )
            share = int(room * self.share) * 4 // 5  # the other fifth is the inbox
            cache = max(least, min(share, most, least * self.settings.max_num_seqs))
        else:
            cache = self._blocks(math.ceil(asked / self._homes))
            if cache > most:
                raise StartupError(
                    f"too little memory for --kv-cache-tokens {asked}, which with the inbox takes "
                    f"{gib_or_mib((cache + self._least_inbox()) * self.block_bytes)}: {account}. "
                    + self._advice(most, with_cache=True)
                )
            if cache < least:
                raise StartupError(
                    f"a context of {self.context} tokens does not fit --kv-cache-tokens {asked}; "
                    f"it needs {self._homes * self._tokens(least, round_up=True)}"
                    f"{self._for_states()}{self._for_homes()}. {self._advice(cache)}"
                )
        if self.settings.inbox_tokens is not None:
            return MemoryPlan(cache, self._least_inbox())
        # A push may fill only part of the inbox, so a whole context needs a third more.
        handoff = self._blocks(self.context) + self.layout.state_blocks
        wanted = max(cache // 4, math.ceil(handoff * 4 / 3))
        return MemoryPlan(cache, max(self._least_inbox(), min(wanted, room - cache)))

    @property
    def _homes(self) -> int:
        settings = self.settings
        return self.layout.homes(settings.tensor_parallel_size, settings.enable_expert_parallel)

    def _for_homes(self) -> str:
        homes = self._homes
        return f", since a sequence's KV lies on one of {homes} ranks" if homes > 1 else ""

    def _for_states(self) -> str:
        tokens = self._tokens(2 * self.layout.state_blocks, round_up=True)
        return f", of which a recurrent state and its copy take {tokens}" if tokens else ""

    def _advice(self, blocks: int, with_cache: bool = False) -> str:
        longest = bisect_right(range(1, self.context + 1), blocks, key=self._to_serve)
        if longest < 2:
            return "No context fits: give the cache more memory, or serve a smaller model"
        options = [f"--kv-cache-tokens {self._homes * self._tokens(blocks)}"] if with_cache else []
        if longest < self.context:
            options.append(f"--max-model-len {longest}")
        return f"{' '.join(options)} would fit"

    def _least_inbox(self) -> int:
        asked = self.settings.inbox_tokens
        return 8 * len(self.layout.groups) if asked is None else self._blocks(asked)

    def _to_serve(self, tokens: int) -> int:
        return blocks_to_serve(self.layout, tokens, self.settings.max_num_batched_tokens)

    def _blocks(self, tokens: int) -> int:
        return math.ceil(tokens / self.layout.block_size) * len(self.layout.groups)

    def _tokens(self, blocks: int, round_up: bool = False) -> int:
        rows = blocks / len(self.layout.groups)
        return (math.ceil(rows) if round_up else int(rows)) * self.layout.block_size


def gib_or_mib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
