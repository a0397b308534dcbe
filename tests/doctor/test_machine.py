import json
import logging
import os
import resource
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from benchmarks.servers import free_port
from engine.errors import StartupError
from engine.kernels.select import available_kernels
from kv_cache.tiers.admin import cache_stats
from kv_cache.tiers.disk import DiskTier
from kv_cache.tiers.settings import TierError, TierSettings
from kvrelay.cli import app
from kvrelay.doctor import host, memory, tiers
from kvrelay.doctor.findings import Finding
from kvrelay.doctor.isolation import Check, isolated
from kvrelay.launcher import Launch
from kvrelay.options import load
from kvrelay.settings import ClusterSettings, ProcessSettings
from node import memory_claims
from node.settings import NodeSettings
from proxy.settings import ProxySettings
from tests.support.checkpoints import tiny_model
from tests.support.cluster import kvrelay
from tests.support.servers import Valkey
from tests.support.transports import ONLY_TCP
from transfer import ucx

PASSWORD = "the-password-of-this-test"


def launch_of(**options):
    kinds = (ClusterSettings, ProxySettings, NodeSettings, ProcessSettings)
    return Launch(*(load(kind, {"model": str(tiny_model())} | options) for kind in kinds))


def test_a_whole_machine_is_checked_although_one_tier_is_broken(tmp_path):
    with Valkey(tmp_path / "valkey", password="another") as store:
        env = {
            "KVRELAY_REMOTE_CACHE": f"valkey://:{PASSWORD}@127.0.0.1:{store.port}",
            "KVRELAY_KV_CACHE_TOKENS": "4096",
            "UCX_TLS": ONLY_TCP,
        }
        options = ["--max-model-len", 512, "--cpu-cache", "8MiB", "--disk-cache", tmp_path / "kv"]
        done = kvrelay("doctor", tiny_model(), *options, "--only", "machine", "--json", env=env)
    report = json.loads(done.stdout)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert [name for name, each in found.items() if each["status"] == "fail"] == ["remote-tier"]
    assert (done.returncode, report["passed"]) == (1, False)
    assert PASSWORD not in done.stdout + done.stderr
    assert found["kernels"]["data"]["kernels"] == available_kernels()[0]
    assert found["memory"]["data"]["kv_cache_tokens"] == 4096
    read_over_tcp = "tcp/lo (software emulation)"  # in UCX's own table; a write is "zero-copy"
    assert found["nixl"]["data"]["transport"] == read_over_tcp
    offered = {name.partition("/")[0] for name in found["nixl"]["data"]["available"]}
    assert {"tcp"} <= offered <= set(ONLY_TCP.split(","))
    assert found["host-tier"]["status"] == found["disk-tier"]["status"] == "ok"


def test_a_cluster_that_was_asked_for_and_is_absent_fails():
    url = f"http://user:{PASSWORD}@127.0.0.1:{free_port()}"
    done = CliRunner().invoke(app, ["doctor", "--only", "cluster", "--url", url])
    assert done.exit_code == 1 and PASSWORD not in done.output
    assert done.output.startswith("FAIL  cluster       no proxy answers")


@pytest.mark.parametrize(
    ("trouble", "seconds", "status", "detail"),
    [
        (partial(time.sleep, 60), 0.3, "fail", "no result within 0.3 s (--check-timeout)"),
        (partial(signal.raise_signal, signal.SIGKILL), 60, "fail", "its process crashed (Killed)"),
        (lambda: {}["key"], 60, "fail", "KeyError: 'key'"),
        (partial(logging.getLogger("engine").warning, "Slow."), 60, "warn", "Slow."),
    ],
)
def test_whatever_befalls_a_check_is_a_finding(trouble, seconds, status, detail):
    def run():
        trouble()
        yield from ()

    found = list(isolated(Check("name", run, "Do this."), seconds))
    assert found == [Finding(status, "name", detail, "Do this.")]


