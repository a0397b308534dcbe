"""A node's Prometheus metrics: the engine's, the hand-off's, and those read at each scrape."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.metrics import EngineMetrics
from kv_cache.tiers.health import TierStats
from protocol.wire import NodeStatus

_TIER_COUNTERS = {
    "hits": "Entries loaded and verified.",
    "misses": "Entries not found or not delivered.",
    "stores": "Entries stored.",
    "dropped": "Entries not stored, because the tier was behind or down.",
    "evictions": "Entries evicted.",
    "errors": "Failed operations and damaged entries.",
    "bytes_read": "Bytes loaded.",
    "bytes_written": "Bytes stored.",
}
_STATUS_GAUGES = {
    "running": "Sequences that hold blocks and are loading or computing.",
    "waiting": "Sequences that wait for admission.",
    "queued_tokens": "Prompt tokens that the node has yet to compute.",
    "kv_blocks_in_use": "Blocks and inbox slots held by a request, a lease or a transfer.",
    "kv_blocks_free": "Blocks of the paged cache that are empty or merely cached.",
    "inbox_set_aside": "Inbox slots that wait for a stalled sender.",
}


class NodeMetrics(EngineMetrics):
    def __init__(self, kernels: str = "", weight_bytes: int = 0, kv_buffer_bytes: int = 0) -> None:
        super().__init__()
        counter, gauge = self._counter, self._gauge
        ProcessCollector(namespace="kvrelay", registry=self.registry)
        gauge("info", "Always 1.", "kernels").labels(kernels).set(1)
        gauge("kv_buffer_bytes", "Paged cache and inbox, over all ranks.").set(kv_buffer_bytes)
        gauge("weight_bytes", "The weights that the fullest rank holds.").set(weight_bytes)
        self.stalled = gauge("stalled_seconds", "For how long work has waited without progress.")
        moved = counter("transfer_bytes", "KV moved between nodes.", "direction")
        self.bytes_sent, self.bytes_received = map(moved.labels, ("sent", "received"))
        self.transfer_seconds = counter(
            "transfer_seconds", "Time spent moving and verifying the KV received, hidden or not."
        )
        self.inbox_full = counter("inbox_full", "Pushes that became pulls for lack of slots.")


@dataclass
class Scrape(Collector):
    metrics: NodeMetrics
    status: NodeStatus
    evicted_blocks: int
    tiers: list[dict[str, TierStats]]
    """By rank."""

    def collect(self) -> Iterator[Metric]:
        yield from self.metrics.registry.collect()
        for name, text in _STATUS_GAUGES.items():
            yield GaugeMetricFamily(f"kvrelay_{name}", text, getattr(self.status, name))
        text = "Cached blocks that the paged cache gave up for new ones."
        yield CounterMetricFamily("kvrelay_kv_blocks_evicted", text, self.evicted_blocks)
        by_tier = {tier: [r[tier] for r in self.tiers if tier in r] for tier in self.tiers[0]}
        for name, text in _TIER_COUNTERS.items():
            family = CounterMetricFamily(f"kvrelay_tier_{name}", text, labels=["tier"])
            for tier, ranks in by_tier.items():
                family.add_metric([tier], sum(getattr(stats, name) for stats in ranks))
            yield family
        used = GaugeMetricFamily("kvrelay_tier_bytes_used", "A tier's size.", labels=["tier"])
        up = GaugeMetricFamily("kvrelay_tier_up", "0 during an outage.", labels=["tier"])
        for tier, ranks in by_tier.items():
            sizes = [stats.bytes_used for stats in ranks]
            used.add_metric([tier], sum(sizes) if tier == "host" else max(sizes))
            up.add_metric([tier], all(stats.up for stats in ranks))
        yield from (used, up)
