"""One real cluster, as an operator sees it: in Prometheus, in its logs and in its traces."""

import json
import math
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from benchmarks.servers import free_port
from tests.support.checkpoints import tiny_model
from tests.support.cluster import serve, wait_until
from tests.support.collector import collector
from tests.support.servers import Server, find_program

DEPLOY = Path(__file__).parents[2] / "deploy"
SHIPPED = DEPLOY / "helm/kvrelay/monitoring"
PRIVATE = "quokkamarmalade"
ENTRY = "POST /v1/completions"
NODES = ("prefill-0", "decode-0", "decode-1")


class Prometheus(Server):
    """With the configuration for `kvrelay serve`, at another port and a quicker pace."""

    def __init__(self, folder, proxy_port):
        text = (DEPLOY / "monitoring/prometheus-local.yml").read_text()
        text = text.replace(":8000", f":{proxy_port}").replace("../", f"{DEPLOY}/")
        (folder / "prometheus.yml").write_text(re.sub(r"\b\d+s\b", "500ms", text))
        address = f"127.0.0.1:{free_port()}"
        self.http = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60)
        # Debian's build has other defaults for both paths: those of its system service.
        paths = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = [find_program("prometheus"), *paths, f"--web.listen-address={address}"]
        super().__init__(folder, command)

    def ping(self):
        self.query("1")

    def query(self, expression):
        response = self.http.post("/query", data={"query": expression})
        assert response.is_success, f"{expression}: {response.text}"
        return response.json()["data"]["result"]

    def wait_for(self, expression):
        return wait_until(lambda: self.query(expression), what=expression)


