"""The engine's Prometheus metrics. Every label takes its values from a short, fixed list."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from engine.live_request import LiveRequest
from engine.plan import Row
from engine.request import LOCAL
from engine.speculation.methods import NAMES
from protocol.jobs import Speculation

_STEP_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
LOAD_SOURCES = ("peer", "host", "disk", "remote")
LOAD_CAUSES = (
    *("missing", "corrupt", "unavailable", "timeout", "unreachable", "refused"),
    *("peer", "peer_lost", "protocol", "transport", "full", "internal"),
)


class EngineMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = self._counter
        self._longest_idle = self._gauge(
            "longest_idle_seconds", "The longest time with work waiting and no step running."
        )
        self._longest_idle_seconds = 0.0
        text = "Tokens computed, including recomputed ones and those dropped after a stop."
        computed = counter("computed_tokens", text, "phase")
        self._prompt_tokens, self._output_tokens = map(computed.labels, ("prompt", "output"))
        self.loaded_tokens = counter("loaded_tokens", "Tokens whose KV was loaded.", "source")
        self.load_failures = counter("load_failures", "Short or failed loads.", "source", "cause")
        recomputed = counter(
            "recomputed_tokens",
            "Tokens computed because their KV did not load or was given up.",
            "reason",
        )
        self._unloaded, self._preempted = map(recomputed.labels, ("load_failure", "preemption"))
        self.repeated_promises = counter(
            "repeated_promises", "Loads that failed a request on a copy that had failed it before."
        )
        text = "Tokens whose KV a draft model or a head has computed or loaded."
        self.draft_kv_tokens = counter("draft_kv_tokens", text, "source")
        self.draft_load_failures = counter(
            "draft_load_failures", "Failed loads of a drafter's KV.", "source"
        )
        self.preemptions = counter("preemptions", "Requests that gave up their blocks.")
        self._drafted = counter("drafted_tokens", "Drafts that steps have verified.", "drafter")
        self._accepted = counter("accepted_tokens", "Drafts that proved right.", "drafter")
        self.step_seconds = Histogram(
            "kvrelay_step_seconds", "One step.", buckets=_STEP_BUCKETS, registry=self.registry
        )
        # Prometheus sees no increase in a counter that first appears with a count.
        self.draft_kv_tokens.labels("computed")
        for drafter in NAMES:
            self.count_drafts(drafter, Speculation())
        self.loaded_tokens.labels(LOCAL)  # copied from one home to another
        for source in LOAD_SOURCES:
            self.draft_kv_tokens.labels(source)
            self.draft_load_failures.labels(source)
            self.loaded_tokens.labels(source)
            for cause in LOAD_CAUSES:
                self.load_failures.labels(source, cause)

    def count_rows(self, rows: Iterable[tuple[LiveRequest, Row]]) -> None:
        """Recomputation is counted only here, since until now another source could prevent it."""
        prompt = output = 0
        for request, row in rows:
            start, end = row.start, row.start + len(row.tokens) - row.drafts
            if start < request.prompt_len:
                prompt += end - start
            else:
                output += end - start
            if start < (until := min(end, request.loads.preempted_until)):
                self._preempted.inc(until - start)
                start = until
            if start < (until := min(end, request.loads.unloaded_until)):
                self._unloaded.inc(until - start)
        self._prompt_tokens.inc(prompt)
        self._output_tokens.inc(output)

    def count_drafts(self, drafter: str, counts: Speculation) -> None:
        self._drafted.labels(drafter).inc(counts.drafted)
        self._accepted.labels(drafter).inc(counts.accepted)
        self._output_tokens.inc(counts.accepted)

    def note_idle(self, seconds: float) -> None:
        if seconds > self._longest_idle_seconds:
            self._longest_idle_seconds = seconds
            self._longest_idle.set(seconds)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"kvrelay_{name}", text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"kvrelay_{name}", text, labels, registry=self.registry)
