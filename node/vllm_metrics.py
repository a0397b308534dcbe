"""A node's load under vLLM's names, which llm-d's scheduler and autoscalers read."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.engine import Occupancy


@dataclass
class VllmScrape(Collector):
    model: str
    occupancy: Occupancy
    block_size: int
    layer_groups: int

    def collect(self) -> Iterator[Metric]:
        load, labels = self.occupancy, {"engine": "0", "model_name": self.model}
        blocks = load.blocks_in_use + load.blocks_free
        yield _gauge("num_requests_running", "As `kvrelay_running`.", load.running, labels)
        yield _gauge("num_requests_waiting", "As `kvrelay_waiting`.", load.waiting, labels)
        text = "The share of the paged cache that is held, from 0 to 1."
        yield _gauge("kv_cache_usage_perc", text, load.blocks_in_use / blocks, labels)
        # Readers multiply the two to get tokens, and a token takes a block in each layer group.
        sizes = {"block_size": self.block_size, "num_gpu_blocks": blocks // self.layer_groups}
        labels = {"engine": "0"} | {name: str(size) for name, size in sizes.items()}
        yield _gauge("cache_config_info", "Always 1. It describes the paged cache.", 1, labels)


def _gauge(name: str, text: str, value: float, labels: dict[str, str]) -> Metric:
    family = GaugeMetricFamily(f"vllm:{name}", text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
