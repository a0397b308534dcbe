"""One small round of each suite that starts servers. Nothing here asserts a speed.

Starting a node is most of a test's time. So the suites that can are given two shared clusters in
place of their own, and the options that they ask for are checked against `kvrelay serve`'s.
"""

import asyncio
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio
import typer

from benchmarks import machine, servers
from benchmarks.errors import BenchError
from benchmarks.load.client import Client, connect
from benchmarks.report.results import Repeats, Report
from benchmarks.suites import (
    encryption,
    endpoints,
    faults,
    features,
    handoff,
    latency,
    light,
    models,
    parallel,
    perplexity,
    proxy,
    routing,
    speculation,
    tiers,
)
from benchmarks.suites.turns import take_turns
from engine.checkpoint import Checkpoint
from kvrelay.cli import app
from tests.support import front
from tests.support.checkpoints import tiny_model
from tests.support.servers import find_program

pytestmark = pytest.mark.asyncio(loop_scope="module")
start_cluster = servers.kvrelay


@pytest.fixture(scope="module")
def model():
    return str(tiny_model(vocab_size=10240))  # made-up prompts have ids up to 9,999


@pytest.fixture
def report():
    return Report(benchmark="test")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def clusters(model):
    """A prefill and a decode node in bf16, and a colocated node in int8."""
    async with AsyncExitStack() as stack:
        launches = [
            start_cluster(model, machine.cores(), kv_cache_tokens=8192, threads=1, **options)
            for options in ({"disaggregate": "always"}, {"prefill": 0, "quantization": "int8"})
        ]
        yield await asyncio.gather(*map(stack.enter_async_context, launches))


def share(monkeypatch, choose):
    """Each cluster that a suite starts becomes the one that `choose` picks for its options."""
    serve = typer.main.get_command(app).commands["serve"]

    @asynccontextmanager
    async def shared(model, cores, *words, name="", **options):
        serve.make_context("serve", [model, *map(str, servers.flags(options)), *words])
        server = await choose(options | dict.fromkeys(words))
        yield replace(server, client=replace(server.client))

    monkeypatch.setattr(servers, "kvrelay", shared)


def share_by(monkeypatch, clusters, wants_colocated):
    async def choose(options):
        return clusters[bool(wants_colocated(options))]

    share(monkeypatch, choose)


def by_name(table):
    return {name: cells for name, *cells in table.rows}


def verdicts(report):
    return {what: result for what, _, _, result in report.targets}


async def test_set_ups_take_turns_in_alternating_order_and_are_compared_round_by_round():
    readings = iter([1, 2, 20, 10, 100, 900])

    async def measure(setup):
        return next(readings)

    a, b = (await take_turns(3, "ab", measure)).values()
    assert (a.values, b.values, b.over(a)) == ([1, 10, 100], [2, 20, 900], 2)


async def test_latency_times_both_set_ups_and_accounts_for_each_process(
    monkeypatch, clusters, model, report
):
    share_by(monkeypatch, clusters, lambda options: options.get("prefill") == 0)
    await latency.run(report, model, prompt_len=64, rounds=1)
    times, memory = map(by_name, report.tables)
    assert list(times) == ["disaggregated", "colocated, on one core"]
    assert all(
        first.median > 0 and p50 <= p99 <= worst for first, _, p50, p99, worst in times.values()
    )
    assert memory.keys() == {"prefill-0", "decode-0", "proxy"}
    total, weights, kv, rest = memory["decode-0"]
    # A kernel set may hold bf16 in twelve bits.
    assert 0.75 <= weights * 1e6 / Checkpoint.open(model).weight_bytes(1) < 1.1
    assert kv > 0 and 0 < rest < total


async def test_gaps_that_came_in_one_chunk_give_no_ratio():
    assert latency.over_quiet([6.0], [0.0, 2.0, 3.0]) == 3
    with pytest.raises(BenchError, match="several to a chunk"):
        latency.over_quiet([6.0], [0.0, 0.0, 3.0])


async def test_light_times_a_long_prompt_on_three_set_ups_and_the_defaults_gaps(
    monkeypatch, clusters, model, report
):
    share_by(monkeypatch, clusters, lambda options: "disaggregate" in options)
    await light.run(report, model, long_len=128, prompt_len=64, rounds=1)
    firsts, [(quiet, _, p99, worst)] = by_name(report.tables[0]), report.tables[1].rows
    assert len(firsts) == 3 and firsts[light.ONE_CORE][1] == 1
    assert firsts[light.DEFAULT][1] == firsts[light.ONE_CORE][0].over(firsts[light.DEFAULT][0])
    assert quiet > 0 and p99 <= worst and len(report.targets) == 2


