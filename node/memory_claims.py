"""Shares a host's memory among the nodes that run on it.

Cache pages are touched lazily, so free memory does not show what a neighbour is about to take.
Each node therefore writes a *claim* into the runtime folder, and keeps it locked while it lives.
"""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from engine.errors import StartupError
from engine.sizing import BufferSizes, MemoryPlan, gib_or_mib
from kv_cache.layout import KVLayout
from kv_cache.shares import Share
from node.cgroups import memory_room
from node.runtime_folder import runtime_folder
from node.settings import NodeSettings

RANK_BYTES = 500 * 10**6
"""What a rank needs besides weights and KV: the interpreter, libraries and activations."""
CACHE_SHARE = 0.5
"""The part of its spare memory that a node gives to KV buffers unless told their size."""


class _Claim(msgspec.Struct):
    bytes: int
    pid: int
    pid_namespace: int
    cgroups: list[int]
    """Inodes of the cgroups that limit it, which are the same in every container."""


_own_claims: list[BinaryIO] = []


def unclaimed_memory() -> int:
    """Bytes that are free, within every cgroup limit, and that no live node is counting on."""
    with _claims_locked() as folder:
        return _unclaimed(folder)


def running_nodes() -> int:
    """How many nodes have a claim on this host's memory."""
    with _claims_locked() as folder:
        return len(list(_live_claims(folder)))


def plan_memory(
    settings: NodeSettings,
    shares: list[Share],
    weight_bytes: int,
    max_model_len: int,
    shadow_bytes: int = 0,
    claim: bool = True,
) -> MemoryPlan:
    """Size the KV buffers, and claim the memory for as long as this process lives.

    `shares` and `weight_bytes` are those of this host's ranks.
    """
    ranks, layout = len(shares), shares[0].layout
    block_bytes = sum(share.block_bytes + shadow_bytes for share in shares)
    tier_bytes = settings.tier_memory(layout, ranks)
    fixed = weight_bytes + tier_bytes + ranks * RANK_BYTES
    with _claims_locked() as folder:
        while _own_claims:
            _own_claims.pop().close()
        # What this process already holds is part of `fixed`, and must not be counted twice.
        limit = _unclaimed(folder) + min(fixed, _touched(os.getpid()))
        source = "are free"
        if settings.memory_budget is not None and settings.memory_budget < limit:
            limit, source = settings.memory_budget, "are this node's share of --memory-budget"
        account = (
            f"{gib_or_mib(limit)} {source}; the weights take {gib_or_mib(weight_bytes)}, "
            + (f"the cache tiers {gib_or_mib(tier_bytes)}, " if tier_bytes else "")
            + f"the runtime {gib_or_mib(ranks * RANK_BYTES)}"
        )
        sizes = BufferSizes(settings, layout, max_model_len, block_bytes, CACHE_SHARE)
        plan = sizes.fit((limit - fixed) // block_bytes, account)
        if claim:
            _claim(folder, fixed + (plan.kv_blocks + plan.inbox_blocks) * block_bytes)
    return plan


def claim_beside_gpu(settings: NodeSettings, layout: KVLayout, claim: bool = True) -> None:
    """Claim the host memory of a node whose weights and KV are on GPUs."""
    ranks = settings.ranks // settings.nnodes
    runtime, tier_bytes = ranks * RANK_BYTES, settings.tier_memory(layout, ranks)
    with _claims_locked() as folder:
        limit = _unclaimed(folder) + min(runtime, _touched(os.getpid()))
        limit = min(limit, settings.memory_budget or limit)
        if tier_bytes + runtime > limit:
            raise StartupError(
                f"too little memory: this node may take {gib_or_mib(limit)} of the host's; "
                f"the cache tiers take {gib_or_mib(tier_bytes)}, the runtime {gib_or_mib(runtime)}"
            )
        if claim:
            _claim(folder, tier_bytes + runtime)


@contextmanager
def _claims_locked() -> Iterator[Path]:
    folder = runtime_folder()
    with (folder / "claims.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def _claim(folder: Path, size: int) -> None:
    file = (folder / f"{uuid.uuid4().hex}.claim").open("wb", buffering=0)
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(msgspec.json.encode(_Claim(size, os.getpid(), _pid_namespace(), [*memory_room()])))
    _own_claims.append(file)


def _live_claims(folder: Path) -> Iterator[_Claim]:
    for path in folder.glob("*.claim"):
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield msgspec.json.decode(file.read(), type=_Claim)
            else:
                path.unlink()


def _unclaimed(folder: Path) -> int:
    host = psutil.virtual_memory().available
    cgroups = memory_room()
    for claim in _live_claims(folder):
        # A node in another container cannot be looked at, so all of its claim counts.
        visible = claim.pid_namespace == _pid_namespace()
        pending = max(0, claim.bytes - (_touched(claim.pid) if visible else 0))
        host -= pending
        for shared in cgroups.keys() & claim.cgroups:
            cgroups[shared] -= pending
    return max(0, min([host, *cgroups.values()]))


def _touched(pid: int) -> int:
    """Private memory of a process and its ranks."""
    total = 0
    with suppress(psutil.Error):
        main = psutil.Process(pid)
        for process in (main, *main.children()):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino
