"""The chart, on a real kube-apiserver. No kubelet runs, so no pod does."""

import base64
import json
import re
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import valkey
import yaml
from prometheus_client import generate_latest

from benchmarks.servers import free_port
from kvrelay.options import variable
from node.metrics import NodeMetrics, Scrape
from node.settings import NodeSettings
from protocol.wire import NodeStatus
from proxy.metrics import Metrics as ProxyMetrics
from proxy.settings import ProxySettings
from tests.support.cluster import Metrics, wait_until
from tests.support.servers import Server, certificate, find_program

CHART = Path(__file__).parents[2] / "deploy/helm/kvrelay"
IMAGE = {"image": {"repository": "example.test/kvrelay"}}
EVERYTHING = IMAGE | {
    "options": {"max-model-len": 2_000_000, "otlp-traces-endpoint": "http://127.0.0.1:4318"},
    "monitoring": {"dashboard": True},
    "secret": {"apiKey": 12345, "remoteCache": "valkey://:password@store"},
    "claims": {"models": "models", "kv": "kv"},
    "rdma": {"resource": "rdma/hca", "annotations": {"k8s.v1.cni.cncf.io/networks": "ib"}},
    "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "proxy": {"options": {"transfer": "pull", "ttft-target": 500, "auto-switch": False}},
    "prefill": {
        "gpus": 2,
        "options": {"tensor-parallel-size": 2},
        "autoscaling": {"enabled": True},
    },
    "decode": {
        "gpus": 1,
        "options": {"require-rdma": False},
        "autoscaling": {"enabled": True, "target": 16},
    },
}
SEVERAL = IMAGE | {
    "revision": "v2",
    "servedModelName": "big",
    "options": {"chat-template": "big.jinja", "max-model-len": 512},
    "tenants": {"search": {"keys": ["sk-one"], "tokens_per_minute": 20_000_000}},
    "proxy": {"tlsSecret": "certificate"},
    "decode": {"options": {"tensor-parallel-size": 4}, "autoscaling": {"enabled": True}},
    "otherModels": {
        "small": {
            "model": "org/small",
            "servedModelName": "small,an/alias",
            "decode": {"hosts": 2, "options": {"pipeline-parallel-size": 2}},
        }
    },
}
MADE = {"KVRELAY_CLUSTER_SECRET", "KVRELAY_API_KEY", "CACHE_KEY", "STORE_PASSWORD"}
MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}
COLLECTIONS = {
    "ConfigMap": "api/v1/namespaces/default/configmaps",
    "Deployment": "apis/apps/v1/namespaces/default/deployments",
    "HorizontalPodAutoscaler": "apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers",
    "NetworkPolicy": "apis/networking.k8s.io/v1/namespaces/default/networkpolicies",
    "PodDisruptionBudget": "apis/policy/v1/namespaces/default/poddisruptionbudgets",
    "PodTemplate": "api/v1/namespaces/default/podtemplates",
    "Secret": "api/v1/namespaces/default/secrets",
    "Service": "api/v1/namespaces/default/services",
    "StatefulSet": "apis/apps/v1/namespaces/default/statefulsets",
}


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    """An HTTP client of the API server, and the environment that points helm at it."""
    folder = tmp_path_factory.mktemp("kube")
    cert, key = certificate(folder)
    (folder / "tokens").write_text("token,admin,admin,system:masters\n")
    store, peers, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    commands = {
        "etcd": f"--listen-client-urls={store} --advertise-client-urls={store} --unsafe-no-fsync"
        f" --listen-peer-urls=http://127.0.0.1:{peers} --log-level=error",
        "kube-apiserver": f"--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens"
        f" --tls-cert-file={cert} --tls-private-key-file={key} --service-account-issuer=test"
        f" --service-account-key-file={cert} --service-account-signing-key-file={key}"
        " --service-cluster-ip-range=10.96.0.0/24",
    }
    url = f"https://127.0.0.1:{port}"
    with ExitStack() as stack:
        servers = []
        for program, words in commands.items():
            servers.append(subprocess.Popen([find_program(program), *words.split()], cwd=folder))
            stack.callback(servers[-1].wait)
            stack.callback(servers[-1].kill)
        trust = ssl.create_default_context(cafile=cert)
        headers = {"Authorization": "Bearer token"}
        api = httpx.Client(base_url=url, headers=headers, verify=trust, trust_env=False, timeout=60)
        stack.enter_context(api)

        def ready():
            assert all(server.poll() is None for server in servers)
            with suppress(httpx.TransportError):
                return all(api.get(p).is_success for p in ("/readyz", "/api/v1/namespaces/default"))

        wait_until(ready, 180)
        helm_environment = {"HELM_KUBEAPISERVER": url, "HELM_KUBETOKEN": "token"}
        yield api, helm_environment | {"HELM_KUBECAFILE": str(cert), "HOME": str(folder)}


