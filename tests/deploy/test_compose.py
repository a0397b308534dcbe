import json
import netrc
import os
import re
import shutil
import socket
from functools import partial
from pathlib import Path

import httpx
import pytest
import typer
import yaml
from pydantic import SecretStr

from api.sites import parse_hosts
from kvrelay.cli import app
from kvrelay.options import variable
from node.settings import NodeSettings
from protocol.cache_key import PREAMBLE
from protocol.tls import cluster_tls
from proxy.settings import ProxySettings
from tests.support.checkpoints import tiny_model
from tests.support.cluster import wait_until
from tests.support.compose import ROOT, UID, config, inside, project

PROMPT = list(range(10, 110))


def test_only_the_proxy_is_published_and_no_secret_ships(tmp_path):
    services = config(tmp_path)["services"]
    assert set(services) == {"proxy", "prefill", "decode", "valkey", "responses"}
    published = {n: [p["host_ip"] for p in s["ports"]] for n, s in services.items() if "ports" in s}
    assert published == {"proxy": ["127.0.0.1"]}
    for service in services.values():
        assert service["restart"] == "unless-stopped"
        assert "container_name" not in service  # which would rule out --scale
        assert "KVRELAY_CLUSTER_SECRET" not in service.get("environment", {})


def test_every_service_has_a_health_check_and_nodes_have_what_nixl_needs(tmp_path):
    services = config(tmp_path)["services"]
    assert all(service["healthcheck"]["test"] for service in services.values())
    for node in (services["prefill"], services["decode"]):
        assert node["ulimits"]["memlock"] == -1
        assert int(node["mem_limit"]) > int(node["shm_size"]) >= 2**30
        assert ("models", "/data/models") in [(v["source"], v["target"]) for v in node["volumes"]]


def test_the_example_settings_are_complete_and_are_the_defaults(tmp_path):
    example = re.sub(r"(?m)^#(?=[A-Z_]+=)", "", (ROOT / ".env.example").read_text())
    used = set(re.findall(r"\$\{([A-Z_]+)", (ROOT / "docker-compose.yml").read_text()))
    assert used <= set(re.findall(r"(?m)^(\w+)=", example))
    bare, explicit = config(tmp_path)["services"], config(tmp_path, example)["services"]
    for name, service in bare.items():
        assert (
            service.pop("environment", {}).items() <= explicit[name].pop("environment", {}).items()
        )
    assert bare == explicit


def test_the_profiles_add_monitoring_and_the_benchmark(tmp_path):
    services = config(tmp_path, "", "--profile", "monitoring", "--profile", "bench")["services"]
    assert {"prometheus", "grafana", "bench"} < set(services)
    command, *words = services["bench"]["command"]
    parsed = typer.main.get_command(app).commands[command].make_context(command, words)
    assert parsed.params["base_url"] == "http://proxy:8000"


def test_the_manuals_override_adds_a_node_of_another_model(tmp_path):
    manual = (ROOT / "docs/deployment.md").read_text()
    override = tmp_path / "docker-compose.override.yml"
    override.write_text(re.search(r"(?s)```yaml\n(services:.*?)```", manual)[1])
    services = config(tmp_path, "KVRELAY_OTHER_MODELS=small")["services"]
    first, other = (services[name].pop("environment") for name in ("decode", "small-decode"))
    assert services["small-decode"] == services["decode"]
    assert other.pop("KVRELAY_MODEL") != first.pop("KVRELAY_MODEL")
    assert other == first | {"KVRELAY_SERVED_MODEL_NAME": first["KVRELAY_OTHER_MODELS"]}


