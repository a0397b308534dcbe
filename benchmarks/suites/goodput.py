from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import psutil
from typer import Option

from benchmarks.errors import BenchError
from benchmarks.load import standard
from benchmarks.load.search import describe
from benchmarks.load.workloads import Source
from benchmarks.options import parse_numbers
from benchmarks.peers import Contender, Peers
from benchmarks.report.results import Report
from benchmarks.suites.race import AUTO, FIXED, Best, Heat, Race, Setups


async def run(
    report: Report,
    setups: Setups,
    peers: Peers,
    traces: Annotated[Path | None, Option(help="The folder of the three trace files.")] = None,
    workloads: Annotated[str, Option(help="Those to run.")] = ",".join(standard.SCALES),
    gap_targets: Annotated[str, Option(help="In ms.")] = "50,100,200",
    ttft_target: Annotated[float, Option(min=1, help="In ms.")] = 2000,
    full_length: Annotated[
        bool, Option("--full-length", help="Do not shorten the workloads for two CPU cores.")
    ] = False,
) -> None:
    """The default's goodput over the best fixed set-up's, on the six standard workloads."""
    sources: dict[str, Source] = {
        name: partial(standard.sessions, name, scale=1 if full_length else None, traces=traces)
        for name in workloads.replace(",", " ").split()
    }
    gaps = set(parse_numbers("--gap-targets", gap_targets))
    if not sources or not gaps:
        raise BenchError("--workloads and --gap-targets each need at least one value.")
    # Two set-ups are up at once, and the first would otherwise size its cache from all the memory.
    half = f"--memory-budget {int(0.45 * psutil.virtual_memory().available)}"
    setups = replace(setups, serve_args=f"{half} {setups.serve_args}")
    race = Race(report, setups, peers, sources, [{"ttft": ttft_target, "itl": g} for g in gaps])
    fixed = [each._replace(family=FIXED, setting=each.name) for each in race.fixed]
    try:
        in_turns = (fixed or race.peers)[:1]
        await race.run_default(race.heats, *in_turns)
        openers = [heat.bests.get(FIXED, Best()) for heat in race.heats]
        # Following a poor set-up down to low rates is slow. So that waits until it is known to be
        # needed, because no set-up came near the default.
        for contender in fixed[1:]:
            await race.run(race.heats, contender, near=True)
        far = [heat for heat in race.heats if heat.rate(AUTO) and not heat.rate(FIXED)]
        for contender in fixed[1:] if far else ():
            await race.run(far, contender)
        for contender in fixed[1:]:
            await _rematch(race, contender, openers)
        for contender in race.peers:
            if contender not in in_turns:
                await race.run(race.heats, contender)
    finally:
        _tabulate(report, race.heats, 2 ** (1 / setups.search_steps))
    _judge(report, race.heats)


async def _rematch(race: Race, rival: Contender, openers: list[Best]) -> None:
    """Race it again where it came out best, now in turns with the default.

    It may have won only because the machine was quicker then. `openers` are the results of the
    first fixed set-up, which took turns too. The race in which the default did worse counts.
    """
    won = [
        (heat, opener, Heat(heat.workload, heat.targets, first_rung=best.rung))
        for heat, opener in zip(race.heats, openers, strict=True)
        if (best := heat.bests.get(FIXED, Best())).setting == rival.setting
    ]
    try:
        await race.run_default([again for _, _, again in won], rival)
    finally:  # An interrupted run keeps the races that have ended.
        for heat, opener, again in won:
            if {AUTO, FIXED} <= again.bests.keys():
                _keep_worse(heat, opener, again)
            else:
                case = f"{heat.workload} under {describe(heat.targets)}"
                race.report.warn(f"On {case}, {rival.setting} did not take turns with the default.")


def _keep_worse(heat: Heat, opener: Best, again: Heat) -> None:
    heat.bests[FIXED] = opener
    before, now = heat.default_over(FIXED), again.default_over(FIXED)
    if now is not None and (before is None or now < before):
        heat.bests, heat.overloaded = again.bests, again.overloaded


def _tabulate(report: Report, heats: Sequence[Heat], step: float) -> None:
    rows = report.table(
        f"Goodput, arrivals a second, in steps of {step - 1:.0%}",
        *("workload", "gap target, ms", "default", "best fixed", "which", "default over it"),
        *("best peer", "default over it", "good at twice the default's rate, % of it"),
    )
    for heat in heats:
        if AUTO in heat.bests:
            fixed = heat.bests.get(FIXED, Best())
            rows.append(
                [
                    *(heat.workload, round(heat.targets["itl"]), heat.rate(AUTO)),
                    *(fixed.rate or None, fixed.setting or None, heat.default_over(FIXED)),
                    *(heat.rate(*heat.peers) or None, heat.default_over(*heat.peers)),
                    heat.kept_percent,
                ]
            )


def _judge(report: Report, heats: Sequence[Heat]) -> None:
    ratios = [ratio for heat in heats if (ratio := heat.default_over(FIXED)) is not None]
    if ratios:
        what = f"the default over the best fixed set-up, in {len(ratios)} of {len(heats)} cases"
        report.at_least(f"{what}: the lowest", min(ratios), 1, "x")
        mean = geometric_mean(ratios) if all(ratios) else 0
        report.at_least(f"{what}: the geometric mean", mean, 1.15, "x")
    leads = [ratio for heat in heats if (ratio := heat.default_over(*heat.peers)) is not None]
    if leads:
        report.at_least("the default over the best peer: the lowest", min(leads), 8, "x")
    if kept := [heat.kept_percent for heat in heats if heat.kept_percent is not None]:
        report.at_least("good arrivals at twice the goodput: the lowest", min(kept), 80, "%")
    for heat in heats:
        for who, families in (("fixed set-up", {FIXED} & heat.bests.keys()), ("peer", heat.peers)):
            if families and not heat.rate(*families):
                case = f"{heat.workload} under {describe(heat.targets)}"
                report.warn(f"No {who} held any rate tried on {case}, so it has no ratio.")
