"""The first seeds of the simulation, and the evidence that it can be believed."""

import json
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from decode_node import peers
from decode_node.peers import Peers
from engine.plan import StepPlan
from engine.ranks.block_io import BlockIO
from engine.scheduler import Scheduler
from kv_cache import manager
from kv_cache.attention_types import SlidingWindow
from kv_cache.states import StateManager
from prefill_node.exports import Export
from prefill_node.leases import Leases
from proxy.dispatch.attempts import Attempts
from proxy.dispatch.failover import Failover
from proxy.dispatch.tracked_job import AttemptLog
from tests.simulation.scenario import EVENTS, HAZARDS
from tests.simulation.simulator import Simulator
from transfer.connections import Connections
from transfer.inbox import Inbox
from transfer.mover import Mover

SEEDS = 300
COMMAND = Path(__file__).parents[2] / "scripts" / "simulate"
PINS = Path(__file__).with_name("pinned_seeds.json")
"""For each planted fault, a seed that catches it."""

CONSEQUENCES = (
    *("messages lost", "late writes", "inbox_full", "preemptions", "rows run ahead"),
    *("requests hung up", "requests failed with kv_load_failed", "drains completed", "lease used"),
    *("failovers link_closed", "failovers silent", "failovers unhealthy", "failovers drain"),
    *("load_failures peer corrupt", "load_failures peer timeout", "load_failures peer peer_lost"),
    *("prompt_tokens local", "prompt_tokens pushed", "prompt_tokens pulled"),
    *("prompt_tokens offloaded", "store_fallbacks", "late reads", "states advanced"),
    *("routes split", "parcels unpacked", "load_failures peer full", "moves moved", "moves stayed"),
    *("accepted_tokens ngram", "accepted_tokens grammar", "accepted_tokens model"),
    *("copies between homes", "loaded_tokens local", "roles switched by the load"),
)


def simulate(*words, hash_seed=0):
    variables = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    return subprocess.run(
        [COMMAND, *map(str, words)], env=variables, capture_output=True, text=True
    )


def test_the_first_seeds_pass_and_meet_every_kind_of_fault():
    result = simulate("--count", SEEDS, "--processes", 2)
    print(result.stdout)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"seeds 0 to {SEEDS - 1}: 0 failed" in result.stdout
    counted = re.findall(r"^ *[\d,]+ (.*)$", result.stdout, re.MULTILINE)
    assert {*EVENTS, *HAZARDS, *CONSEQUENCES} - {*counted} == set()


def test_a_seed_runs_alike_in_any_process_and_after_any_other_seed():
    """There it is alone, with another hash seed and no torch. Here it follows others."""
    with Simulator() as simulator:
        digests = []
        for seed in (*range(30), *reversed(range(30))):
            simulator.run(seed)
            digests.append((simulator.world.digest, simulator.world.loop.now, seed))
    assert digests[:30] == digests[:29:-1]
    assert len({digest for digest, _, _ in digests}) == 30
    digest, _, longest = max(digests, key=lambda run: run[1])
    story = simulate("--replay", longest, hash_seed=12345).stdout
    assert story.endswith(f"seed {longest}: passed, digest {digest:08x}\n")
    assert "fault: " in story and "'type': 'Submit'" in story


def simulate_after(code, *words):
    """The command, in a process in which `code` has run first."""
    start = f"import sys, tests.simulation.__main__ as command\n{code}\nsys.exit(command.main())"
    words = [sys.executable, "-c", start, *map(str, words)]
    return subprocess.run(
        words, cwd=COMMAND.parents[1], capture_output=True, text=True, start_new_session=True
    )


def test_a_failure_prints_the_command_that_replays_it():
    plant = "import proxy.dispatch.failover as f; f.Failover.evacuate = lambda *arguments: None"
    result = simulate_after(plant, "--count", 20, "--processes", 1)
    failures = re.findall(r"FAILED, replay with `scripts/simulate (.*)`: (.*)", result.stdout)
    assert result.returncode == 1 and f"seeds 0 to 19: {len(failures)} failed" in result.stdout
    words, failure = failures[-1]
    replayed = simulate_after(plant, *words.split())
    assert replayed.returncode == 1 and f": {failure}" in replayed.stdout


def test_an_interrupted_run_counts_only_the_seeds_that_ended():
    signal_its_own_group = """
import os
add, command.PIECE = command.Summary.add, 5
command.Summary.add = lambda *arguments: (add(*arguments), os.killpg(0, 15))
"""
    result = simulate_after(signal_its_own_group, "--first", 7, "--count", 500, "--processes", 1)
    assert result.returncode == 128 + signal.SIGTERM
    assert "interrupted after 5 of 500 seeds\n" in result.stdout
    assert "seeds 7 to 11: 0 failed" in result.stdout


def nothing(*arguments):
    pass


