"""The proxy's Prometheus metrics. No label holds a node's id or a client's text."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from protocol.jobs import Served

WAITS = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
GAPS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
OUTCOMES = ("ok", "cancelled", "rejected", "unavailable", "slow_client", "error", "rerouted")
VERSION_OUTCOMES = ("ok", "cancelled", "failed")
CAUSES = ("link_closed", "silent", "unhealthy", "node_error", "drain")
SOURCES = ("local", "pushed", "pulled", "offloaded", "computed")


class VersionMetrics(NamedTuple):
    """What tells a new version from the old one during a rollout."""

    requests: dict[str, Counter]
    first_token: Histogram

    def add(self, outcome: str, first_token: float | None) -> None:
        self.requests[outcome].inc()
        if first_token is not None:
            self.first_token.observe(first_token)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="kvrelay", registry=self.registry)
        counter = partial(Counter, namespace="kvrelay", registry=self.registry)
        gauge = partial(Gauge, namespace="kvrelay", registry=self.registry)
        seconds = partial(Histogram, namespace="kvrelay", unit="seconds", registry=self.registry)
        self.requests = self._counters("requests", "Requests that ended.", "outcome", OUTCOMES)
        self.failovers = self._counters(
            "failovers", "Streams that lost their node.", "cause", CAUSES
        )
        self.prompt_tokens = self._counters(
            "prompt_tokens", "Where decode nodes got each prompt token's KV.", "source", SOURCES
        )
        self.routes = self._counters(
            "routes", "Routing decisions.", "kind", ("disaggregated", "colocated", "split")
        )
        self.moves = self._counters(
            "moves", "Tries to move a stream off a crowded node.", "outcome", ("moved", "stayed")
        )
        self.role_changes = self._counters(
            "role_changes", "Nodes that switched, by their new role.", "role", ("prefill", "decode")
        )
        self.late = counter(
            "late_requests", "Requests that were too late for their target, and waited."
        )
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that no node computed.")
        self.output_tokens = counter("output_tokens", "Tokens received for clients.")
        self.store_fallbacks = counter(
            "store_fallbacks", "Hand-offs through a shared tier that were recomputed instead."
        )
        self.response_store_failures = counter(
            "response_store_failures", "Calls to --response-store that failed or timed out."
        )
        self.refused_joins = counter("refused_joins", "Nodes that were turned away.")
        self.queue = seconds("queue", "Waiting in the proxy and on the node.", buckets=WAITS)
        self.prefill = seconds("prefill", "Computing the prompt.", buckets=WAITS)
        self.transfer = seconds("transfer", "Waiting for KV once it was computed.", buckets=WAITS)
        self.first_token = seconds("first_token", "Admission to first token.", buckets=WAITS)
        self.token_gap = seconds("token_gap", "Between a stream's steps.", buckets=GAPS)
        self.duration = seconds("request", "Admission to last token.", buckets=WAITS)
        self.active = gauge("active_requests", "Requests admitted and not yet ended.")
        self.queued = gauge("queued_requests", "Requests that wait in the proxy.")
        self.queued_tokens = gauge("queued_tokens", "Prompt tokens that wait in the proxy.")
        self.nodes = gauge("nodes", "Nodes in the fleet.", ["role", "state"])
        self.wanted_nodes = gauge("wanted_nodes", "Nodes that the load needs.", ["role"])
        self.model_wanted_nodes = gauge(
            "model_wanted_nodes", "Nodes that one model's load needs.", ["model", "role"]
        )
        self.model_up = gauge("model_up", "1 while a model can take requests.", ["model"])
        self.refused_nodes = gauge("refused_nodes", "Nodes that ask to join, and may not.")
        version = ["model", "version"]
        self.version_nodes = gauge("version_nodes", "A version's ready nodes.", version)
        self.version_share = gauge(
            "version_share", "A version's share of its model's new requests.", version
        )
        self._version_requests = counter(
            "version_requests", "A version's requests that ended.", [*version, "outcome"]
        )
        self._version_first_token = seconds(
            "version_first_token", "Admission to first token.", version, buckets=WAITS
        )

    def of_version(self, model: str, version: str) -> VersionMetrics:
        return VersionMetrics(
            {
                each: self._version_requests.labels(model, version, each)
                for each in VERSION_OUTCOMES
            },
            self._version_first_token.labels(model, version),
        )

    def forget_version(self, model: str, version: str) -> None:
        with suppress(KeyError):
            self._version_first_token.remove(model, version)
            for outcome in VERSION_OUTCOMES:
                self._version_requests.remove(model, version, outcome)

    def count_prompt(self, served: Served) -> None:
        account = served.account
        for source, counter in self.prompt_tokens.items():
            if tokens := getattr(account.prompt_tokens, source):
                counter.inc(tokens)
        self.cached_tokens.inc(served.cached_tokens)
        self.queue.observe(account.seconds.queue)
        self.prefill.observe(account.seconds.prefill)
        if account.transport:
            self.transfer.observe(account.seconds.transfer)

    def _counters(
        self, name: str, text: str, label: str, values: tuple[str, ...]
    ) -> dict[str, Counter]:
        counter = Counter(name, text, [label], namespace="kvrelay", registry=self.registry)
        return {value: counter.labels(value) for value in values}
