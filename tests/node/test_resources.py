import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from engine.errors import StartupError
from engine.topology import Topology
from kv_cache.layout import KVLayout, StateLayout, group_layers
from kv_cache.tiers.settings import TierError
from kv_cache.tiers.tier_set import check_sizes
from node import memory_claims
from node.cgroups import usable_cores
from node.memory_claims import RANK_BYTES, plan_memory, unclaimed_memory
from node.runtime_folder import runtime_folder
from node.settings import NodeSettings

MIB, GIB = 2**20, 2**30
FREE = 64 * GIB
WEIGHTS = GIB


def layout(windows=(None,) * 32, kv_heads=4):
    """By default, a block of 16 tokens is 1 MiB."""
    groups = group_layers(list(windows))
    shape = {"block_size": 16, "kv_heads": kv_heads, "planes": 2, "width": 128}
    return KVLayout(**shape, groups=groups, config="c", weights="w")


def plan(context=4096, model=None, **options):
    settings = NodeSettings(model="m", **options)
    topology = Topology((0, 32), settings.ranks)
    shares = [topology.share(model or layout(), rank) for rank in range(topology.ranks)]
    return plan_memory(settings, shares, WEIGHTS, context)


def budget(spare_mib, ranks=1):
    return WEIGHTS + ranks * RANK_BYTES + spare_mib * MIB