def instead(owner, name, fault):
    """`fault` gets the real function first."""
    real = getattr(owner, name)
    return owner, name, lambda *arguments, **options: fault(real, *arguments, **options)


def accept_unchecked(real, mover, totals, sums):
    result = real(mover, totals, sums)
    result.count = len(totals) // len(mover._cache.heads)
    return result


def forget_the_output(real, attempts, tracked, *rest, **options):
    tracked.outputs = {choice: [] for choice in tracked.outputs}
    return real(attempts, tracked, *rest, **options)


def keep_dead_links(real, known):
    links = {url: t for url, t in known._links.items() if t.done() and not t.exception()}
    real(known)
    known._links |= links


def keys_without_parents(real, parent, tokens, size):
    starts = range(0, len(tokens), size)
    return [key for at in starts for key in real(b"", tokens[at : at + size], size)]


def advance_in_place(real, states, table, *row):
    table.shared = False
    return real(states, table, *row)


def branch_in_place(real, states, table):
    states._pool.hold(table.blocks)
    table.fallback = table.blocks
    return []


def fork_without_copying(real, *arguments):
    return [(target, target) for _, target in real(*arguments)]


PLANTED = {
    "checksums are not compared": (instead(Mover, "_verify", accept_unchecked), "wrong "),
    "a key ignores the blocks before it": (
        instead(manager, "block_keys", keys_without_parents),
        "wrong ",
    ),
    "a step does not hold its blocks": ((Scheduler, "_pin", nothing), "wrong "),
    "a transfer does not hold its blocks": (
        instead(BlockIO, "start", lambda real, io, command, refs=(): real(io, command)),
        "wrong |fell back without a reason",
    ),
    "a layer is sent before it is computed": (
        instead(Export, "reach_layer", lambda real, export, layer: real(export, layer - 1)),
        "wrong ",
    ),
    "a window drops a block one token early": (
        instead(SlidingWindow, "first_needed", lambda real, group, at: real(group, at + 1)),
        "a block that was dropped",
    ),
    "a snapshot is advanced in place": (
        instead(StateManager, "advance", advance_in_place),
        "wrong ",
    ),
    "a choice forks without the state": (
        instead(StateManager, "fork", fork_without_copying),
        "wrong ",
    ),
    "drafts advance the state in place": (
        instead(StateManager, "branch", branch_in_place),
        "wrong ",
    ),
    "a prefix in another home is not copied": (
        instead(
            BlockIO, "run_between_steps", lambda real, io, _, held: real(io, StepPlan([]), held)
        ),
        "wrong ",
    ),
    "a moved stream starts again": (instead(Attempts, "start", forget_the_output), "wrong token"),
    "a slot is freed while a write is under way": (
        (Inbox, "set_aside", Inbox.release),
        "slot written|KeyError",
    ),
    "a released transfer counts as cancelled": (
        (Connections, "_under_way", nothing),
        "slot written",
    ),
    "a sender whose link is lost counts as dead": (
        (peers, "after_last_write", lambda node, url, sender, release: release()),
        "slot written",
    ),
    "a lease never expires": (
        instead(Leases, "__init__", lambda real, leases, seconds: real(leases, 1e9)),
        "a leak: .* holds blocks|requests never end",
    ),
    "streams stay on a dead node": ((Failover, "evacuate", nothing), "requests never end"),
    "a lost stream is not retried": (
        (AttemptLog, "failures", lambda log, since=0: 100),
        "failed without a reason",
    ),
    "a dead link is not dialled again": (
        instead(Peers, "_forget_useless_links", keep_dead_links),
        "hand-offs do not resume",
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught_by_a_seed_that_passes_without_it(
    monkeypatch, pytestconfig, fault
):
    """The pinned seed only saves the search. A new order of messages makes a seed another run."""
    patch, symptom = PLANTED[fault]
    pins = json.loads(PINS.read_text())
    with Simulator() as simulator:
        with monkeypatch.context() as planted:
            planted.setattr(*patch)
            seed = pins.get(fault, 0)
            failure = simulator.run(seed)
            if not re.search(symptom, failure or ""):
                failures = ((seed, simulator.run(seed)) for seed in range(1000))
                caught = (each for each in failures if re.search(symptom, each[1] or ""))
                seed, failure = next(caught, (None, "not caught"))
            print(f"{fault}: seed {seed}: {failure}")
            assert re.search(symptom, failure)
            assert simulator.run(seed) == failure
        assert simulator.run(seed) is None
    if pytestconfig.getoption("--pin-seeds"):
        pins[fault] = seed
        PINS.write_text(json.dumps({name: pins.get(name, 0) for name in PLANTED}, indent=2) + "\n")
    elif seed != pins.get(fault):
        advice = "to save the search, run: pytest tests/simulation -k planted --pin-seeds"
        warnings.warn(f"seed {seed} now catches '{fault}'; {advice}", stacklevel=1)