def helm(verb, release, values, environment=None):
    words = [find_program("helm"), verb, release, CHART, "--values", "-"]
    result = subprocess.run(
        words, input=json.dumps(values), env=environment or {}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def rendered(values, kind=None):
    found = [each for each in yaml.safe_load_all(helm("template", "kvrelay", values)) if each]
    return (
        {each["metadata"]["name"]: each for each in found if each["kind"] == kind}
        if kind
        else found
    )


def container(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]


def settings_of(pod, monkeypatch, **variables):
    """What a service reads from a pod's environment, in which `variables` are expanded."""
    (own,) = pod["spec"]["containers"]
    kind = ProxySettings if own["args"] == ["proxy"] else NodeSettings
    with monkeypatch.context() as patch:
        for each in own["env"]:
            assert each["name"] in map(variable, kind.model_fields)
            value = each.get("value", "pod-name")
            patch.setenv(each["name"], re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], value))
        return kind()


def mounted(pod, path):
    """The Secret and its key that a pod has at this path."""
    (mount,) = (
        m
        for m in pod["spec"]["containers"][0]["volumeMounts"]
        if m["mountPath"] == str(path.parent)
    )
    (source,) = (each["secret"] for each in pod["spec"]["volumes"] if each["name"] == mount["name"])
    keys = {each["path"]: each["key"] for each in source.get("items", ())}
    return source["secretName"], keys[path.name] if keys else path.name