async def test_features_times_choices_schemas_and_endpoints(monkeypatch, clusters, model, report):
    share_by(monkeypatch, clusters, lambda options: False)
    monkeypatch.setattr(endpoints, "TURNS", 2)
    await features.run(report, model, prompt_len=32, output_len=256, rounds=1)
    firsts, rates, answers, turns = map(by_name, report.tables)
    assert list(firsts) == list(rates) == [1, 8] and len(report.targets) == 10
    timed = (*firsts.values(), *rates.values(), *answers.values())
    assert all(cell.median > 0 for cells in timed for cell in cells)
    assert len(turns) == 4 and len({tuple(cells) for cells in turns.values()}) == 1
    whole, new, computed = turns["messages"]
    assert 0 < computed < new + 16 < whole


async def test_speculation_notices_answers_that_differ(monkeypatch, clusters, model, report):
    """In the last part, the cluster in int8 stands in for the one with a draft model."""
    share_by(monkeypatch, clusters, lambda options: "--speculative-config" in options)
    peer = speculation.LlamaCpp()
    await speculation.run(report, peer, model, model, rounds=1, streams="2", output_len=48)
    of_text, of_model = map(by_name, report.tables)
    assert list(of_text) == ["quotes and edits", "chat, 2 at once"] and len(of_model) == 2
    for plain, speculating, speed_up, _ in (*of_text.values(), *of_model.values()):
        assert speed_up == speculating.median / plain.median
    assert [met for what, *_, met in report.targets if "changed" in what] == ["met", "MISSED"]


async def test_perplexity_finds_int8_near_bf16_but_not_equal(
    monkeypatch, clusters, model, report, tmp_path
):
    share_by(monkeypatch, clusters, lambda options: options["quantization"] == "int8")
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over a lazy dog. " * 20)
    await perplexity.run(report, text, model, window=32, windows=3)
    bf16, int8 = report.data["losses"].values()
    assert len(bf16) == 3 and int8 != bf16 and int8 == pytest.approx(bf16, rel=0.02)


async def test_routing_counts_what_the_nodes_computed(monkeypatch, clusters, model, report):
    share_by(monkeypatch, clusters, lambda options: True)
    await routing.run(
        report, model, chats=2, turns=2, concurrency=1, output_len=4, evicting_chats=0
    )
    rows = by_name(report.tables[0])
    assert len(rows) == 4
    for asked, computed, ideal, *_ in rows.values():
        assert asked > computed == ideal  # one node that evicts nothing is the ideal cache


async def test_tiers_finds_whole_hits(monkeypatch, clusters, model, report):
    async def choose(options):
        """The first node with tiers has all of them, and also serves as each single tier."""
        if options.keys().isdisjoint({"cpu_cache", "disk_cache", "remote_cache"}):
            return clusters[1]
        if not tiered:
            launch = start_cluster(model, machine.cores(1), **options)
            tiered.append(await stack.enter_async_context(launch))
        return tiered[0]

    share(monkeypatch, choose)
    monkeypatch.setattr(tiers, "STORE_SECONDS", 0.05)
    async with AsyncExitStack() as stack:
        tiered, valkey = [], find_program("valkey-server")
        await tiers.run(report, model, valkey, prompt_len=256, rounds=1, cpu_cache="16MiB")
    firsts, speeds = map(by_name, report.tables)
    assert list(firsts) == ["computing", "host memory", "disk", "Valkey"] and not report.warnings
    assert firsts["disk"][1] == firsts["computing"][0].over(firsts["disk"][0])
    assert list(speeds) == ["no tiers", "every tier"]


async def test_handoff_moves_a_prompts_bytes_in_every_way(model, report):
    await handoff.run(report, model, prompt_len=512, rounds=1)
    layout, rows = Checkpoint.open(model).layout(16), by_name(report.tables[0])
    ours = [f"kvrelay, {way}, {age}" for way in ("push", "pull") for age in handoff.AGES]
    assert list(rows) == [*ours, "raw NIXL, write", "raw NIXL, read"]
    megabytes = 512 // 16 * layout.kv_heads * layout.unit_bytes / 1e6
    assert [size for size, _ in rows.values()] == pytest.approx([megabytes] * 6, rel=0.13)
    assert rows["raw NIXL, write"][1].median > 0


async def test_encryption_moves_a_prompts_bytes_over_both_carriers(model, report):
    await encryption.run(report, model, prompt_len=256, rounds=1)
    layout, rows = Checkpoint.open(model).layout(16), by_name(report.tables[0])
    megabytes = 256 // 16 * layout.kv_heads * layout.unit_bytes / 1e6
    assert list(rows) == ["NIXL over TCP", "encrypted link"] and len(report.targets) == 3
    for size, push, pull, first_token in rows.values():
        assert size == pytest.approx(megabytes) and first_token.median > 0
        assert len(push.values) == len(pull.values) == encryption.MOVES_PER_ROUND


