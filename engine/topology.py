"""Which of a node's ranks holds which layers, and on which host it runs. It loads no torch.

A node has one or more *stages*, each with a range of layers and a tensor-parallel group of ranks.
Ranks are numbered from the last stage back to the first. So rank 0, which shares the node's own
process with the sampler, is the one that has the logits.
"""

from collections.abc import Container
from typing import NamedTuple

from msgspec import Struct

from engine.errors import StartupError
from kv_cache.homes import Home
from kv_cache.layout import KVLayout
from kv_cache.shares import Share, Stage


class Place(NamedTuple):
    stage: int
    """Stage 0 has the embedding and the first layers."""
    layers: range
    tensor_rank: int
    """Its rank within the stage's tensor-parallel group."""


class Topology(Struct, frozen=True):
    cuts: tuple[int, ...]
    """Each stage's first layer, and then the number of layers."""
    tensor_size: int = 1
    """Ranks in a stage."""
    expert_parallel: bool = False
    hosts: int = 1
    homes: int = 1
    """Among how many of a stage's ranks the blocks are divided: all, or with 1, none."""

    @property
    def stages(self) -> int:
        return len(self.cuts) - 1

    @property
    def ranks(self) -> int:
        return self.stages * self.tensor_size

    def place(self, rank: int) -> Place:
        stage = self.stages - 1 - rank // self.tensor_size
        return Place(stage, range(*self.cuts[stage : stage + 2]), rank % self.tensor_size)

    def share(self, layout: KVLayout, rank: int) -> Share:
        """What the rank holds of the KV cache."""
        _, layers, tensor_rank = self.place(rank)
        stage = Stage(layers.start, layers.stop, self.cuts[-1]) if self.stages > 1 else None
        heads = layout.heads_of(tensor_rank, self.tensor_size)
        homes = layout.homes(self.tensor_size, self.expert_parallel)
        return Share(layout, heads, stage, Home(tensor_rank % homes, homes))

    def owners(self, layout: KVLayout) -> list[int]:
        """The ranks that move and store blocks: the first of each set that holds the same share.

        The other ranks of a set are replicas. They get loaded blocks through `StepPlan.shares`.
        """
        firsts: dict[Share, int] = {}
        for rank in range(self.ranks):
            firsts.setdefault(self.share(layout, rank), rank)
        return list(firsts.values())

    def ranks_of(self, stage: int) -> range:
        first = (self.stages - 1 - stage) * self.tensor_size
        return range(first, first + self.tensor_size)

    def ranks_on(self, host: int) -> range:
        count = self.ranks // self.hosts
        return range(host * count, (host + 1) * count)

    def host_of(self, rank: int) -> int:
        return rank * self.hosts // self.ranks


def cut_layers(layers: int, stages: int, joined: Container[int] = ()) -> tuple[int, ...]:
    """The most even `Topology.cuts`. A layer in `joined` must stay with the one before it."""
    starts = [layer for layer in range(layers) if layer not in joined]
    if stages > len(starts):
        sharing = ", of which some share an indexer" if len(starts) < layers else ""
        raise StartupError(
            f"a pipeline-parallel size of {stages} is too large for this model's {layers} "
            f"layers{sharing}. The most is {len(starts)}"
        )
    cuts = [0]
    for stage in range(1, stages):
        # Rounding up spares the last stage, which also has the head and the sampler.
        even = -(-layers * stage // stages)
        possible = starts[starts.index(cuts[-1]) + 1 : len(starts) - (stages - 1 - stage)]
        cuts.append(min(reversed(possible), key=lambda start: abs(start - even)))
    return (*cuts, layers)
