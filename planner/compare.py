"""The default against the best fixed set-up, for fleets that are not at hand. All is simulated."""

import asyncio
import math
import multiprocessing
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, NamedTuple

from typer import Option

from benchmarks.errors import BenchError
from benchmarks.load import standard, trial
from benchmarks.load.search import DOUBLINGS, highest
from benchmarks.load.stats import Targets
from benchmarks.load.workloads import Source
from benchmarks.options import Steps, parse_numbers
from benchmarks.report.results import Report, show, stderr
from planner.estimate import Estimate
from planner.profile import Profile, load
from planner.simulation import Topology
from planner.trials import play_trial
from sandbox.parent import die_with_parent

EIGHT_BILLION = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


class Cell(NamedTuple):
    """One workload on one fleet under one gap target. Rates are arrivals a second."""

    nodes: int
    workload: str
    gap_ms: int
    default: float
    fixed: float
    fixed_set_up: str | None

    @property
    def ratio(self) -> float | None:
        return self.default / self.fixed if self.fixed else None


def _verdicts(
    profile: Profile, topology: Topology, source: Source, rate: float, columns: list[Targets]
) -> tuple[list[bool], float]:
    """Whether one trial passes under each of these ever tighter targets, and its CPU seconds."""
    began = time.process_time()
    samples = play_trial(profile, topology, trial.sessions(source, rate, columns[0]), columns[0])
    passed = [samples is not None and trial.passes(samples, targets) for targets in columns]
    return passed, time.process_time() - began