async def test_models_writes_each_family_and_halves_its_weights_over_two_ranks(monkeypatch, report):
    async def measure(report, title, contenders, folder, dtypes, cores, wanted, rounds):
        """The test of `speed` runs the real one."""
        assert Checkpoint.open(folder).config.experts
        speeds = {("kvrelay", ""): 6, ("transformers", "a"): 2, ("transformers", "b"): 3}
        return {key: dict.fromkeys(wanted, Repeats([speed])) for key, speed in speeds.items()}

    async def ranks(report, family, *given):
        if family == "qwen3_moe":
            await real_ranks(report, family, *given)

    real_ranks = models._ranks
    monkeypatch.setattr(models, "_ranks", ranks)
    monkeypatch.setattr(models.shapes, "measure", measure)
    monkeypatch.setattr(models, "SIZES", models.SIZES | {"vocab_size": 512, "hidden_size": 128})
    await models.run(report, layers=2, prompt_len=16, steps=4, rounds=1)
    assert [measured for _, measured, _, _ in report.targets[:4]] == ["2.00x"] * 4
    assert verdicts(report)["qwen3_moe: a rank's weights at size 2"] == "met"


async def test_parallel_holds_two_stages_against_one(monkeypatch, clusters, model, report):
    share_by(monkeypatch, clusters, lambda options: options.get("pipeline_parallel_size") == 2)
    monkeypatch.setattr(parallel, "SIZES", {})
    await parallel.run(report, model, prompt_len=64, rounds=1, parts="first-token,weights")
    (one, whole), (two, part) = by_name(report.tables[0]).values()
    first_token, weights = (float(measured[:-1]) for _, measured, _, _ in report.targets[:2])
    assert first_token == pytest.approx(one.over(two), rel=0.01)
    assert weights == pytest.approx(100 * part / whole, rel=0.01) and part < whole


async def test_parallel_s_mixture_knows_the_tokens_that_its_prompts_have():
    assert parallel.MIXTURE["vocab_size"] >= Client.vocabulary.stop


async def test_proxy_carries_every_stream_from_its_stand_ins(model, report):
    await proxy.run(report, model, streams=4, pace=20, seconds=1, requests=10, nodes=4)
    quiet, unpaced, paced, decisions = report.tables
    assert list(by_name(quiet)) == ["kvrelay", "none: straight to a stand-in"]
    assert by_name(unpaced)["kvrelay"][0] == by_name(paced)["kvrelay"][0] == 0  # none failed
    assert 1 <= by_name(paced)["kvrelay"][1] <= 4 and decisions.rows[0][0] > 0
    assert verdicts(report)["streams at once"] == "MISSED"


async def test_faults_sees_streams_move_and_end_unchanged(monkeypatch, model, report):
    """The proxy is real. The nodes are stand-ins, which act out the signals meant for them."""

    def start(name):
        pid = 2**23 + len(nodes)  # no process can have it
        nodes[pid] = node = real.stand_in(name, 0.004, pid=pid)
        real.links[node] = asyncio.create_task(node.serve(real.url, front.SECRET))

    def kill(pid, number):
        node = nodes[pid]
        if number == signal.SIGKILL:
            real.links[node].cancel()
            asyncio.get_running_loop().call_later(0.1, start, node.info.id)
        elif number == signal.SIGSTOP:
            node.awake.clear()
        else:
            node.awake.set()

    async def choose(options):
        return servers.Server(None, replace(client, model=model), 0.0)

    nodes = {}
    share(monkeypatch, choose)
    monkeypatch.setattr(faults, "os", SimpleNamespace(kill=kill))
    monkeypatch.setattr(faults, "FROZEN_SECONDS", 0.1)
    monkeypatch.setattr(faults, "STALE_SECONDS", 1.2)
    headers = {"Authorization": f"Bearer {front.SECRET}"}
    async with front.proxy(model=model) as real, connect(real.url, headers) as client:
        for name in ("prefill-0", "prefill-1", "decode-0", "decode-1"):
            start(name)
        await faults.run(report, model, requests=96, concurrency=8, context=32, rounds=1)
    counts = by_name(report.tables[1])
    assert counts["kill"][0] >= 1 and counts["failovers"][0] >= 1
    for what in ("failed", "differ from the undisturbed run", "blocks held at the end"):
        assert verdicts(report)[what] == "met"
