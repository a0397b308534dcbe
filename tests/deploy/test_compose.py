import json
import os
import re
import shutil
from pathlib import Path

import httpx
import typer
import yaml

from kvrelay.cli import app
from node.settings import NodeSettings
from tests.support.checkpoints import tiny_model
from tests.support.cluster import wait_until
from tests.support.compose import ROOT, UID, config, project

PROMPT = list(range(10, 110))


def test_only_the_proxy_is_published_and_no_secret_ships(tmp_path):
    services = config(tmp_path)["services"]
    assert set(services) == {"proxy", "prefill", "decode", "valkey"}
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
    used = set(re.findall(r"\$\{(\w+)", (ROOT / "docker-compose.yml").read_text()))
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


def test_the_services_work_together_from_separate_namespaces(tmp_path):
    settings = "KVRELAY_MODEL=/data/models/tiny\nKVRELAY_THREADS=1\nKVRELAY_KV_CACHE_TOKENS=8192\n"
    with project(tmp_path, settings) as compose:
        model = shutil.copytree(tiny_model(), compose.volume("models") / "tiny")
        for path in (model, *model.iterdir()):
            shutil.chown(path, UID)
        # In Compose's order: the nodes start before the proxy's name exists.
        valkey, prefill, decode, proxy = map(
            compose.start, ("valkey", "prefill", "decode", "proxy")
        )
        compose.wait_healthy()

        def post(route, **body):
            url = f"http://{proxy.address}:8000{route}"
            return valkey.inside_network(
                lambda: httpx.post(url, json=body, timeout=120, trust_env=False)
            )

        def ask(salt):
            options = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
            answer = post(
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
        assert set(names) == {f"http://{node.address}:8100" for node in (prefill, decode)}
        for kind in ("net", "pid", "ipc", "mnt", "uts"):
            mains = [container.main.pid for container in compose.containers.values()]
            assert len({Path(f"/proc/{pid}/ns/{kind}").readlink() for pid in mains}) == 4

        tokens, account = ask("first")
        assert account["prompt_tokens"]["pushed"] == len(PROMPT) - 1
        assert post(f"/cluster/nodes/{account['decode_node']}/drain").status_code == 401

        checked = proxy.exec("kvrelay", "doctor", "--only", "cluster", "--strict", "--json")
        assert checked.returncode == 0, checked.stdout
        moves = [f["data"] for f in json.loads(checked.stdout)["findings"] if "way" in f["data"]]
        assert [move["transports"][0].split()[0] for move in moves] == ["tcp/eth0"] * 4

        def stored():
            tiers = json.loads(decode.exec("kvrelay", "cache", "stats", "--json").stdout)
            return [tier["tier"] for tier in tiers if tier["entries"]]

        wait_until(lambda: stored() == ["disk", "remote"])

        # Scale the decode nodes up, then down.
        newcomer = compose.start("decode")
        wait_until(lambda: newcomer.healthy() and len(ready()) == 3, 180)
        decode.main.terminate()
        assert decode.process.wait(60) == 0
        again, later = ask("first")
        assert again == tokens
        assert later["decode_node"] not in names.values()
        assert later["prompt_tokens"]["pushed"] == len(PROMPT) - 1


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
        known = {k: v for k, v in options.items() if k in NodeSettings.model_fields}
        settings = NodeSettings(**known)
        assert (settings.device, settings.gpus, settings.gpu_memory_share) == ("cuda", gpu, 0.45)
        assert settings.require_rdma and settings.proxy == "http://proxy:8000"