@dataclass
class Search:
    """One workload's cells. Each search starts from the result of the one before it."""

    report: Report
    pool: Executor
    profile: Profile
    workload: str
    source: Source
    first_token_ms: float
    gaps: list[int]
    """The loosest first. A fixed set-up knows no targets, so one trial also judges the others."""
    steps: int
    _known: dict[tuple[Topology, int], dict[int, bool]] = field(default_factory=dict)
    _per_node: dict[int, float] = field(default_factory=dict)

    async def run(self, nodes: int) -> None:
        rung = None
        for gap in self.gaps:
            estimate = Estimate.of(self.profile, self.source(1000), gap / 1000)
            if rung is None or gap in self._per_node:
                rate = nodes * self._per_node.get(gap, 1 / estimate.seconds)
                rung = round(math.log2(rate) * self.steps)
            chunk = self.profile.max_num_batched_tokens
            even = Topology(nodes // 2, nodes - nodes // 2, chunk, auto=True, itl_target=gap)
            default = await self._goodput(even, gap, rung)
            if default is not None:
                rung, self._per_node[gap] = default, self._rate(default) / nodes
            fixed, name = await self._best_fixed(nodes, gap, estimate, rung)
            cell = Cell(nodes, self.workload, gap, self._rate(default), self._rate(fixed), name)
            self.report.data.setdefault("cells", []).append(cell._asdict())
            stderr.print(
                f"{nodes} nodes, {self.workload}, {gap} ms: the default {show(cell.default)}/s, "
                f"{name or 'every fixed set-up'} {show(cell.fixed)}/s, simulated"
            )

    async def _best_fixed(
        self, nodes: int, gap: int, estimate: Estimate, start: int
    ) -> tuple[int | None, str | None]:
        """Each kind is tried at its estimated best setting and both neighbours, and then further
        for as long as that helps. A set-up is tried only above the best so far."""
        most, stride = self.profile.max_num_batched_tokens, max(1, nodes // 16)
        chunks = sorted({max(4, most * n // 4 >> shift) for shift in range(8) for n in (3, 4)})
        split = estimate.prefill_nodes(nodes)
        splits = [p for p in range(1, nodes) if (p - split) % stride == 0]
        kinds = [
            ([Topology(0, nodes, c) for c in chunks], sum(c <= estimate.chunk for c in chunks) - 1),
            ([Topology(p, nodes - p, most) for p in splits], splits.index(split)),
        ]
        best, name = None, None
        for settings, likeliest in kinds:
            first = max(0, likeliest)
            places = [first, first - 1, first + 1]
            for place in places:
                if 0 <= place < len(settings):
                    rung = await self._goodput(settings[place], gap, start, best)
                    if rung is not None:
                        best, name = rung, str(settings[place])
                        places += {place - 1, place + 1} - set(places)
        return best, name

    def _rate(self, rung: int | None) -> float:
        return 0.0 if rung is None else 2 ** (rung / self.steps)

    async def _goodput(
        self, topology: Topology, gap: int, start: int, beat: int | None = None
    ) -> int | None:
        topology = replace(topology, ttft_target=self.first_token_ms)
        low, high = start - DOUBLINGS * self.steps, start + DOUBLINGS * self.steps
        if beat is not None:
            low = start = beat + 1
        return await highest(partial(self._passes, topology, gap), start, 1, low, high)

    async def _passes(self, topology: Topology, gap: int, rung: int) -> bool:
        for other, passed in self._known.get((topology, gap), {}).items():
            if other >= rung if passed else other <= rung:
                return passed
        gaps = [gap] if topology.auto else self.gaps[self.gaps.index(gap) :]
        columns: list[Targets] = [{"ttft": self.first_token_ms, "itl": each} for each in gaps]
        given = (self.profile, topology, self.source, rate := self._rate(rung), columns)
        verdicts, seconds = await asyncio.wrap_future(self.pool.submit(_verdicts, *given))
        for each, passed in zip(gaps, verdicts, strict=True):
            self._known.setdefault((topology, each), {})[rung] = passed
        entry = [self.workload, str(topology), gap, rate, verdicts[0], seconds]
        self.report.data.setdefault("trials", []).append(entry)
        stderr.print(
            f"{topology} on {self.workload} at {show(rate)}/s, {gap} ms: "
            f"{'passed' if verdicts[0] else 'failed'} ({seconds:.0f} s of CPU)"
        )
        return verdicts[0]


async def run(
    report: Report,
    profile: Annotated[
        Path | None, Option(help="Default: an 8B model on an H100, from its data sheet.")
    ] = None,
    nodes: Annotated[str, Option(help="The sizes of fleet.")] = "8,64",
    workloads: Annotated[str, Option(help="Of the standard ones.")] = ",".join(standard.SCALES),
    traces: Annotated[Path | None, Option(help="The folder of their trace files.")] = None,
    length_scale: Annotated[float, Option(min=0.001, help="Multiplies their lengths.")] = 1.0,
    gap_targets: Annotated[str, Option(help="In ms.")] = "50,100,200",
    ttft_target: Annotated[float, Option(min=1, help="In ms. A trial lasts 20 of them.")] = 2000,
    search_steps: Steps = 8,
    jobs: Annotated[int, Option(min=1, help="Workloads to simulate at once.")] = 1,
) -> None:
    """Simulate the default against the best fixed set-up, on the standard workloads."""
    sizes = sorted(set(parse_numbers("--nodes", nodes)))
    gaps = sorted(set(parse_numbers("--gap-targets", gap_targets)), reverse=True)
    names = list(dict.fromkeys(workloads.replace(",", " ").split()))
    if not (sizes and gaps and names) or sizes[0] < 2:
        raise BenchError("Give --workloads, --gap-targets, and --nodes of 2 or more.")
    sources = {n: partial(standard.sessions, n, scale=length_scale, traces=traces) for n in names}
    for source in sources.values():
        source(1)  # fail now if a name or a trace is wrong
    node = report.data["profile"] = load(profile) if profile else _h100()
    node.warn_of_drift(report)
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, initializer=die_with_parent)
    turns = asyncio.Semaphore(jobs)

    async def search(each: Search, size: int) -> None:
        async with turns:
            await each.run(size)

    searches = [
        Search(report, pool, node, name, source, ttft_target, gaps, search_steps)
        for name, source in sources.items()
    ]
    try:
        for size in sizes:
            async with asyncio.TaskGroup() as tasks:
                for each in searches:
                    tasks.create_task(search(each, size))
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()
        pool.shutdown(cancel_futures=True)
        _tabulate(report, [Cell(**cell) for cell in report.data.get("cells", [])], search_steps)
    report.verdict = f"Simulated, from {node.origin}."


def _h100() -> Profile:
    from engine.models.families import read_config  # it loads torch
    from planner.datasheet import Sheet, derive

    spelled, _ = read_config(EIGHT_BILLION)
    shape = ("an 8B Llama", spelled.normalise(), spelled.max_model_len())
    return derive(*shape, Sheet("h100"), seqs=256, chunk=4096)


def _tabulate(report: Report, cells: list[Cell], steps: int) -> None:
    columns = ("workload", "gap target, ms", "the default", "best fixed", "which is", "ratio")
    for nodes in sorted({cell.nodes for cell in cells}):
        own = sorted(cell for cell in cells if cell.nodes == nodes)
        title = f"Simulated goodput of {nodes} nodes, arrivals a second"
        rows = report.table(f"{title}, in steps of {2 ** (1 / steps) - 1:.0%}", *columns)
        rows += ([*cell[1:], cell.ratio] for cell in own)
        ratios = [cell.ratio for cell in own if cell.ratio is not None]
        if len(ratios) < len(own):
            report.warn("Where no fixed set-up met the targets at any rate, there is no ratio.")
        if ratios:
            what = f"{nodes} nodes, simulated: the default over the best fixed set-up"
            report.at_least(f"{what}, at worst", min(ratios), 1, "x")
            mean = geometric_mean(ratios) if min(ratios) else 0.0
            report.at_least(f"{what}, geometric mean", mean, 1.15, "x")