class Watched:
    def __init__(self, cluster, prometheus, traces):
        self.cluster, self.prometheus, self.traces = cluster, prometheus, traces
        self.first_series = self.series()

    def ask(self, name, headers=None, **fields):
        body = {"model": self.cluster.model, "prompt": f"{PRIVATE} " * 8, "cache_salt": name}
        body |= {"max_tokens": 8, "ignore_eos": True} | fields
        headers = {"X-Request-Id": name} | (headers or {})
        return self.cluster.http.post("/v1/completions", json=body, headers=headers)

    def records(self, name):
        lines = self.cluster.log.rpartition("\n")[0].splitlines()
        return [record for record in map(json.loads, lines) if record.get("request_id") == name]

    def spans(self, name, *awaited):
        """By name, the last of each, once these have all been exported."""

        def found():
            spans = {span.name: span for span in self.traces.spans(name)}
            return spans.keys() >= {ENTRY, *awaited} and spans

        return wait_until(found, what=f"the spans of {name}")

    def series(self):
        scrapes = (self.cluster.metrics(), self.cluster.metrics("decode-1"))
        return [{(s.name, *sorted(s.labels.items())) for s in each.samples} for each in scrapes]

    def losing(self, node, *names):
        """The accounts of requests that were routed while a node was frozen, and saw it die."""

        def routed():
            return self.cluster.metrics()("kvrelay_routes_total")

        pid, before = self.cluster.pid_of(node), routed()
        os.kill(pid, signal.SIGSTOP)
        with ThreadPoolExecutor() as threads:
            answers = {name: threads.submit(self.ask, name) for name in names}
            try:
                wait_until(lambda: routed() >= before + len(names))
            finally:
                os.kill(pid, signal.SIGKILL)
        return {name: answer.result().json()["kvrelay"] for name, answer in answers.items()}

    @contextmanager
    def without_collector(self):
        self.traces.answering.clear()
        try:
            yield
        finally:
            self.traces.answering.set()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    port = free_port()
    options = {"port": port, "decode": 2, "routing_policy": "round-robin", "cpu_cache": "16MiB"}
    options |= {"log_format": "json", "log_level": "debug", "enable_log_requests": True}
    options |= {"max_model_len": 2048, "peer_timeout": 60}
    env = {"OTEL_BSP_SCHEDULE_DELAY": "50", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    with (
        Prometheus(tmp_path_factory.mktemp("prometheus"), port) as prometheus,
        collector() as traces,
        serve(tiny_model(), env=env, otlp_traces_endpoint=traces.url, **options) as cluster,
    ):
        yield Watched(cluster, prometheus, traces)


def test_one_trace_spans_the_proxy_prefill_transfer_and_decode(watched):
    trace, caller = "ab" * 16, "cd" * 8
    answer = watched.ask("whole", {"traceparent": f"00-{trace}-{caller}-01"}).json()
    decoder, length = answer["kvrelay"]["decode_node"], answer["usage"]["prompt_tokens"]
    spans = watched.spans("whole", "attempt", "prefill", "send", "transfer", "prompt", "decode")
    entry, attempt = spans.pop(ENTRY), spans.pop("attempt")
    assert (entry.service, entry.trace, entry.parent) == ("kvrelay-proxy", trace, caller)
    assert (attempt.service, attempt.trace, attempt.parent) == ("kvrelay-proxy", trace, entry.id)
    for span in spans.values():
        assert (span.trace, span.parent, span.error) == (trace, attempt.id, None)
        assert attempt.start < span.start <= span.end
    places = {name: (span.service, span.instance) for name, span in spans.items()}
    assert places["prefill"] == places["send"] == ("kvrelay-prefill", "prefill-0")
    assert places["transfer"] == places["prompt"] == places["decode"] == ("kvrelay-decode", decoder)
    assert spans["prefill"].end < spans["transfer"].end < spans["decode"].start < entry.end
    assert spans["prefill"].facts["tokens"] == spans["prompt"].facts["pushed"] == length - 1
    assert spans["decode"].facts["output_tokens"] == entry.facts["output_tokens"] == 8


def test_a_callers_choice_not_to_sample_holds_and_a_broken_parent_is_ignored(watched):
    watched.ask("unsampled", {"traceparent": f"00-{'ef' * 16}-{'cd' * 8}-00"}).raise_for_status()
    watched.ask("broken", {"traceparent": "00-zz", "tracestate": "=,="}).raise_for_status()
    assert watched.spans("broken", "prefill", "decode")[ENTRY].parent == ""
    assert not watched.traces.spans("unsampled")


def test_the_id_that_the_client_is_given_runs_through_every_services_log(watched):
    answer = watched.ask("", cache_salt="unnamed")
    name, decoder = answer.headers["x-request-id"], answer.json()["kvrelay"]["decode_node"]
    expected = {("proxy", ENTRY), ("proxy", "attempt")}
    expected |= {("prefill-0", stage) for stage in ("queue", "prefill", "send")}
    expected |= {(decoder, stage) for stage in ("queue", "transfer", "prompt", "decode")}
    wait_until(lambda: {(r["service"], r.get("stage")) for r in watched.records(name)} == expected)


def test_a_refusal_is_recorded_without_its_message(watched):
    answer = watched.ask("refused", response_format={"type": PRIVATE})
    assert answer.status_code == 400 and PRIVATE in answer.text
    assert watched.spans("refused")[ENTRY].error == "400"
    assert [(r["stage"], r["error"]) for r in watched.records("refused")] == [(ENTRY, "400")]


def test_a_hang_up_ends_every_span(watched):
    body = {"model": watched.cluster.model, "prompt": PRIVATE, "stream": True}
    body |= {"max_tokens": 2000, "ignore_eos": True, "n": 8}
    headers = {"X-Request-Id": "left"}
    with watched.cluster.http.stream("POST", "/v1/completions", json=body, headers=headers) as sse:
        next(line for line in sse.iter_lines() if line.startswith("data:"))
    assert watched.spans("left", "attempt", "decode")[ENTRY].facts["hung_up"] is True


def test_a_collector_that_hangs_holds_up_no_request(watched):
    with watched.without_collector():
        watched.ask("hung-0").raise_for_status()
        wait_until(lambda: watched.traces.spans("hung-0"))  # exports are under way, and stay so
        for number in range(1, 4):
            watched.ask(f"hung-{number}").raise_for_status()
    watched.spans("hung-3", "prefill", "decode")


@pytest.fixture(scope="module")
def faults(watched):
    """The accounts of a hand-off that lost its prefill node, and of a request that was moved."""
    prometheus = watched.prometheus
    prometheus.wait_for(f"count(kvrelay_process_start_time_seconds) == {1 + len(NODES)}")
    watched.ask("scraped").raise_for_status()
    for direction in ("sent", "received"):
        prometheus.wait_for(f'rate(kvrelay_transfer_bytes_total{{direction="{direction}"}}[1m])')
    accounts = watched.losing("prefill-0", "recomputed")
    prometheus.wait_for("rate(kvrelay_recomputed_tokens_total[1m]) > 0")
    accounts |= watched.losing("decode-0", "either", "other")  # They take the nodes in turn.
    prometheus.wait_for("rate(kvrelay_failovers_total[1m]) > 0")
    return accounts


def test_a_failed_transfer_shows_in_the_trace_the_log_and_the_alerts(watched, faults):
    assert faults["recomputed"]["load_failures"] == 1
    spans = watched.spans("recomputed", "transfer", "prompt")
    assert spans["transfer"].error in ("peer_lost", "unreachable")
    assert spans["prompt"].facts["computed"] == spans[ENTRY].facts["prompt_tokens"]
    (warning,) = (r for r in watched.records("recomputed") if r["level"] == "warning")
    assert warning["service"] == faults["recomputed"]["decode_node"]
    watched.prometheus.wait_for('ALERTS{alertname="KvrelayKVRecomputed"}')


def test_a_failover_is_a_second_attempt_in_the_same_trace_and_log(watched, faults):
    (name,) = (name for name, account in faults.items() if account["failovers"])
    spans = watched.spans(name, "decode")
    first, second = (span for span in watched.traces.spans(name) if span.name == "attempt")
    assert (first.facts["decode_node"], first.error) == ("decode-0", "link_closed")
    assert (second.facts["decode_node"], second.error) == ("decode-1", None)
    assert first.parent == second.parent == spans[ENTRY].id
    assert spans["decode"].parent == second.id
    said = {(record["service"], record["message"]) for record in watched.records(name)}
    assert ("proxy", "Moving off decode-0 (link_closed)") in said
    assert "decode-1" in dict(said)


def test_no_log_or_span_holds_a_prompts_text(watched, faults):
    assert watched.records("recomputed") and PRIVATE not in watched.cluster.log
    exported = b"".join(watched.traces.bodies)
    assert b"recomputed" in exported and PRIVATE.encode() not in exported


def test_neither_traffic_nor_faults_add_a_series(watched, faults):
    assert watched.series() == watched.first_series


def test_every_query_of_the_dashboard_has_data(watched, faults):
    panels = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
    targets = [target for panel in panels if panel["type"] != "row" for target in panel["targets"]]
    assert len(targets) > 30
    for target in targets:
        series = watched.prometheus.query(target["expr"].replace("$__rate_interval", "5m"))
        assert any(math.isfinite(float(each["value"][1])) for each in series), target["expr"]
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert any(label in each["metric"] for each in series), (target["expr"], label)


def test_every_comparison_in_the_alerts_has_data_on_both_sides(watched, faults):
    (group,) = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"]
    (loaded,) = watched.prometheus.http.get("/rules").json()["data"]["groups"]
    healthy = [rule["name"] for rule in loaded["rules"] if rule["health"] == "ok"]
    assert healthy == [rule["alert"] for rule in group["rules"]]
    for rule in group["rules"]:
        between = r"\s(?:and|or|unless)\s(?:ignoring \(.*?\))?"
        for part in re.split(between, rule["expr"].removeprefix("absent")):
            # With `bool`, a comparison that is false gives 0 instead of nothing.
            assert watched.prometheus.query(re.sub(r" (>|==) ", r" \1 bool ", part)), part