def test_a_warning_that_repeats_is_one_finding():
    def run():
        for text in ("Slow.", "Odd.", "Slow."):
            logging.getLogger("transfer").warning(text)
        yield from ()

    assert [each.detail for each in isolated(Check("name", run, "Do."), 60)] == ["Slow.", "Odd."]


def test_a_missing_gpu_is_not_blamed_on_memory(monkeypatch):
    monkeypatch.setattr("node.devices.gpu_count", lambda: 0)
    [finding] = memory.check(launch_of(device="cuda"))
    assert finding.status == "skip" and "`gpu`" in finding.advice


def test_memory_is_refused_as_a_start_refuses_it_and_none_is_claimed(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(memory_claims, "running_nodes", lambda: 0)
    claims = set(memory_claims.runtime_folder().glob("*.claim"))
    options = {"max_model_len": 512, "decode_tensor_parallel_size": 2}
    fits, short = memory.check(launch_of(memory_budget="1500MB", **options))
    assert (fits.status, short.status) == ("ok", "fail")
    assert short.detail.startswith("decode-0: too little memory for a context of 512 tokens")
    assert set(memory_claims.runtime_folder().glob("*.claim")) <= claims
    monkeypatch.setattr(memory_claims, "running_nodes", lambda: 2)
    assert [*memory.check(launch_of(memory_budget="1500MB", **options))][1].status == "warn"
    with pytest.raises(TierError, match="one block of this model takes"):
        next(memory.check(launch_of(cpu_cache="100")))


def test_a_tier_keeps_what_it_holds_even_if_the_check_is_told_a_smaller_size(tmp_path):
    with Valkey(tmp_path / "valkey") as store:
        places = {"disk_cache": tmp_path / "kv", "remote_cache": f"valkey://127.0.0.1:{store.port}"}
        settings = TierSettings(**places, disk_cache_size=1, remote_cache_size=1)
        for name in ("disk", "remote"):
            tier = tiers.open_shared_tier(name, TierSettings(**places), 64)
            tier.write({"0" * 32 + "-0-0-0": tiers.zeroed_rows(1, 64)[0]}, 1)
            tier.close()
            assert [finding.status for finding in tiers.check(name, settings)] == ["ok"]
        assert [report.entries for report in cache_stats(settings)] == [1, 1]


@pytest.mark.parametrize(
    ("method", "message"), [("write", "written is missing"), ("drop", "deleted is still there")]
)
def test_a_tier_that_only_pretends_fails(tmp_path, monkeypatch, method, message):
    monkeypatch.setattr(DiskTier, method, lambda *_: 1)
    with pytest.raises(TierError, match=message):
        next(tiers.check("disk", TierSettings(disk_cache=tmp_path)))


def test_rdma_needs_an_active_port_a_device_file_and_locked_memory(tmp_path, monkeypatch):
    def statuses(**options):
        return [each.status for each in (*host.rdma(launch_of(**options)), *host.locked_memory())]

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(ucx, "RDMA_FOLDER", tmp_path / "sys")
    monkeypatch.setattr(host, "VERBS", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**23, 2**23))
    assert statuses() == ["ok", "ok"]
    with pytest.raises(StartupError, match="no RDMA device"):
        statuses(require_rdma=True)
    (port := tmp_path / "sys/mlx5_0/ports/1").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    assert statuses() == ["warn", "warn"]
    (tmp_path / "uverbs0").touch()
    assert statuses() == ["ok", "warn"]
    (port / "state").write_text("1: DOWN\n")
    assert statuses(require_rdma=True) == ["fail", "warn"]


def test_limits_are_held_against_what_the_options_need(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    monkeypatch.setattr(host.shutil, "disk_usage", lambda _: SimpleNamespace(free=2**26))
    usual, small = launch_of(), launch_of(prefill=0, max_queued_requests=100)
    for check in (host.open_files, host.shared_memory):
        assert [next(check(each)).status for each in (usual, small)] == ["warn", "ok"]


def test_a_servers_text_cannot_forge_a_line():
    assert len(str(Finding("warn", "node", "a\nOK    forged\x1b[2J", "b")).splitlines()) == 2
