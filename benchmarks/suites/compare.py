from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from typer import Option

from benchmarks.load import trial, workloads
from benchmarks.load.search import describe
from benchmarks.load.stats import Targets, gap_target
from benchmarks.options import Goodput, Workload, parse_numbers, parse_targets
from benchmarks.peers import Peers
from benchmarks.report.results import Cell, Plot, Report, show
from benchmarks.suites.race import AUTO, COLOCATED, DISAGGREGATED, Best, Heat, Race, Setups

DEFAULT_TARGETS: Targets = {"ttft": 2000, "itl": 100}


async def run(
    report: Report,
    workload: Workload,
    setups: Setups,
    peers: Peers,
    goodput: Goodput = None,
    gap_targets: Annotated[str, Option(help="More itl targets to compare under, in ms.")] = "",
    auto: Annotated[bool, Option(help="Has no effect: the default is always tried.")] = True,
) -> None:
    """Goodput of the default, of each fixed topology and of peers, on the same cores."""
    main = parse_targets(goodput) or DEFAULT_TARGETS
    gaps = {float(gap) for gap in parse_numbers("--gap-targets", gap_targets)}
    columns = [main | {"itl": gap} for gap in gaps - {main.get("itl")}] + [main]
    sources = {"": workloads.source(workload)}
    race = Race(report, setups, peers, sources, columns, trial.fewest(workload))
    await race.run_default(race.heats)
    for contender in (*race.fixed, *race.peers):
        await race.run(race.heats, contender)
    _tabulate(report, race.heats, race.columns.index(main), 2 ** (1 / setups.search_steps))


def _tabulate(report: Report, heats: list[Heat], main: int, step: float) -> None:
    columns, heat = [each.targets for each in heats], heats[main]
    names = [describe(targets) for targets in columns]
    results = {family: [each.bests[family] for each in heats] for family in heat.bests}
    rates = {family: [best.rate for best in bests] for family, bests in results.items()}
    rows = report.table(f"Goodput, arrivals a second, in steps of {step - 1:.0%}", "", *names)
    rows += ([family, *row] for family, row in rates.items())
    fixed = [family for family in (DISAGGREGATED, COLOCATED) if family in results]
    if len(fixed) == 2:
        ratios = map(_ratio, rates[DISAGGREGATED], rates[COLOCATED])
        rows.append(["disaggregated over colocated", *ratios])
        report.verdict = verdict(results[DISAGGREGATED], results[COLOCATED], columns, main, step)
    for who, families, target in (("fixed set-up", fixed, 1), ("peer", heat.peers, 8)):
        if families:
            what = f"the default over the best {who}"
            rows.append([what, *(each.default_over(*families) for each in heats)])
            if (ratio := heat.default_over(*families)) is None:
                report.warn(f"No {who} met the targets at any rate tried, so there is no ratio.")
            else:
                report.at_least(what, ratio, target, "x")
    if heat.kept_percent is not None:
        rows.append(["the default's good arrivals at twice that", *(h.overloaded for h in heats)])
        report.at_least("good arrivals at twice the goodput", heat.kept_percent, 80, "%")
    if (default := heat.bests[AUTO]).rate and default.rate >= heat.rate(*fixed):
        ttft = f" --ttft-target {heat.targets['ttft']:g}" if "ttft" in heat.targets else ""
        lead = f"Use the default, with --itl-target {gap_target(heat.targets):g}{ttft}"
        without = f" Without it: {report.verdict}" if report.verdict else ""
        report.verdict = (
            f"{lead}: {default.setting} serve {show(default.rate)} arrivals a second.{without}"
        )
    report.table("The best set-up", "", *names).extend(
        [family, *(best.setting or None for best in bests)] for family, bests in results.items()
    )
    if len(columns) > 1:
        series = {
            family: [(c["itl"], rate) for c, rate in zip(columns, row, strict=True) if "itl" in c]
            for family, row in rates.items()
        }
        report.plots.append(Plot("Goodput", "token-gap target, ms", "arrivals/s", series, True))
    report.plots.append(_attainment(report, columns[main]))
    report.data["goodput"] = rates


def _attainment(report: Report, targets: Targets) -> Plot:
    """A trial that was given up counts the requests that had begun by then."""
    shares: dict[str, dict[float, float]] = {}
    for each in report.data["trials"]:
        if each["targets_ms"] == targets:
            good = 100 * (1 - each["missed"] / each["finished"])
            shares.setdefault(each["server"], {})[each["rate"]] = good
    series = {server: sorted(points.items()) for server, points in shares.items()}
    return Plot(f"Trials under {describe(targets)}", "arrivals/s", "good requests, %", series, True)


def verdict(
    apart: Sequence[Best], together: Sequence[Best], columns: list[Targets], main: int, step: float
) -> str:
    a, b, under = apart[main], together[main], f"Under {describe(columns[main])}"
    both = (
        f"disaggregated ({a.setting or 'any split'}) serves {show(a.rate)} arrivals a second, "
        f"colocated ({b.setting or 'any set-up'}) {show(b.rate)}"
    )
    if not a.rate and not b.rate:
        words = f"{under}, no topology meets the targets at any rate tried."
    elif max(a.rate, b.rate) <= min(a.rate, b.rate) * step * 1.001:
        words = f"Too close to call. {under}, {both}: within one step of the search."
    else:
        words = f"{'Disaggregate' if a.rate > b.rate else 'Stay colocated'}. {under}, {both}."
    leads = [
        (targets["itl"], x.rate > y.rate)
        for targets, x, y in zip(columns, apart, together, strict=True)
        if "itl" in targets and x.rate != y.rate
    ]
    for (loose, before), (tight, after) in pairwise(leads):
        if before != after:
            words += f" The ratio crosses 1 between gap targets of {tight:g} and {loose:g} ms;"
            words += f" {DISAGGREGATED if after else COLOCATED} leads at the tighter one."
    return words


def _ratio(ours: float, theirs: float) -> Cell:
    return ours / theirs if theirs else None