def test_the_monitoring_containers_find_their_files(tmp_path):
    services = config(tmp_path, "", "--profile", "monitoring")["services"]

    def read(service, path):
        """The file of ours that a container has at this path."""
        path = Path(os.path.normpath(path))
        (mount,) = (v for v in services[service]["volumes"] if path.is_relative_to(v["target"]))
        source = ROOT / Path(mount["source"]).relative_to(tmp_path)
        return yaml.safe_load((source / path.relative_to(mount["target"])).read_text())

    main = Path(services["prometheus"]["command"][0].removeprefix("--config.file="))
    (rules,) = read("prometheus", main)["rule_files"]
    assert read("prometheus", main.parent / rules)["groups"]
    (provider,) = read("grafana", "/etc/grafana/provisioning/dashboards/kvrelay.yml")["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert Path(home).parent == Path(provider["options"]["path"])
    assert read("grafana", home)["panels"]


@pytest.mark.parametrize(
    ("settings", "any_name"),
    [
        ("", False),
        ("KVRELAY_API_KEY=key", True),
        ("KVRELAY_ALLOWED_HOSTS=llm.example", False),
        ("KVRELAY_API_KEY=key\nKVRELAY_ALLOWED_HOSTS=llm.example", False),
    ],
)
def test_any_name_is_answered_only_with_an_api_key_and_no_list(tmp_path, settings, any_name):
    given = config(tmp_path, settings)["services"]["proxy"]["environment"]
    names = parse_hosts(given["KVRELAY_ALLOWED_HOSTS"])
    assert ("*" in names) == any_name
    assert ("llm.example" in names) == ("llm.example" in settings)
    assert "proxy" in names  # as `bench` calls it


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    settings = "KVRELAY_MODEL=/data/models/tiny\nKVRELAY_THREADS=1\nKVRELAY_KV_CACHE_TOKENS=8192\n"
    settings += "KVRELAY_TTFT_TARGET=60000\n"  # so that even a slow machine hands prompts off
    with project(tmp_path_factory.mktemp("compose"), settings) as running:
        model = shutil.copytree(tiny_model(), running.volume("models") / "tiny")
        for path in (model, *model.iterdir()):
            shutil.chown(path, UID)
        # In Compose's order: the nodes start before the proxy's name exists.
        for service in ("valkey", "prefill", "decode", "proxy", "responses"):
            running.start(service)
        running.wait_healthy()
        yield running


def first(compose, service):
    return next(each for name, each in compose.containers.items() if name.startswith(service))


def post(compose, route, headers=None, **body):
    """From the host, as through the published port."""
    url = f"http://{first(compose, 'proxy').addresses['default']}:8000{route}"
    how = {"json": body, "headers": headers, "timeout": 120, "trust_env": False}
    return inside(compose.host, lambda: httpx.post(url, **how))


def connects(namespace, address, device=""):
    def attempt():
        with socket.socket() as link:
            # Any user may choose the device, and Linux then needs no route.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
            link.settimeout(0.3)
            return link.connect_ex(address) == 0

    return inside(namespace, attempt)


def test_only_the_nodes_reach_nixl_and_valkey(compose):
    valkey, prefill, decode, proxy = list(compose.containers.values())[:4]
    nixl = {each for each in decode.listening() if each[0] == decode.addresses["private"]}
    # Beside HTTP, only the encrypted link for KV is open to the default network.
    ((_, link),) = decode.listening() - nixl - {("0.0.0.0", 8100)}
    tls = cluster_tls(SecretStr((compose.volume("run") / "cluster.secret").read_text()))
    dial = partial(socket.create_connection, (decode.addresses["default"], link), 60)
    tls.client.wrap_socket(inside(compose.host, dial), server_hostname=tls.server_name).close()
    assert list(valkey.addresses) == ["private"]
    for address in (min(nixl), (valkey.addresses["private"], 6379)):
        wait_until(partial(connects, prefill.namespace, address))
        assert not connects(proxy.namespace, address)
        for device in ("", "br-default", "br-private"):
            assert not connects(compose.host, address, device), (address, device)
    # The nodes still have their way out, through the host.
    assert connects(compose.host, (decode.addresses["default"], 8100))
    assert "default via" in decode.exec("ip", "route").stdout


def test_valkey_wants_the_password_that_its_first_start_made(compose):
    valkey, file = first(compose, "valkey"), compose.volume("valkey") / "netrc"
    *_, password = netrc.netrc(file).authenticators("valkey")
    assert len(password) == 64
    assert (file.stat().st_uid, file.stat().st_mode & 0o777) == (UID, 0o600)
    assert "NOAUTH" in valkey.exec("valkey-cli", "ping").stdout
    assert password not in str(valkey.main.cmdline()) + valkey.log_file.read_text()
    limit = valkey.exec("valkey-cli", "-a", password, "config", "get", "maxmemory")
    assert limit.stdout.split() == ["maxmemory", str(2**30)]
    # A later start keeps it, since the nodes that are running have read it.
    again = valkey.exec(*valkey.service["command"])
    assert "Address already in use" in again.stdout
    assert netrc.netrc(file).authenticators("valkey")[2] == password


def test_a_name_that_a_web_page_points_at_the_published_port_is_refused(compose):
    def status(name):
        return post(compose, "/tokenize", {"Host": f"{name}:8000"}, prompt="a").status_code

    assert [status(name) for name in ("localhost", "127.0.0.1", "proxy")] == [200] * 3
    assert status("rebound.example") == 403


def test_the_services_work_together_from_separate_namespaces(compose):
    _, prefill, decode, proxy, _ = compose.containers.values()

    def ask(salt):
        options = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
        answer = post(
            compose,
            "/v1/completions",
            model="/data/models/tiny",
            prompt=PROMPT,
            cache_salt=salt,
            **options,
        )
        answer = answer.raise_for_status().json()
        return answer["choices"][0]["token_ids"], answer["kvrelay"]

    def ready():
        nodes = json.loads(proxy.exec("kvrelay", "status", "--json").stdout)["nodes"]
        return {node["url"]: node["id"] for node in nodes if node["state"] == "ready"}

    wait_until(lambda: len(ready()) == 2)
    names = ready()
    assert set(names) == {f"http://{node.addresses['default']}:8100" for node in (prefill, decode)}
    for kind in ("net", "pid", "ipc", "mnt", "uts"):
        mains = [container.main.pid for container in compose.containers.values()]
        assert len({Path(f"/proc/{pid}/ns/{kind}").readlink() for pid in mains}) == 5

    tokens, account = ask("first")
    assert account["prompt_tokens"]["pushed"] == len(PROMPT) - 1
    assert post(compose, f"/cluster/nodes/{account['decode_node']}/drain").status_code == 401

    checked = proxy.exec("kvrelay", "doctor", "--only", "cluster", "--strict", "--json")
    assert checked.returncode == 0, checked.stdout
    moves = [f["data"] for f in json.loads(checked.stdout)["findings"] if "way" in f["data"]]
    assert [move["transports"][0].split()[0] for move in moves] == ["tcp/private0"] * 4

    def stored():
        tiers = json.loads(decode.exec("kvrelay", "cache", "stats", "--json").stdout)
        return [tier["tier"] for tier in tiers if tier["entries"]]

    wait_until(lambda: stored() == ["disk", "remote"])
    assert {file.read_bytes()[:8] for file in compose.volume("kv").glob("*/*.kv")} == {PREAMBLE}

    # Scale the decode nodes up, then down.
    newcomer = compose.start("decode")
    wait_until(lambda: newcomer.healthy() and len(ready()) == 3, 180)
    decode.main.terminate()
    assert decode.process.wait(60) == 0
    again, later = ask("second")
    assert again == tokens
    assert later["decode_node"] not in names.values()
    assert later["prompt_tokens"]["pushed"] == len(PROMPT) - 1


def test_the_proxy_stores_responses_in_a_valkey_that_is_on_no_network(compose):
    store = first(compose, "responses")
    assert not store.addresses and not store.listening()
    made = post(compose, "/v1/responses", input="Hi", max_output_tokens=2).json()
    keys = store.exec("valkey-cli", "-s", "/socket/valkey.sock", "keys", "*").stdout
    assert made["store"] and made["id"] in keys


def test_the_overrides_give_the_nodes_gpus_and_rdma_devices(tmp_path):
    files = ["docker-compose.yml", "docker-compose.gpu.yml", "docker-compose.rdma.yml"]
    words = [word for name in files for word in ("-f", shutil.copy(ROOT / name, tmp_path))]
    services = config(tmp_path, "DECODE_GPUS=1\nTORCH_INDEX_URL=cpu-only\n", *words)["services"]
    assert "deploy" not in services["proxy"]
    for name, gpu in (("prefill", "0"), ("decode", "1")):
        node = services[name]
        assert f" AS {node['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
        assert node["build"]["args"]["TORCH_INDEX_URL"] == ""
        assert node["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
        assert "/dev/infiniband" in str(node["devices"])
        options = {k.removeprefix("KVRELAY_").lower(): v for k, v in node["environment"].items()}
        known = {k: v for k, v in options.items() if v and k in NodeSettings.model_fields}
        del known["remote_cache_netrc"]  # the file exists only in the container
        settings = NodeSettings(**known)
        assert (settings.device, settings.gpus, settings.gpu_memory_share) == ("cuda", gpu, 0.45)
        assert settings.require_rdma and settings.proxy == "http://proxy:8000"


@pytest.mark.parametrize("tokens", [None, "2048"])
def test_a_gpu_node_gets_a_step_size_only_from_the_operator(tmp_path, tokens):
    files = ["docker-compose.yml", "docker-compose.gpu.yml"]
    words = [word for name in files for word in ("-f", shutil.copy(ROOT / name, tmp_path))]
    name = "KVRELAY_MAX_NUM_BATCHED_TOKENS"
    services = config(tmp_path, f"{name}={tokens}\n" if tokens else "", *words)["services"]
    assert [services[node]["environment"].get(name) for node in ("prefill", "decode")] == [
        tokens
    ] * 2


def test_the_proxy_schedules_to_the_targets_that_the_example_shows(tmp_path):
    example = re.sub(r"(?m)^#(?=[A-Z_]+=)", "", (ROOT / ".env.example").read_text())
    bare, explicit = (
        config(tmp_path, settings)["services"]["proxy"]["environment"] for settings in ("", example)
    )
    names = ("disaggregate", "ttft_target", "itl_target", "auto_switch")
    assert not bare.keys() & set(map(variable, names))
    shown = {name: explicit[variable(name)] for name in names}
    assert ProxySettings(model="any", **shown) == ProxySettings(model="any", disaggregate="auto")
