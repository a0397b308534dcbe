"""Which tests start first, and which of them `--quick` leaves out."""

import pytest

SLOW = (
    "tests/kvrelay/test_install.py",
    "tests/simulation",
    "tests/gpu_check",
    "tests/engine/kernels/cuda",
    "tests/node/test_every_model.py",
    "tests/cluster",
    "tests/kvrelay/test_serve.py",
    "tests/benchmarks/test_quick_runs.py",
    "tests/benchmarks/test_suites.py",
    "tests/proxy/models/test_rollouts.py",
    "tests/benchmarks/test_formats.py",
    "tests/deploy",
    "tests/proxy/dashboard/test_page.py",
    "tests/proxy/dashboard/test_page_in_use.py",
    "tests/transfer",
    "tests/agents",
    "tests/doctor",
    "tests/soak",
    "tests/fuzz",
    "tests/node/test_stalls.py",
    "tests/node/test_loop.py",
    "tests/node/test_split.py",
    "tests/node/test_states.py",
    "tests/node/test_stages.py",
    "tests/node/test_homes.py",
    "tests/node/test_topologies.py",
    "tests/node/test_drafters.py",
    "tests/node/test_encrypted_handoff.py",
    "tests/engine/test_drafters.py",
    "tests/planner/test_profiles.py",
    "tests/planner/test_commands.py",
    "tests/planner/test_timed.py",
    "tests/engine/test_scheduler_properties.py",
    "tests/engine/test_models.py",
    "tests/engine/test_parallel.py",
    "tests/engine/test_stages.py",
    "tests/engine/test_expert_parallel.py",
    "tests/engine/weights/test_formats.py",
    "tests/engine/test_hybrid_models.py",
    "tests/engine/test_sparse_models.py",
    "tests/kv_cache/tiers/test_process.py",
    "tests/kvrelay/test_cli.py",
    "tests/api/test_costs.py",
    "tests/proxy/test_shares.py",
    "tests/test_hangs.py",
    "tests/test_warm_starts.py",
)
"""Files and folders that take long, roughly the longest first."""

quick = False
"""Whether pytest was given `--quick`."""


def place_in_queue(item):
    """Slow files go first, so that the workers end together on short ones."""
    path = item.nodeid.partition("::")[0]
    places = (place for place, slow in enumerate(SLOW) if f"{path}/".startswith(f"{slow}/"))
    return next(places, len(SLOW))


def skip_if_quick():
    """The rigs that start a service or a server call this, so a new test needs no marker."""
    if quick:
        pytest.skip("--quick starts no service or server")
