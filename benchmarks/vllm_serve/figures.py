"""A run's figures by vLLM's definitions, under the keys of its file and the labels of its table.

Latency counts from when a request was sent, and percentiles are interpolated. `kvrelay bench`
counts from when it was due, and gives only values that were measured.
"""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from benchmarks.load.client import Sample
from benchmarks.load.generator import Run
from benchmarks.load.stats import Targets, percentile

Figures = dict[str, Any]

_WIDTH = 50
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_LATENCIES = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
    "client_queue_time": ("Client Queue Time", "Client-side Queueing"),
    "e2el_including_client_queue": (
        "E2EL incl. Client Queue",
        "Queue-inclusive End-to-end Latency",
    ),
}


def figures_of(args: Namespace, run: Run, arrivals: list[float], targets: Targets) -> Figures:
    """`arrivals` has each request's time, from the start of the run."""
    timed = [(s, _seconds(s, run.start + arrivals[s.session])) for s in run.samples]
    done = [sample for sample, _ in timed if not sample.error]
    latencies = [own for sample, own in timed if not sample.error]
    prompt, output = sum(s.prompt_tokens for s in done), sum(s.output_tokens for s in done)
    good = sum(_meets(own, targets) for own in latencies)
    figures: Figures = {
        "duration": run.seconds,
        "completed": len(done),
        "failed": len(timed) - len(done),
        "total_input_tokens": prompt,
        "total_output_tokens": output,
        "request_throughput": len(done) / run.seconds,
        "request_goodput": good / run.seconds if targets else None,
        "output_throughput": output / run.seconds,
        "total_token_throughput": (prompt + output) / run.seconds,
        "max_output_tokens_per_s": _busiest_second(done),
        "max_concurrent_requests": _most_at_once(done),
        "latencies": [own["e2el"][0] for _, own in timed],
        "queue_times": [own["client_queue_time"][0] for _, own in timed],
    }
    if args.save_detailed:
        figures |= {
            "input_lens": [s.prompt_tokens for s in run.samples],
            "output_lens": [0 if s.error else s.output_tokens for s in run.samples],
            "ttfts": [own["ttft"][0] for _, own in timed],
            "itls": [s.gaps for s in run.samples],
            "start_times": [s.sent for s in run.samples],
            "generated_texts": [s.text for s in run.samples],
            "errors": [s.error or "" for s in run.samples],
        }
    for name in args.percentile_metrics:
        values = 1000 * np.array([value for own in latencies for value in own[name]] or [0.0])
        found = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
        found |= {f"p{p:g}": np.percentile(values, p) for p in args.metric_percentiles}
        figures |= {f"{kind}_{name}_ms": float(value) for kind, value in found.items()}
    return figures


def table_of(args: Namespace, figures: Figures) -> Iterator[str]:
    yield " Serving Benchmark Result ".center(_WIDTH, "=")
    for key, label in _TOTALS.items():
        if (value := figures[key]) not in (None, "inf"):
            yield _row(label, float(value) if key == "max_concurrent_requests" else value)
    kinds = ["mean", "median", *(f"p{p:g}" for p in args.metric_percentiles)]
    for name, (short, title) in _LATENCIES.items():
        if name in args.percentile_metrics:
            yield f"{title:-^{_WIDTH}}"
            for kind in kinds:
                yield _row(f"{kind.capitalize()} {short} (ms)", figures[f"{kind}_{name}_ms"])
    yield "=" * _WIDTH


def _row(label: str, value: float) -> str:
    shown = f"{value:.2f}" if isinstance(value, float) else str(value)
    return f"{label + ':':<40} {shown:<10}"


def _seconds(sample: Sample, due: float) -> dict[str, list[float]]:
    times = sample.times or [sample.ended]
    return {
        "ttft": [times[0] - sample.sent],
        "tpot": [] if sample.tpot is None else [sample.tpot],
        "itl": sample.gaps,
        "e2el": [times[-1] - sample.sent],
        "client_queue_time": [sample.sent - due],
        "e2el_including_client_queue": [times[-1] - due],
    }


def _meets(seconds: dict[str, list[float]], targets: Targets) -> bool:
    return all(1000 * percentile(seconds[name] or [0], 99) <= ms for name, ms in targets.items())


def _busiest_second(samples: list[Sample]) -> float:
    """A chunk may hold several tokens, as under speculation, so each counts for its share."""
    start, tokens = min(sample.sent for sample in samples), Counter[int]()
    for sample in samples:
        for index, time in enumerate(sample.times):
            before, after = (
                sample.output_tokens * n // len(sample.times) for n in (index, index + 1)
            )
            tokens[math.floor(time - start)] += after - before
    return float(max(tokens.values(), default=0))


def _most_at_once(samples: list[Sample]) -> int:
    changes = [change for s in samples for change in ((s.sent, 1), (s.ended, -1))]
    return max(accumulate(step for _, step in sorted(changes)))
