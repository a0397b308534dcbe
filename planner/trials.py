"""Simulated goodput: the same trials and ladder of rates as `kvrelay bench --search`."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cache

from msgspec import structs

from api.model.files import ModelError, ModelFiles
from api.settings import ServiceSettings
from benchmarks.errors import BenchError
from benchmarks.load import trial, workloads
from benchmarks.load.client import Sample
from benchmarks.load.search import DOUBLINGS, highest
from benchmarks.load.stats import Targets, gap_target, meets
from benchmarks.load.workloads import Piece, Session, Source, Turn
from benchmarks.options import Workload
from benchmarks.report.results import Report
from kv_cache.layout import group_layers
from planner.estimate import Estimate
from planner.options import FleetOptions
from planner.profile import Profile, load
from planner.simulation import MissLimit, Topology, simulate
from proxy.routing import POLICIES

MOST_SESSIONS_WITH_LUCK = 2000
"""In a larger trial, a few requests hardly change the share that misses."""


def open_fleet(fleet: FleetOptions) -> tuple[Profile, Topology]:
    """The profile with its overrides, and a topology of no nodes that holds the other options."""
    if fleet.routing_policy not in POLICIES:
        raise BenchError(f"--routing-policy must be one of {', '.join(POLICIES)}.")
    profile = load(fleet.profile)
    blocks, longest = profile.kv_blocks, profile.max_model_len
    if tokens := fleet.kv_cache_tokens:
        blocks = -(-tokens // profile.block_size) * len(group_layers(profile.windows))
        longest = min(longest, tokens)
    profile = structs.replace(
        profile,
        kv_blocks=blocks,
        max_model_len=fleet.max_model_len or longest,
        max_num_seqs=fleet.max_num_seqs or profile.max_num_seqs,
    )
    auto, chunk = fleet.disaggregate == "auto", profile.max_num_batched_tokens
    return profile, Topology(0, 0, chunk, auto, fleet.routing_policy, fleet.one_machine)


def told(topology: Topology, targets: Targets) -> Topology:
    """With the `--ttft-target` and `--itl-target` of a server that is to meet these targets."""
    first_token = targets.get("ttft", trial.USUAL_TTFT_MS)
    return replace(topology, ttft_target=first_token, itl_target=gap_target(targets))


def source_of(workload: Workload, model: str) -> Source:
    """A text becomes its tokens, so that common beginnings are shared."""
    source = workloads.source(workload)
    if not workload.textual:
        return source
    count = token_counter(model)
    return lambda sessions: count(source(sessions))


def token_counter(model: str) -> Callable[[list[Session]], list[Session]]:
    try:
        tokenizer = ModelFiles.load(ServiceSettings.model_construct(model=model)).tokenizer
    except ModelError as error:
        raise BenchError(f"Cannot count the prompts' tokens; give --tokenizer. {error}") from None

    @cache
    def counted(turn: Turn) -> Turn:
        ids = tokenizer.encode(turn.prompt).ids or [0]
        return Turn(tuple(Piece(token, 1) for token in ids), turn.output_tokens)

    return lambda sessions: [
        structs.replace(each, turns=tuple(map(counted, each.turns))) for each in sessions
    ]


def warn_of_failures(report: Report, samples: list[Sample]) -> None:
    for error, count in Counter(sample.error for sample in samples if sample.error).items():
        report.warn(f"{count:,} of {len(samples):,} simulated requests failed: {error}.")


def play_trial(
    profile: Profile, topology: Topology, sessions: list[Session], targets: Targets
) -> list[Sample] | None:
    """None if too many requests missed their targets."""
    requests = sum(len(session.turns) for session in sessions)
    first_token = min(targets.get(name, math.inf) for name in ("ttft", "e2el")) / 1000
    allowed = trial.allowed_misses(requests)
    limit = MissLimit(lambda sample: meets(sample, targets), allowed, first_token)
    samples = simulate(profile, topology, sessions, limit)
    good = sum(map(limit.good, samples)) if len(samples) == requests else 0
    return samples if good >= requests - allowed else None


async def without_luck(
    passes: Callable[[int], Awaitable[bool]], found: int, alike: int, low: int, high: int
) -> int:
    """A rung that passes, with about as many passes above it as failures below.

    Near the limit, one slow step can decide a trial, so passes and failures mix, and a search may
    have `found` any edge among them. So rungs are tried downwards until `alike` in a row pass, and
    upwards until as many fail.
    """
    tried: dict[int, bool] = {}
    for rungs, usual in ((range(found, low - 1, -1), True), (range(found + 1, high + 1), False)):
        in_a_row = 0
        for rung in rungs:
            tried[rung] = await passes(rung)
            in_a_row = in_a_row + 1 if tried[rung] == usual else 0
            if in_a_row == alike:
                break
    passed = sorted(rung for rung in tried if tried[rung])
    edge = min(tried) + len(passed) - 1  # if every pass lay below every failure
    return max((rung for rung in passed if rung <= edge), default=passed[0])


@dataclass
class Trials:
    report: Report
    profile: Profile
    source: Source
    targets: Targets
    steps: int
    fewest: int = trial.FEWEST_SESSIONS
    judges_queue: bool = True
    _passed: dict[tuple[Topology, float], bool] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        some, longest = self.source(max(self.fewest, 200)), self.profile.max_model_len
        if sum(workloads.length(each) > longest for each in some) > trial.allowed_misses(len(some)):
            raise BenchError(
                f"Over a tenth of the requests are longer than the nodes' {longest:,} tokens: "
                "raise --max-model-len, or shorten the workload."
            )
        self.estimate = Estimate.of(self.profile, some, gap_target(self.targets) / 1000)

    def rate(self, rung: int | None) -> float:
        return 0.0 if rung is None else 2 ** (rung / self.steps)

    def sessions(self, rate: float) -> list[Session]:
        return trial.sessions(self.source, rate, self.targets, self.fewest)

    async def passes(self, topology: Topology, rate: float) -> bool:
        if (topology, rate) not in self._passed:
            await asyncio.sleep(0)  # where a signal can end the search
            samples = play_trial(self.profile, topology, self.sessions(rate), self.targets)
            grows = samples and self.judges_queue and trial.queue_grows(samples, self.targets)
            self._passed[topology, rate] = bool(samples and not grows)
        return self._passed[topology, rate]

    async def goodput(self, topology: Topology, start: int | None = None) -> int | None:
        """The rung at which trials turn from passing to failing, or None."""

        def passes(rung: int) -> Awaitable[bool]:
            return self.passes(topology, self.rate(rung))

        guess = round(math.log2(topology.nodes / self.estimate.seconds) * self.steps)
        low, high = guess - (DOUBLINGS + 2) * self.steps, guess + DOUBLINGS * self.steps
        start = guess if start is None else start
        rung = await highest(passes, start, max(1, self.steps // 4), low, high)
        if rung == high:
            self.report.warn("A set-up passed at every rate tried: raise --num-prompts.")
        if rung is None or len(self.sessions(self.rate(rung))) > MOST_SESSIONS_WITH_LUCK:
            return rung
        return await without_luck(passes, rung, max(2, self.steps // 8), low, high)

    async def smallest(
        self, sized: Callable[[int], Topology], rate: float, most: int
    ) -> Topology | None:
        """The first of `sized(1)` to `sized(most)` that carries `rate`."""
        start = -math.ceil(rate * self.estimate.seconds)
        found = await highest(lambda n: self.passes(sized(-n), rate), start, 1, -most, -1)
        return None if found is None else sized(-found)
