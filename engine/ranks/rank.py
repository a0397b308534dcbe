"""One rank, on a CPU or a GPU: its shard of the model, its share of the cache, and its tiers."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from engine.kernels.interface import Kernels
from engine.kernels.select import select_kernels
from engine.parallel import Parallel
from engine.plan import StepPlan
from engine.ranks.commands import Command, Result
from engine.ranks.draft_setup import draft_share, load_drafter
from engine.ranks.drafter import RankDrafter
from engine.ranks.range_commands import Pack
from engine.ranks.runner import Runner
from engine.ranks.stage import Stage
from engine.ranks.tier_commands import handle_tiers
from engine.ranks.tier_links import open_tiers
from engine.rendezvous import Rendezvous
from engine.sampling.drafts import Drafted
from engine.settings import EngineSettings
from engine.sizing import MemoryPlan
from engine.streams import Stream
from engine.topology import Topology
from kv_cache.checksum import Unit
from kv_cache.keys import KEY_BYTES, BlockRef
from kv_cache.layout import KVLayout
from kv_cache.memory import Memory

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Sampled(Protocol[T_co]):
    """The draws of one step, which may still be running on the device."""

    @property
    def tokens(self) -> Tensor:
        """int64 [sampled rows], on the logits' device. The next step's negative tokens index it."""

    def read(self) -> T_co:
        """Called once, off the event loop, after the step has ended on the device."""


Sample = Callable[[Tensor, Drafted | None], Sampled[T]]
"""Called on the compute thread with a step's logits, right after the step was enqueued."""


class RankSetup(Struct, kw_only=True):
    """What a host has worked out for its ranks."""

    folder: str
    base_folder: str
    """The node resolves both folders once, so a push to the hub cannot give ranks two versions."""
    layout: KVLayout
    topology: Topology
    max_model_len: int
    memory: MemoryPlan | None
    """None on GPUs, where the ranks size the cache after they have measured a step."""
    gpus: list[int]
    """One for each of the host's ranks, or none."""
    threads: int
    rendezvous: Rendezvous
    address: str
    """The address on which the ranks move KV."""
    advertised_host: str = ""
    """Where other nodes reach that address, if not at the address itself."""
    draft_folders: tuple[str, str] | None = None
    """A draft model's two folders."""