def secret(api, name):
    data = api.get(f"{COLLECTIONS['Secret']}/{name}").json()["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def api_key_entries(deployment):
    entries = container(deployment)["env"]
    return [each for each in entries if each.pop("name") == "KVRELAY_API_KEY"]


def api_key_in_use(api, release, notes):
    """The key that the notes lead to. Every pod must read the same one."""
    name, key = re.search(r"get secret (\S+) -o jsonpath='{\.data\.(\w+)}'", notes).groups()
    for kind in ("proxy", "prefill", "decode"):
        deployment = api.get(f"{COLLECTIONS['Deployment']}/{release}-kvrelay-{kind}").json()
        expected = {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}
        assert api_key_entries(deployment) == [expected]
    return secret(api, name)[key]


@pytest.mark.parametrize("values", [IMAGE, EVERYTHING, SEVERAL], ids=["bare", "all", "several"])
def test_the_api_server_accepts_every_field(kube, values):
    api, _ = kube
    objects = rendered(values)
    optional = {"ConfigMap", "HorizontalPodAutoscaler", "PodTemplate"}
    assert {each["kind"] for each in objects} >= COLLECTIONS.keys() - optional
    for group in [each for each in objects if each["kind"] == "LeaderWorkerSet"]:
        objects.remove(group)  # The server lacks its definition, but knows its pods' templates.
        for role in ("leaderTemplate", "workerTemplate"):
            template = group["spec"]["leaderWorkerTemplate"][role]
            objects.append({"kind": "PodTemplate", "metadata": {"name": "a"}, "template": template})
    for each in objects:
        strictly = {"dryRun": "All", "fieldValidation": "Strict"}
        response = api.post(COLLECTIONS[each["kind"]], params=strictly, json=each)
        assert response.status_code == 201, response.text


def test_each_release_makes_its_own_secret_and_api_key_and_an_upgrade_keeps_them(kube):
    api, environment = kube
    helm("install", "one", IMAGE, environment)
    helm("install", "two", IMAGE, environment)
    first = secret(api, "one-kvrelay")
    assert first.keys() == MADE
    made = {*first.values(), *secret(api, "two-kvrelay").values()}
    assert len(made) == 8 and all(len(each) > 40 for each in made)

    notes = helm("upgrade", "one", IMAGE | {"model": "another"}, environment)
    assert secret(api, "one-kvrelay") == first
    assert api_key_in_use(api, "one", notes) == first["KVRELAY_API_KEY"]
    assert first["KVRELAY_API_KEY"] not in notes

    helm("upgrade", "one", EVERYTHING, environment)
    given = {"KVRELAY_API_KEY": "12345", "KVRELAY_REMOTE_CACHE": "valkey://:password@store"}
    assert secret(api, "one-kvrelay") == first | given

    # A release without a cache key had links without TLS, so its secret may be known.
    without = {"json": {"data": {"CACHE_KEY": None}}, "headers": MERGE_PATCH}
    api.patch(f"{COLLECTIONS['Secret']}/two-kvrelay", **without).raise_for_status()
    before = secret(api, "two-kvrelay")
    helm("upgrade", "two", IMAGE, environment)
    after = secret(api, "two-kvrelay")
    assert {key for key in MADE if after[key] != before.get(key)} == {
        "CACHE_KEY",
        "KVRELAY_CLUSTER_SECRET",
    }


def test_a_secret_of_the_users_gets_an_api_key_beside_it_only_while_it_has_none(kube):
    api, environment = kube
    theirs = {"metadata": {"name": "theirs"}, "stringData": {"KVRELAY_CLUSTER_SECRET": "s"}}
    api.post(COLLECTIONS["Secret"], json=theirs).raise_for_status()
    values = IMAGE | {"secret": {"existing": "theirs"}}

    def key_after(verb):
        return api_key_in_use(api, "three", helm(verb, "three", values, environment))

    made = key_after("install")
    assert len(made) > 40 and key_after("upgrade") == made
    theirs["stringData"]["KVRELAY_API_KEY"] = "their-key"
    api.put(f"{COLLECTIONS['Secret']}/theirs", json=theirs).raise_for_status()
    assert key_after("upgrade") == "their-key"


def test_a_secret_that_cannot_be_looked_up_must_hold_the_api_key():
    values = IMAGE | {"secret": {"existing": "theirs"}}
    assert not rendered(values, "Secret")
    for deployment in rendered(values, "Deployment").values():
        reference = {"name": "theirs", "key": "KVRELAY_API_KEY"}  # without `optional`
        assert api_key_entries(deployment) == [{"valueFrom": {"secretKeyRef": reference}}]


@pytest.mark.parametrize("key", ["from-an-option", ""])
def test_an_api_key_among_the_options_replaces_the_charts(key):
    values = IMAGE | {"options": {"api-key": key}}
    assert rendered(values, "Secret")["kvrelay"]["data"].keys() == MADE - {"KVRELAY_API_KEY"}
    for deployment in rendered(values, "Deployment").values():
        assert api_key_entries(deployment) == [{"value": key}]


def test_a_null_option_is_not_set():
    nulls = dict.fromkeys(["api-key", "api_key", "model", "drain-timeout", "log-format"])
    values = IMAGE | {"options": nulls | {"max-model-len": 64}}
    values |= {kind: {"options": nulls | {"max-model-len": None}} for kind in ("proxy", "decode")}
    without = IMAGE | {"options": {"max-model-len": 64}}
    assert rendered(values, "Deployment") == rendered(without, "Deployment")
    made = rendered(values, "Secret")["kvrelay"]["data"]["KVRELAY_API_KEY"]
    assert len(base64.b64decode(made)) > 40


def test_the_services_understand_the_environment_that_they_get(monkeypatch):
    settings = {}
    for deployment in rendered(EVERYTHING, "Deployment").values():
        (command,) = container(deployment)["args"]
        settings[command] = settings_of(deployment["spec"]["template"], monkeypatch)
        assert container(deployment)["ports"][0]["containerPort"] == settings[command].port
    proxy, prefill, decode = (settings[name] for name in ("proxy", "prefill", "decode"))
    assert (proxy.transfer, proxy.max_model_len) == ("pull", 2_000_000)
    assert (proxy.disaggregate, proxy.ttft_target, proxy.auto_switch) == ("auto", 500, False)
    assert (prefill.tensor_parallel_size, decode.tensor_parallel_size) == (2, 1)
    assert {each.otlp_traces_endpoint for each in settings.values()} == {
        "http://127.0.0.1:4318/v1/traces"
    }
    assert (prefill.require_rdma, decode.require_rdma) == (True, False)
    # A proxy is not ready until a node joins it, so its address must be published before then.
    proxies = rendered(EVERYTHING, "Service")[httpx.URL(decode.proxy).host]["spec"]
    assert (proxies["clusterIP"], proxies["publishNotReadyAddresses"]) == ("None", True)


def test_each_model_has_its_own_pools_behind_proxies_that_roll_out_by_themselves(monkeypatch):
    deployments = rendered(SEVERAL, "Deployment")
    pods = {name.removeprefix("kvrelay-"): d["spec"]["template"] for name, d in deployments.items()}
    proxy, big, small = (
        settings_of(pods[name], monkeypatch) for name in ("proxy", "prefill", "small-prefill")
    )
    assert (proxy.rollout, proxy.model_names[0], proxy.other_models) == ("auto", "big", "small")
    assert (big.model_names[0], big.revision, big.chat_template) == ("big", "v2", "big.jinja")
    assert (small.model, small.model_names[0], small.revision) == ("org/small", "small", None)
    assert (small.chat_template, small.max_model_len) == (None, 512)
    assert proxy.drain_delay and big.nixl_devices == "eth0"
    readiness = pods["decode"]["spec"]["containers"][0]["readinessProbe"]
    assert readiness["httpGet"]["path"] == "/health?joined=true"
    selectors = [json.dumps(each["spec"]["selector"]) for each in deployments.values()]
    assert len(set(selectors)) == 4
    assert all(
        d["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0 for d in deployments.values()
    )

    metrics = ProxyMetrics()
    metrics.model_wanted_nodes.labels("small", "decode").set(3)
    scaler = rendered(SEVERAL, "HorizontalPodAutoscaler")["kvrelay-small-decode"]["spec"]
    signal = scaler["metrics"][0]["external"]["metric"]
    del signal["selector"]["matchLabels"]["release"]
    assert metrics.registry.get_sample_value(signal["name"], signal["selector"]["matchLabels"]) == 3
    assert scaler["scaleTargetRef"]["kind"] == "LeaderWorkerSet"


def test_a_node_on_several_hosts_is_a_leader_worker_set(monkeypatch):
    group = rendered(SEVERAL, "LeaderWorkerSet")["kvrelay-small-decode"]["spec"]
    pods = group["leaderWorkerTemplate"]
    assert (pods["size"], pods["restartPolicy"]) == (2, "RecreateGroupOnPodRestart")
    for index, role in enumerate(["leaderTemplate", "workerTemplate"]):
        given = {"LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": "leader.test"}
        host = settings_of(pods[role], monkeypatch, **given)
        assert (host.nnodes, host.node_rank, host.master_addr) == (2, index, "leader.test")
        assert (host.pipeline_parallel_size, host.tensor_parallel_size) == (2, 1)
        (port,) = pods[role]["spec"]["containers"][0]["ports"]
        assert (port["name"] == "http") == (index == 0)  # Only that port is scraped.


def test_the_files_that_the_options_name_are_mounted(monkeypatch):
    objects = {(each["kind"], each["metadata"]["name"]): each for each in rendered(SEVERAL)}
    pod, node = (
        objects["Deployment", f"kvrelay-{k}"]["spec"]["template"] for k in ("proxy", "decode")
    )
    proxy = settings_of(pod, monkeypatch)
    assert mounted(pod, proxy.ssl_certfile) == ("certificate", "tls.crt")
    assert mounted(pod, proxy.ssl_keyfile) == ("certificate", "tls.key")
    cache_key = mounted(node, settings_of(node, monkeypatch).cache_key_file)
    assert mounted(pod, proxy.cache_key_file) == cache_key == ("kvrelay", "CACHE_KEY")

    name, key = mounted(pod, proxy.tenants)
    assert yaml.safe_load(base64.b64decode(objects["Secret", name]["data"][key])) == {
        "tenants": SEVERAL["tenants"]
    }
    changed = rendered(SEVERAL | {"tenants": {"ads": {"keys": ["sk-two"]}}}, "Deployment")
    assert changed["kvrelay-proxy"]["spec"]["template"] == pod


def test_every_pod_is_probed_has_time_to_drain_and_has_a_disruption_budget():
    deployments, budgets = (rendered(IMAGE, kind) for kind in ("Deployment", "PodDisruptionBudget"))
    assert deployments["kvrelay-proxy"]["spec"]["replicas"] > 1
    assert len(deployments) == 3
    for name, deployment in deployments.items():
        own, pod = container(deployment), deployment["spec"]["template"]["spec"]
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= own.keys()
        values = {each["name"]: each.get("value") for each in own["env"]}
        assert pod["terminationGracePeriodSeconds"] > int(values[variable("drain_timeout")])
        assert budgets[name]["spec"]["selector"] == deployment["spec"]["selector"]


def test_the_chart_hands_the_rules_and_the_dashboard_on_unchanged():
    wanted = {"podMonitor": True, "rules": True, "dashboard": True, "labels": {"release": "stack"}}
    objects = {each["kind"]: each for each in rendered(IMAGE | {"monitoring": wanted})}
    rules, dashboard = (CHART / "monitoring" / name for name in ("alerts.yml", "dashboard.json"))
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load(rules.read_text())
    assert objects["ConfigMap"]["data"] == {"kvrelay.json": dashboard.read_text()}
    for kind in ("PrometheusRule", "PodMonitor", "ConfigMap"):
        assert objects[kind]["metadata"]["labels"]["release"] == "stack"
    monitor, pod = objects["PodMonitor"]["spec"], objects["Deployment"]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (port,) = container(objects["Deployment"])["ports"]
    assert monitor["podMetricsEndpoints"][0]["port"] == port["name"]


def test_the_proxies_share_the_charts_response_store_unless_the_values_name_another(tmp_path):
    objects = {(each["kind"], each["metadata"]["name"]): each for each in rendered(IMAGE)}
    given = {
        each.pop("name"): each for each in container(objects["Deployment", "kvrelay-proxy"])["env"]
    }
    service = objects["Service", httpx.URL(given["KVRELAY_RESPONSE_STORE"]["value"]).host]
    store = objects["StatefulSet", "kvrelay-store"]
    assert service["spec"]["selector"] == store["spec"]["template"]["metadata"]["labels"]
    (password,) = container(store)["env"]
    assert (
        password["valueFrom"]["secretKeyRef"]["key"] == "STORE_PASSWORD"
    )  # It travels in the clear.
    assert password["valueFrom"] == given["KVRELAY_RESPONSE_STORE_PASSWORD"]["valueFrom"]

    class Pod(Server):
        environment = {"PASSWORD": 'a "b" \\ $c/#' + "=" * 40}

        def ping(self):
            client = valkey.Valkey("127.0.0.1", port, password=self.environment["PASSWORD"])
            assert client.config_get("maxmemory") == {"maxmemory": str(512 * 2**20)}

    *shell, script = container(store)["command"]
    port = free_port()
    on_loopback = f"{find_program('valkey-server')} - --bind 127.0.0.1 --port {port}"
    with (
        Pod(tmp_path, [*shell, script.replace("valkey-server -", on_loopback)]),
        pytest.raises(valkey.AuthenticationError),
    ):
        valkey.Valkey("127.0.0.1", port).ping()

    theirs = rendered(IMAGE | {"secret": {"responseStore": "valkey://theirs"}})
    assert "kvrelay-store" not in json.dumps(theirs)
    (made,) = (each["data"] for each in theirs if each["kind"] == "Secret")
    assert base64.b64decode(made["KVRELAY_RESPONSE_STORE"]) == b"valkey://theirs"


def test_each_pool_has_its_own_devices():
    prefill = rendered(EVERYTHING, "Deployment")["kvrelay-prefill"]
    limits = container(prefill)["resources"]["limits"]
    assert (limits["nvidia.com/gpu"], limits["rdma/hca"]) == (2, 1)


def test_an_autoscaled_pool_gets_as_many_pods_as_the_proxies_want():
    assert not rendered(IMAGE, "HorizontalPodAutoscaler")
    scaled = {kind: {"autoscaling": {"enabled": True}} for kind in ("prefill", "decode")}
    objects = rendered(IMAGE | scaled | {"monitoring": {"podMonitor": True}})
    specs = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in objects}
    (endpoint,) = specs["PodMonitor", "kvrelay"]["podMetricsEndpoints"]
    added = {rule["targetLabel"]: rule.get("replacement") for rule in endpoint["relabelings"]}
    proxy = ProxyMetrics()
    for size, kind in enumerate(scaled, start=3):
        name = f"kvrelay-{kind}"
        assert "replicas" not in specs["Deployment", name]  # or an upgrade would undo the scaling
        autoscaler = specs["HorizontalPodAutoscaler", name]
        assert autoscaler["scaleTargetRef"]["name"] == name
        (signal,) = (each["external"] for each in autoscaler["metrics"])
        assert signal["target"] == {"type": "AverageValue", "averageValue": "1"}
        labels = signal["metric"]["selector"]["matchLabels"]
        assert labels.pop("release") == added["release"]
        proxy.wanted_nodes.labels(kind).set(size)
        assert proxy.registry.get_sample_value(signal["metric"]["name"], labels) == size


def test_a_pool_can_scale_on_a_metric_of_its_own_pods_instead():
    values = IMAGE | {
        "prefill": {"autoscaling": {"enabled": True, "target": 8192}},
        "decode": {"autoscaling": {"enabled": True, "metric": "kvrelay_waiting"}},
    }
    scalers = rendered(values, "HorizontalPodAutoscaler").values()
    signals = [each["spec"]["metrics"][0]["pods"] for each in scalers]
    assert [each["target"]["averageValue"] for each in signals] == ["8192", "32"]
    status = NodeStatus(role="decode", queued_tokens=7, waiting=3)
    exported = Metrics(generate_latest(Scrape(NodeMetrics(), status, 0, [{}])).decode())
    assert [exported(each["metric"]["name"]) for each in signals] == [7, 3]