@pytest.fixture(autouse=True)
def cgroups(tmp_path, monkeypatch):
    """A machine with 64 GiB free, and a function that gives it cgroup files."""
    monkeypatch.setenv("KVRELAY_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setattr(
        memory_claims.psutil, "virtual_memory", lambda: SimpleNamespace(available=FREE)
    )
    monkeypatch.setattr("node.cgroups.CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr("node.cgroups.OWN_CGROUPS", tmp_path / "own")

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_the_default_takes_half_of_the_spare_memory_and_a_fifth_of_that_is_inbox():
    made = plan(memory_budget=budget(10_000))
    assert (made.kv_blocks, made.inbox_blocks) == (4000, 1000)


def test_the_default_holds_no_more_than_the_running_sequences_can_fill():
    made = plan(max_num_seqs=2)
    assert (made.kv_blocks, made.inbox_blocks) == (2 * 256, 342)


def test_a_tight_budget_goes_to_one_whole_context_first():
    made = plan(memory_budget=budget(270))
    assert (made.kv_blocks, made.inbox_blocks) == (256, 14)


def test_sizes_in_tokens_count_every_group():
    made = plan(100, layout([None, 64, 64]), kv_cache_tokens=161, inbox_tokens=17)
    assert (made.kv_blocks, made.inbox_blocks) == (11 * 3, 2 * 3)


def test_a_recurrent_state_has_room_in_the_cache_the_inbox_and_the_tiers(tmp_path):
    model = replace(layout(), state=StateLayout(75, layout().unit_bytes))
    made = plan(model=model, max_num_seqs=2)
    assert (made.kv_blocks, made.inbox_blocks) == (2 * (256 + 2 * 75), 442)
    with pytest.raises(StartupError, match="needs 6496, of which a recurrent state and its copy"):
        plan(model=model, kv_cache_tokens=4096)
    settings = NodeSettings(model="m", disk_cache=tmp_path)
    assert settings.staging_size(model) // MIB == 64 + 2 * 75
    for option in ("cpu_cache", "disk_cache_size", "cache_staging_size"):
        with pytest.raises(TierError, match="one block with the state"):
            check_sizes(settings.model_copy(update={option: 75 * MIB}), model)


def test_staging_is_counted_at_the_size_that_the_model_needs(tmp_path):
    staging = 64 * (MIB + 4 * 64)  # 1,024 tokens with their headers, which is above 48 MiB
    assert plan(memory_budget=budget(270) + staging, disk_cache=tmp_path).inbox_blocks == 14


def test_the_host_tier_and_replicated_heads_are_counted():
    assert plan(memory_budget=budget(11_000), cpu_cache=1000 * MIB).kv_blocks == 4000
    one_head = layout(kv_heads=1)
    assert plan(model=one_head, memory_budget=budget(5000)).kv_blocks == 8000
    assert (
        plan(4096, one_head, memory_budget=budget(5000, 2), tensor_parallel_size=2).kv_blocks
        == 4000
    )


@pytest.mark.parametrize("model", [layout(), layout([None] * 16 + [128] * 16)])
@pytest.mark.parametrize("options", [{"memory_budget": budget(100)}, {"kv_cache_tokens": 1000}])
def test_a_context_that_does_not_fit_names_the_longest_that_does(model, options):
    with pytest.raises(StartupError) as refused:
        plan(8192, model, **options)
    longest = int(re.search(r"--max-model-len (\d+) would fit", str(refused.value))[1])
    assert plan(longest, model, **options).kv_blocks
    with pytest.raises(StartupError):
        plan(longest + 1, model, **options)


def test_a_cache_that_does_not_fit_names_one_that_does():
    with pytest.raises(StartupError, match=r"--kv-cache-tokens 15872 would fit"):
        plan(memory_budget=budget(1000), kv_cache_tokens=10**6)
    assert plan(memory_budget=budget(1000), kv_cache_tokens=15872).kv_blocks == 992


def test_weights_that_do_not_fit_are_accounted_for():
    with pytest.raises(StartupError, match=r"512 MiB .* the weights take 1.0 GiB.*No context fits"):
        plan(memory_budget=512 * MIB)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/box/cpu.max": "max 100000",
                "pod/cpu.max": "350000 100000",
                "pod/box/memory.max": "max",
                "pod/box/memory.current": GIB,
                "pod/memory.max": 8 * GIB,
                "pod/memory.current": 3 * GIB,
                "pod/memory.stat": f"anon 5\ninactive_file {GIB}",
            },
        ),
        (
            "4:memory:/hidden/by/the/container\n1:cpu,cpuacct:/box",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/box/cpu.cfs_quota_us": 350000,
                "cpu/box/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.usage_in_bytes": 3 * GIB,
                "memory/memory.stat": f"total_inactive_file {GIB}",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_at_any_level_apply(cgroups, monkeypatch, own, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert (usable_cores(), unclaimed_memory()) == (8, FREE)
    cgroups(own, files)
    assert (usable_cores(), unclaimed_memory()) == (3, 6 * GIB)


NEIGHBOUR = """
from node.memory_claims import plan_memory
from kv_cache.layout import KVLayout, group_layers
from kv_cache.shares import Share
from node.settings import NodeSettings
layout = KVLayout(block_size=16, kv_heads=4, planes=2, width=128,
                  groups=group_layers([None] * 32), config="c", weights="w")
shares = [Share(layout, range(4))]
plan_memory(NodeSettings(model="m", kv_cache_tokens=16 * 1024, inbox_tokens=16), shares, 0, 64)
input("claimed\\n")
touched = b"x" * 2**28
input("touched\\n")
"""


def test_a_neighbours_untouched_memory_is_taken_until_it_dies():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
        assert neighbour.stdout.readline() == b"claimed\n"
        before = unclaimed_memory()
        assert GIB < FREE - before < GIB + RANK_BYTES
        neighbour.stdin.write(b"\n")
        assert neighbour.stdout.readline() == b"touched\n"
        # On a real machine, free memory has now fallen by as much.
        assert unclaimed_memory() - before == pytest.approx(2**28, rel=0.1)
        neighbour.kill()
    assert unclaimed_memory() == FREE


def test_a_runtime_folder_that_others_can_write_is_refused():
    runtime_folder().chmod(0o777)
    with pytest.raises(StartupError, match="KVRELAY_RUNTIME_DIR"):
        runtime_folder()
