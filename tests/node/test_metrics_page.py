"""docs/metrics.md lists what is exported. `python -m tests.node.test_metrics_page` rewrites it."""

import re
from pathlib import Path

from api.tenants.usage import Usage
from engine.engine import Occupancy
from engine.metrics import LOAD_CAUSES
from node.metrics import NodeMetrics, Scrape
from node.vllm_metrics import VllmScrape
from protocol.wire import NodeStatus
from proxy.metrics import Metrics

PAGE = Path(__file__).parents[2] / "docs" / "metrics.md"
TABLES = "### The proxy"
"""The page's last part begins with this."""


def table(registry, collector):
    own = {
        collector._name: collector._labelnames
        for collector in registry._collector_to_names
        if hasattr(collector, "_labelnames")
    }
    rows = ["| metric | type | labels | meaning |", "| --- | --- | --- | --- |"]
    for family in collector.collect():
        if not family.name.startswith("kvrelay_process_"):
            names = own.get(family.name) or getattr(family, "_labelnames", ())
            labels = ", ".join(f"`{label}`" for label in names)
            name = family.name + "_total" * (family.type == "counter")
            rows.append(f"| `{name}` | {family.type} | {labels} | {family.documentation} |")
    return "\n".join(rows)


def page():
    node = NodeMetrics()
    scrape = Scrape(node, NodeStatus(role="decode"), 0, [{}])
    proxy = table(*[Metrics().registry] * 2)
    vllm = table(node.registry, VllmScrape("", Occupancy(0, 0, 0, 0, 1, 0), 16, 1))
    head = PAGE.read_text().partition(TABLES)[0]
    return (
        f"{head}{TABLES}\n\n{proxy}\n"
        f"\n### The proxy, with --tenants\n\n{table(node.registry, Usage())}\n"
        f"\n### A node\n\n{table(node.registry, scrape)}\n"
        f"\n### A node, under vLLM's names\n\n{vllm}\n"
    )


def test_the_page_lists_exactly_the_metrics_that_are_exported():
    assert PAGE.read_text() == page()


def test_every_cause_of_a_failed_load_has_its_series_from_the_start():
    packages = ("decode_node", "engine", "kv_cache", "node", "prefill_node", "transfer")
    files = [file for name in packages for file in (PAGE.parents[1] / name).rglob("*.py")]
    sources = [file.read_text() for file in files if "probe" not in file.stem]  # no loads
    raised = re.findall(r'(?:LoadFailure|\.fail|give_up)\(\s*"(\w+)"', "".join(sources))
    assert {"timeout", "corrupt", "peer_lost"} <= set(raised) <= set(LOAD_CAUSES)


if __name__ == "__main__":
    PAGE.write_text(page())