class Rank:
    """Only an owner has an `inbox` and handles commands."""

    def __init__(self, settings: EngineSettings, setup: RankSetup, index: int) -> None:
        device = f"cuda:{setup.gpus[index % len(setup.gpus)]}" if setup.gpus else "cpu"
        kernels = select_kernels(settings.kernels, setup.threads, device, settings.batch_invariant)
        self.kernels = kernels.name
        self.draft_share = 0.0
        # The host's sampler would have to wait for the device before the next step is enqueued.
        self.samples_on_device = self._asynchronous = kernels.asynchronous
        self._stream = Stream(kernels.device)
        self._compute = ThreadPoolExecutor(1, "compute", self._stream.enter)
        self._waiter = ThreadPoolExecutor(1, "step-end")
        self._pack_stream = Stream(kernels.device, urgent=True)
        self._packer = ThreadPoolExecutor(1, "pack", self._pack_stream.enter)
        self._samples: Tensor | None = None
        """The tokens that the last step sampled. Only the first rank has them."""
        # torch keeps GPU memory and handles by thread and stream, so load where the steps will run.
        self._compute.submit(self._load, settings, setup, index, kernels).result()
        if self.inbox is not None:
            _warm_up_copies(self.cache, self.inbox)
            address, exchange = setup.rendezvous.address, self._stage.exchange
            self._tiers = open_tiers(settings, setup.topology, index, self.cache, address, exchange)

    def run(self, plan: StepPlan, sample: Sample[T] | None) -> Future[T | None]:
        """Run a step, and give what `sample(logits).read()` returns. Steps run in order."""
        if not self._asynchronous:
            return self._compute.submit(lambda: self._enqueue(plan, sample)())
        # A second thread waits for the device, so the compute thread can enqueue the next step.
        enqueued = self._compute.submit(self._enqueue, plan, sample)
        return self._waiter.submit(lambda: enqueued.result()())

    def handle(self, command: Command) -> Future[Result]:
        if isinstance(command, Pack):
            return self._packer.submit(self._pack, command)
        return handle_tiers(self._tiers, self._compute, command)

    def _pack(self, command: Pack) -> Result:
        self._runner.pack(command.parcels)
        for bundle in command.bundles:
            assert self._drafter is not None
            self._drafter.shadows.pack(bundle)
        self._pack_stream.finish()
        return Result()

    def _enqueue(self, plan: StepPlan, sample: Sample[T] | None) -> Callable[[], T | None]:
        """Returns a function that waits for the step's end, and then reads its samples."""
        previous = self._previous_samples(plan)
        if self._drafter:
            logits, drafted = self._drafter.run(plan, previous)
        else:
            logits, drafted = self._runner.run(plan, previous), None
        sampled = None if sample is None else sample(logits, drafted)
        if sampled is not None:  # Bundles are unpacked between a step and one that runs ahead.
            self._samples = sampled.tokens
        wait = self._stream.mark()

        def finish() -> T | None:
            wait()
            return None if sampled is None else sampled.read()

        return finish

    def _previous_samples(self, plan: StepPlan) -> Tensor | None:
        """The last step's samples, as far as the plan's negative tokens name them."""
        count = max((-row.tokens[0] for row in plan.rows if row.tokens), default=0)
        if count <= 0:
            return None
        if self._parallel.ranks == 1:
            return self._samples
        if self._parallel.rank == 0:
            assert self._samples is not None
            samples = self._samples[:count]
        else:
            samples = torch.empty(count, dtype=torch.int64, device=self._stream.device)
        return self._parallel.broadcast(samples)

    def _load(
        self, settings: EngineSettings, setup: RankSetup, index: int, kernels: Kernels
    ) -> None:
        layout, device = setup.layout, kernels.device
        share = setup.topology.share(layout, index)
        self._parallel, self._stage = _join(setup, index, kernels, settings.batch_invariant)
        checkpoint = Checkpoint.open(setup.folder, base_folder=setup.base_folder)
        self._runner = Runner(
            checkpoint, share.local, kernels, self._parallel, setup.max_model_len, self._stage
        )
        self.weight_bytes = self._runner.weight_bytes
        self._drafter: RankDrafter | None = None
        if config := settings.rank_drafter:
            folders = setup.draft_folders
            self._drafter = load_drafter(config, folders, checkpoint, self._runner, kernels)
            self.weight_bytes += self._drafter.weight_bytes
        self.hidden_bytes = 4 * self._runner.hidden_size
        budget, seqs = settings.max_num_batched_tokens, settings.max_num_seqs
        # Prompts get a quarter of the budget even when the streams alone exceed it.
        max_tokens = max(budget, seqs + -(-budget // 4))
        if setup.memory is not None:
            self.memory = setup.memory
        else:
            from engine.ranks.gpu_sizing import size_buffers  # it imports Triton, which is an extra

            self.memory = size_buffers(settings, self._runner, self._drafter, max_tokens)
        try:
            self.cache = kernels.allocate(share, self.memory.kv_blocks)
            self.inbox: Memory | None = None
            if index in setup.topology.owners(layout):
                self.inbox = kernels.allocate(share, self.memory.inbox_blocks)
            self._runner.attach(torch.as_tensor(self.cache.data), settings.most_stream_tokens)
            if self._drafter:
                self._drafter.attach(settings.most_stream_tokens)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"too little memory on {device}, of which another process may just have taken "
                "some. Lower --gpu-memory-share or --kv-cache-tokens."
            ) from error
        self._stream.finish()
        if self._drafter:
            self.draft_share = draft_share(self._drafter, self._runner, self._stream)


def _join(
    setup: RankSetup, index: int, kernels: Kernels, in_rank_order: bool
) -> tuple[Parallel, Stage]:
    """Meet the other ranks of this rank's stage, and then those with its place in the others."""
    topology, device = setup.topology, kernels.device
    stage, layers, rank = topology.place(index)
    # The others may still be waiting for a GPU's compiler, or for their host's start.
    timeout = 600.0 if kernels.asynchronous or topology.hosts > 1 else 20.0
    within, across = setup.rendezvous.of(f"stage-{stage}"), setup.rendezvous.of(f"link-{rank}")
    parallel = Parallel.join(rank, topology.tensor_size, within, timeout, device, in_rank_order)
    link = Parallel.join(stage, topology.stages, across, timeout, device)
    return parallel.within(topology), Stage(layers, link, device)


def _warm_up_copies(cache: Memory, inbox: Memory) -> None:
    """Copy one empty block each way, so that no hand-off or tier waits for a GPU's compiler."""
    ref = BlockRef(bytes(KEY_BYTES), 0, 0, 1, 0)
    cache.unpack(inbox, [ref], [0])
    units = [Unit(ref, cache.heads.start, np.empty(cache.layout.unit_bytes, np.uint8))]
    cache.copy_out(units)
    cache.copy_in(units)
