"""A group of a node's ranks: a stage's tensor-parallel group, or one rank of each stage.

Every rank here is a rank of that group, never one of the node.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

import torch

from engine.errors import StartupError
from engine.rendezvous import Rendezvous
from engine.topology import Topology
from kv_cache.homes import ONLY_HOME, Home

_LONGEST_WAIT = timedelta(minutes=30)
"""It outlasts another rank's loading, compiling or step. Heartbeats find a frozen rank sooner."""


def share_of(size: int, rank: int, ranks: int) -> range:
    """A rank's part of `size` items. Parts differ by at most one item."""
    return range(size * rank // ranks, size * (rank + 1) // ranks)


class Parallel:
    """All ranks must make the same calls in the same order.

    A call raises RuntimeError when a peer has died, or has not answered for half an hour.
    """

    def __init__(self, rank: int, ranks: int, group: Any, in_rank_order: bool = True) -> None:
        self.rank = rank
        self.ranks = ranks
        self.in_rank_order = in_rank_order
        """Whether `sum` must be batch-invariant. On the CPU it always is."""
        self.whole_experts = False
        """Whether a rank holds some of the routed experts, rather than a part of each."""
        self.home = ONLY_HOME
        self._group = group

    @classmethod
    def single(cls) -> "Parallel":
        return cls(0, 1, None)

    @classmethod
    def join(
        cls,
        rank: int,
        ranks: int,
        rendezvous: Rendezvous,
        timeout: float,
        device: torch.device | None = None,
        in_rank_order: bool = True,
    ) -> "Parallel":
        """Wait up to `timeout` seconds for all ranks to meet."""
        if ranks == 1:
            return cls.single()
        if device is not None and device.type == "cuda":
            group = _join_gpus(rank, ranks, rendezvous, timeout, device)
            return CollectiveParallel(rank, ranks, group, in_rank_order)
        # A group of our own, not torch's default one: that would be global to the process, and
        # would listen on the host's public address.
        dist: Any = torch.distributed  # its stubs leave out these classes
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        with ThreadPoolExecutor(1, initializer=_never_preempt) as starter:
            listening = starter.submit(gloo.create_device, hostname=rendezvous.address)
        options._devices = [listening.result()]
        options._timeout = timedelta(seconds=timeout)
        options._threads = 1
        try:
            return cls(rank, ranks, gloo(rendezvous.open(ranks, timeout), rank, ranks, options))
        except RuntimeError as error:
            raise StartupError(
                f"rank {rank} did not meet the other ranks within {timeout:g} s: {error}"
            ) from error

    def within(self, topology: Topology) -> Self:
        """Share out the experts and the blocks as this topology does."""
        self.whole_experts = topology.expert_parallel
        self.home = Home(self.rank % topology.homes, topology.homes)
        return self

    @property
    def by_heads(self) -> "Parallel":
        """The ranks that split attention's heads. A home has them all, for its own sequences."""
        return Parallel.single() if self.home.homes > 1 else self

    def close(self) -> None:
        self._group = None

    def once(self, term: torch.Tensor | None) -> torch.Tensor | None:
        """A term that all ranks know, as this rank must add it to its part of a `sum`."""
        return term if self.rank == 0 else None

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        """The sum of all ranks' parts, the same on each.

        It adds in rank order. An all-reduce would pick each element's order by its place in the
        buffer, so a token's result would depend on its batch.
        """
        if self.ranks == 1:
            return part
        first, second, *later = self.gather_all(part)
        total = first + second
        for term in later:
            total += term
        return total

    def gather_all(self, part: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's part, in rank order, on each. The parts must have one shape."""
        part = part.contiguous()
        parts = [
            part if peer == self.rank else torch.empty_like(part) for peer in range(self.ranks)
        ]
        peers = [peer for peer in range(self.ranks) if peer != self.rank]
        # Direct sends take one hop, and skip the worker thread that runs gloo's collectives.
        receives = [self._group.recv([parts[peer]], peer, 0) for peer in peers]
        self.send([part], peers)
        self.wait(receives)
        return parts

    def gather_columns(self, part: torch.Tensor, columns: int) -> torch.Tensor:
        """Rank 0 gets [rows, columns] from each rank's `share_of` them; the others, their part."""
        if self.rank > 0:
            self.send([part.contiguous()], [0])
            return part
        parts = [part]
        for peer in range(1, self.ranks):
            parts.append(part.new_empty(len(part), len(share_of(columns, peer, self.ranks))))
            self.receive(parts[-1:], peer)
        return torch.cat(parts, dim=1) if self.ranks > 1 else part

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite a contiguous tensor with rank 0's, and return it."""
        # As in `gather_all`, plain sends avoid the hand-over to gloo's worker thread.
        if self.rank == 0:
            self.send([tensor], list(range(1, self.ranks)))
        else:
            self.receive([tensor], 0)
        return tensor

    def send(self, tensors: list[torch.Tensor], peers: list[int]) -> None:
        self.wait([self.start_send(tensor, peer) for tensor in tensors for peer in peers])

    def start_send(self, tensor: torch.Tensor, peer: int) -> Any:
        """Keep the result, and leave the tensor alone, until `wait` has returned for it."""
        return self._group.send([tensor], peer, 0)

    def receive(self, tensors: list[torch.Tensor], peer: int) -> None:
        self.wait([self._group.recv([tensor], peer, 0) for tensor in tensors])

    def wait(self, works: list[Any]) -> None:
        for work in works:
            # Otherwise gloo would apply the timeout of `join`, which cannot be changed afterwards.
            work.wait(_LONGEST_WAIT)


class CollectiveParallel(Parallel):
    """For GPUs. Its sums are collectives, which a CUDA graph can hold.

    Under NCCL, `wait` only orders the current stream behind a call. The host goes on.
    """

    def wait(self, works: list[Any]) -> None:
        for work in works:
            work.wait()  # With a timeout, it would block the host.

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        self._group.broadcast(tensor, 0).wait()
        return tensor

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        """It may overwrite `part`."""
        if self.ranks > 2 and self.in_rank_order:  # with two, a + b is b + a
            return self._sum_by_shares(part)
        part = part.contiguous()
        self._group.allreduce([part]).wait()
        return part

    def _sum_by_shares(self, part: torch.Tensor) -> torch.Tensor:
        """Each rank adds up one share of the values in rank order, and hands it to the others.

        That moves the bytes of a ring all-reduce.
        """
        values = part.contiguous().view(-1)
        if spare := -len(values) % self.ranks:
            values = torch.nn.functional.pad(values, (0, spare))
        terms = torch.empty_like(values)
        self._group.alltoall_base(terms, values, [], []).wait()
        total, *later = terms.chunk(self.ranks)
        for term in later:
            total += term
        self._group._allgather_base(values, total).wait()
        return values[: part.numel()].view(part.shape)

    def gather_all(self, part: torch.Tensor) -> list[torch.Tensor]:
        parts = part.new_empty(self.ranks, *part.shape)
        self._group._allgather_base(parts.flatten(0, 1), part.contiguous()).wait()
        return list(parts)


def _join_gpus(
    rank: int, ranks: int, rendezvous: Rendezvous, timeout: float, device: torch.device
) -> Any:
    dist: Any = torch.distributed
    if not dist.is_nccl_available():
        raise StartupError(f"ranks on GPUs need NCCL, which torch {torch.__version__} lacks")
    rendezvous.confine_nccl()
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _LONGEST_WAIT  # When this runs out, NCCL's watchdog ends the process.
    options.group_name = rendezvous.group
    try:
        store = rendezvous.open(ranks, timeout)
        store.set(f"here-{rank}", "yes")
        store.wait([f"here-{peer}" for peer in range(ranks)])  # NCCL itself would wait for ever
        store.set_timeout(options._timeout)
        with torch.cuda.device(device):
            group = dist.ProcessGroupNCCL(store, rank, ranks, options)
            # The first call connects, and takes NCCL's memory before the cache is sized.
            group.allreduce([torch.zeros(1, device=device)]).wait()
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise StartupError(f"rank {rank} could not join the others over NCCL: {error}") from error
    return group


def _never_preempt() -> None:
    """Set a policy that gloo's socket thread inherits from the thread that starts it.

    That thread spins on a lock that the sender holds. If it took the core from the sender on
    waking, it would spin out a whole time slice: milliseconds for a sum of microseconds.
    """
    with suppress(OSError, AttributeError):  # only a hint, and only on Linux
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
