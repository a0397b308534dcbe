"""Races set-ups for goodput on the same cores, in the order that takes the fewest full trials."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from typer import Option

from benchmarks import machine
from benchmarks.command import SMALL_MODEL, Model
from benchmarks.errors import BenchError
from benchmarks.load import workloads
from benchmarks.load.search import Ladder, describe
from benchmarks.load.stats import Targets, gap_target
from benchmarks.load.trial import ATTAINMENT, FEWEST_SESSIONS
from benchmarks.options import Steps, parse_numbers
from benchmarks.peers import Contender, Peers, ours, split
from benchmarks.report.results import Report, show, stderr

DISAGGREGATED, COLOCATED, AUTO = "disaggregated", "colocated", "auto"
FIXED = "fixed"
"""The disaggregated and the colocated set-ups as one family."""


@dataclass(frozen=True)
class Setups:
    model: Model = SMALL_MODEL
    cores: Annotated[int | None, Option(min=2, help="Default: all.")] = None
    splits: Annotated[
        list[str] | None,
        Option("--split", metavar="P+D", help="Node counts to try. Default: 1+1, 1+3 and 3+1."),
    ] = None
    always: Annotated[bool, Option(help="Try each split with --disaggregate always.")] = True
    colocated_nodes: Annotated[
        str | None, Option(help="Node counts to try. Default: one, and as many as each split has.")
    ] = None
    chunks: Annotated[
        str, Option(help="Colocated chunk sizes to try. It is quickest with the best one first.")
    ] = "32,64,16,128,8,512"
    overload: Annotated[
        bool, Option(help="Also load the default with twice the highest rate that it holds.")
    ] = False
    search_steps: Steps = 4
    max_model_len: Annotated[int | None, Option(min=2, help="Default: from the workload.")] = None
    serve_args: Annotated[str, Option(help="More options for `kvrelay serve`.")] = ""


class Best(NamedTuple):
    rung: int | None = None
    rate: float = 0.0
    setting: str = ""


@dataclass
class Heat:
    """One workload under one set of targets."""

    workload: str
    targets: Targets
    bests: dict[str, Best] = field(default_factory=dict)
    """By family."""
    overloaded: float | None = None
    """The default's good arrivals a second, at twice its goodput."""
    first_rung: int | None = None
    """Where every search starts, if that is known."""

    def rate(self, *families: str) -> float:
        return max((self.bests[each].rate for each in families if each in self.bests), default=0)

    @property
    def peers(self) -> list[str]:
        return [each for each in self.bests if each not in (AUTO, DISAGGREGATED, COLOCATED, FIXED)]

    def default_over(self, *families: str) -> float | None:
        return self.rate(AUTO) / best if (best := self.rate(*families)) else None

    @property
    def kept_percent(self) -> float | None:
        return None if self.overloaded is None else 100 * self.overloaded / self.rate(AUTO)


