"""The alert rules under promtool. Each case changes a healthy cluster's series for half an hour."""

import subprocess
from pathlib import Path

import yaml

from tests.support.servers import find_program

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/helm/kvrelay/monitoring/alerts.yml"
ALERTS = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
GLOBAL = "KvrelayNoProxy"
"""It is about all clusters together. Every other rule must keep them apart."""


def steady(value):
    return f"{value}+0x60"


def rising(step):
    return f"0+{step}x60"


ONCE = "0+0x55 1000+0x4"
"""A burst two minutes before the end."""
GONE = "1+0x20 0+0x39"
BLINK = "1+0x58 0 0"

PROXY_UP, NODE_UP = 'up{job="kvrelay-proxy"}', 'up{job="kvrelay-node"}'
PREFILLERS = 'kvrelay_nodes{role="prefill",state="ready"}'
DECODERS = 'kvrelay_nodes{role="decode",state="ready"}'
RECOMPUTED = 'kvrelay_recomputed_tokens_total{reason="load_failure"}'
LOADED, UNSTORED = 'kvrelay_loaded_tokens_total{source="peer"}', "kvrelay_store_fallbacks_total"
OUTPUT, COMPUTED = "kvrelay_output_tokens_total", 'kvrelay_computed_tokens_total{phase="prompt"}'
QUICK = 'kvrelay_first_token_seconds_bucket{le="10"}'
LATE = "kvrelay_late_requests_total"
TIER_UP = 'kvrelay_tier_up{tier="remote"}'
MODEL_UP = 'kvrelay_model_up{model="m"}'
HEALTHY = {
    **dict.fromkeys([PROXY_UP, NODE_UP, PREFILLERS, DECODERS, TIER_UP, MODEL_UP], steady(1)),
    **dict.fromkeys([RECOMPUTED, UNSTORED, "kvrelay_stalled_seconds"], steady(0)),
    **dict.fromkeys([LOADED, OUTPUT, COMPUTED, QUICK], rising(1000)),
    'kvrelay_first_token_seconds_bucket{le="30"}': rising(1000),
    'kvrelay_first_token_seconds_bucket{le="+Inf"}': rising(1000),
    'kvrelay_requests_total{outcome="ok"}': rising(1000),
    'kvrelay_routes_total{kind="disaggregated"}': rising(1000),
    "kvrelay_active_requests": steady(3),
}
STILL = {OUTPUT: steady(9), COMPUTED: steady(9)}


def ended(outcome, count):
    return {f'kvrelay_requests_total{{outcome="{outcome}"}}': rising(count)}


def moved(cause, series):
    return {f'kvrelay_failovers_total{{cause="{cause}"}}': series}


# By alert: the changes that fire it, and those that come close. None takes a series away.
CASES = {
    "KvrelayKVRecomputed": (
        [
            {RECOMPUTED: rising(60)},
            {RECOMPUTED: rising(1), LOADED: steady(0)},
            {UNSTORED: rising(60)},
        ],
        [
            {RECOMPUTED: rising(40), UNSTORED: rising(40)},
            {RECOMPUTED: ONCE},
            {LOADED: steady(0)},
            {'kvrelay_recomputed_tokens_total{reason="preemption"}': rising(900)},
        ],
    ),
    "KvrelayNoProgress": (
        [STILL, STILL | {COMPUTED: None}],
        [{OUTPUT: steady(9)}, {COMPUTED: None}, STILL | {"kvrelay_active_requests": steady(0)}],
    ),
    "KvrelayNodeStalled": (
        [{"kvrelay_stalled_seconds": "0+0x56 30 60 90 120"}],
        [{"kvrelay_stalled_seconds": steady(20)}],
    ),
    "KvrelayNoProxy": ([{PROXY_UP: None}, {PROXY_UP: "1+0x53 0+0x6"}], [{PROXY_UP: BLINK}]),
    "KvrelayNoReadyNode": (
        [dict.fromkeys([PREFILLERS, DECODERS, MODEL_UP], steady(0))],
        [{PREFILLERS: BLINK, DECODERS: BLINK}],
    ),
    "KvrelayModelDown": ([{MODEL_UP: GONE}], [{MODEL_UP: BLINK}]),
    "KvrelayPoolEmpty": ([{PREFILLERS: GONE}, {DECODERS: GONE}], [{PREFILLERS: steady(0)}]),
    "KvrelayTargetDown": ([{NODE_UP: GONE}], [{NODE_UP: BLINK}, {'up{job="other"}': GONE}]),
    "KvrelayRequestsFail": (
        [ended("error", 60), ended("unavailable", 60)],
        [ended("error", 40), ended("cancelled", 900)],
    ),
    "KvrelayOverloaded": (
        [ended("rejected", 20), {LATE: rising(150)}],
        [ended("rejected", 5), {LATE: rising(80)}],
    ),
    "KvrelaySlowFirstToken": ([{QUICK: rising(900)}], [{QUICK: rising(960)}]),
    "KvrelayRepeatedFailovers": (
        [moved("silent", rising(1))],
        [moved("drain", rising(1)), moved("silent", "0+0x41 50+0x18")],
    ),
    "KvrelayTierDown": ([{TIER_UP: GONE}], [{TIER_UP: BLINK}]),
    "KvrelayCacheFull": (
        [{"kvrelay_preemptions_total": rising(1)}],
        [{"kvrelay_preemptions_total": ONCE}],
    ),
}


def promtool(*words):
    result = subprocess.run([find_program("promtool"), *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def scenario(clusters):
    """Clusters that share a Prometheus, as pairs of changes and the only alerts that may fire."""
    series, firing = [], []
    for number, (changes, alerts) in enumerate(clusters):
        release = f'release="{number}"'
        for name, values in (HEALTHY | changes).items():
            metric, _, labels = name.removesuffix("}").partition("{")
            if values:
                series.append({"series": f"{metric}{{{release},{labels}}}", "values": values})
        for alert in alerts:
            own = "" if alert == GLOBAL else release
            firing.append({"labels": f'{{alertname="{alert}",{own}}}', "value": 1})
    check = {
        "expr": 'count by (alertname, release) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": firing,
    }
    return {"interval": "30s", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_alone_and_stays_quiet_when_it_should(tmp_path):
    assert list(CASES) == ALERTS
    together, alone = [({}, [])], []
    for alert, (loud, quiet) in CASES.items():
        assert loud and quiet
        cases = alone if alert == GLOBAL else together
        cases += [(changes, [alert]) for changes in loud] + [(changes, []) for changes in quiet]
    tests = [scenario(together), *(scenario([case]) for case in alone)]
    suite = {"rule_files": [str(RULES)], "evaluation_interval": "30s", "tests": tests}
    (tmp_path / "suite.yml").write_text(yaml.safe_dump(suite))
    promtool("test", "rules", tmp_path / "suite.yml")


def test_the_configurations_are_valid_and_find_the_rules():
    promtool("check", "config", *(ROOT / "deploy/monitoring").glob("prometheus*.yml"))


def test_the_manual_says_what_to_do_about_each_alert():
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [line.split("`")[1] for line in manual.splitlines() if "| `Kvrelay" in line] == ALERTS
