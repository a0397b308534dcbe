"""docs/metrics.md lists what is exported. `python -m tests.node.test_metrics_page` rewrites it."""

from pathlib import Path

from api.wire import NodeStatus
from node.metrics import NodeMetrics
from proxy.metrics import Metrics

PAGE = Path(__file__).parents[2] / "docs" / "metrics.md"
HEAD = """# Metrics

The proxy and every node serve Prometheus metrics at `/metrics`, along with the usual process
metrics as `kvrelay_process_*`. A few names occur on both, so select by job. No label holds a
client's text or a node's id. A tier counts entries, each one KV head of one block.
"""


def table(registry):
    own = {
        collector._name: collector._labelnames
        for collector in registry._collector_to_names
        if hasattr(collector, "_labelnames")
    }
    rows = ["| metric | type | labels | meaning |", "| --- | --- | --- | --- |"]
    for family in registry.collect():
        if not family.name.startswith("kvrelay_process_"):
            names = own.get(family.name) or getattr(family, "_labelnames", ())
            labels = ", ".join(f"`{label}`" for label in names)
            name = family.name + "_total" * (family.type == "counter")
            rows.append(f"| `{name}` | {family.type} | {labels} | {family.documentation} |")
    return "\n".join(rows)


def page():
    node = NodeMetrics()
    node.status = NodeStatus(role="decode")
    proxy = table(Metrics().registry)
    return f"{HEAD}\n## The proxy\n\n{proxy}\n\n## A node\n\n{table(node.registry)}\n"


def test_the_page_lists_exactly_the_metrics_that_are_exported():
    assert PAGE.read_text() == page()


if __name__ == "__main__":
    PAGE.write_text(page())