class Race:
    """A server is started, and then runs its heats."""

    def __init__(
        self,
        report: Report,
        setups: Setups,
        peers: Peers,
        sources: dict[str, workloads.Source],
        columns: list[Targets],
        fewest: int = FEWEST_SESSIONS,
    ) -> None:
        self.report, self.setups, self.sources, self.fewest = report, setups, sources, fewest
        # The loosest targets go first. A trial that gives up under them has failed the tighter
        # ones too, and need not be repeated.
        self.columns = sorted(columns, key=lambda targets: -targets.get("itl", float("inf")))
        self.heats = [Heat(name, targets) for name in sources for targets in self.columns]
        self._cores = machine.cores(setups.cores)
        likely = [each for source in sources.values() for each in source(max(fewest, 1000))]
        context = setups.max_model_len or max(map(workloads.length, likely)) + 64
        self._words = [*split(setups.serve_args), "--max-model-len", str(context)]
        self._splits = [_split(text) for text in setups.splits or ()]
        self.fixed = self._fixed()
        self.peers = peers.contenders(report, setups.model, self._cores, 32, context)

    async def run_default(self, heats: Sequence[Heat], *rivals: Contender) -> None:
        """It is told the targets and nothing else, so it starts anew for each set of them.

        The `rivals` take turns with it, so that a drift in the machine's speed meets all alike.
        """
        for targets in self.columns:
            told = {"ttft_target": targets.get("ttft"), "itl_target": gap_target(targets)}
            if column := [heat for heat in heats if heat.targets == targets]:
                for p, d in self._splits or [(1, 1)]:
                    default = self._ours(AUTO, f"{p}+{d} nodes", p, d, **told)
                    await self.run(column, default, *rivals)

    async def run(self, heats: Sequence[Heat], *contenders: Contender, near: bool = False) -> None:
        """Only a family's best matters, so a set-up is tried only above the best so far.

        With `near`, it is not tried below half of the default's goodput either.
        """
        steps, turn = self.setups.search_steps, asyncio.Lock()
        async with AsyncExitStack() as stack:
            ladders: dict[tuple[Contender, str], Ladder] = {}
            for contender in contenders:
                client = await stack.enter_async_context(contender.start())
                for name, source in self.sources.items():
                    given = (self.report, contender.name, client, source, steps, self.fewest, name)
                    ladders[contender, name] = Ladder(*given, turn=turn)
                await ladders[contender, heats[0].workload].warm_up()
            for heat in heats:
                searches = [
                    asyncio.create_task(
                        self._search(each, ladders[each, heat.workload], heat, near)
                    )
                    for each in contenders
                ]
                for search in searches:
                    stack.callback(search.cancel)  # If one fails, the other must not play on.
                await asyncio.gather(*searches)

    async def _search(self, contender: Contender, ladder: Ladder, heat: Heat, near: bool) -> None:
        family = contender.family
        beat = heat.bests.get(family, Best()).rung
        start = self._likely_rung(heat, family) if beat is None else None
        if near and beat is None and (default := heat.bests[AUTO].rung) is not None:
            beat = default - self.setups.search_steps - 1
        rung = await ladder.goodput(heat.targets, beat, start)
        if rung is None:
            heat.bests.setdefault(family, Best())
            return
        heat.bests[family] = Best(rung, rate := ladder.rate(rung), contender.setting)
        stderr.print(f"{ladder} holds {show(rate)}/s under {describe(heat.targets)}")
        self.report.data.setdefault("bests", []).append(
            [heat.workload, heat.targets, contender.name, rate]
        )
        if family == AUTO and self.setups.overload:
            await self._overload(ladder, heat, 2 * rate)

    async def _overload(self, ladder: Ladder, heat: Heat, rate: float) -> None:
        heat.overloaded = await ladder.good_rate(rate, heat.targets)
        if heat.overloaded >= ATTAINMENT * rate:
            self.report.warn(
                f"{ladder} met {describe(heat.targets)} at twice its goodput, so that was no "
                "overload. The machine may have been busy during the search: measure again."
            )

    def _likely_rung(self, heat: Heat, family: str) -> int | None:
        """The family's result under the last looser targets, or for our own, the default's here."""
        if heat.first_rung is not None:
            return heat.first_rung
        earlier = [each for each in self.heats if each.workload == heat.workload]
        known = [each.bests.get(family) for each in earlier[: earlier.index(heat)]]
        if family in (DISAGGREGATED, COLOCATED, FIXED):
            known.append(heat.bests.get(AUTO))
        rungs = [best.rung for best in known if best and best.rung is not None]
        return min(rungs, default=None)

    def _fixed(self) -> list[Contender]:
        usual = [(1, 1), (1, 3), (3, 1)] if len(self._cores) >= 4 else [(1, 1)]
        splits, found = self._splits or usual, []
        counts = parse_numbers("--colocated-nodes", self.setups.colocated_nodes or "")
        for chunk in parse_numbers("--chunks", self.setups.chunks):
            for nodes in counts or sorted({1, *map(sum, splits)}, reverse=True):
                setting = f"{nodes} node{'s' * (nodes > 1)}, chunks of {chunk}"
                options = {"disaggregate": "always", "max_num_batched_tokens": chunk}
                found.append(self._ours(COLOCATED, setting, 0, nodes, **options))
        for p, d in splits if self.setups.always else ():
            found.append(self._ours(DISAGGREGATED, f"{p}+{d} nodes", p, d, disaggregate="always"))
        return found

    def _ours(self, family: str, setting: str, p: int, d: int, **options: object) -> Contender:
        options |= {"prefill": p, "decode": d}
        return ours(family, setting, self.setups.model, self._cores, *self._words, **options)


def _split(text: str) -> tuple[int, int]:
    counts = parse_numbers("--split", text.replace("+", " "))
    if len(counts) != 2:
        raise BenchError(f"--split takes prefill and decode nodes, such as 1+2, not {text!r}.")
    return counts[0], counts[1]
