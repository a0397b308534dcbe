import pytest

from engine.errors import StartupError
from kvrelay.options import environment, load
from node.settings import NodeSettings


def test_the_command_line_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("KVRELAY_BLOCK_SIZE", "32")
    monkeypatch.setenv("KVRELAY_MAX_NUM_SEQS", "7")
    monkeypatch.setenv("KVRELAY_PORT", "")
    settings = load(NodeSettings, {"model": "m", "block_size": "8", "max_num_seqs": None})
    assert (settings.block_size, settings.max_num_seqs, settings.port) == (8, 7, 8100)


def test_settings_reach_another_process_unchanged(monkeypatch):
    given = {
        "model": "my model",
        "cpu_cache": "1.5GiB",
        "disk_cache": "/kv",
        "remote_cache": "redis://:p%40ss@store",
        "require_rdma": True,
        "lease_seconds": "0.25",
        "chat_template": '{{ "é" }}\n',
    }
    settings = load(NodeSettings, given)
    for name, value in environment(settings).items():
        monkeypatch.setenv(name, value)
    assert NodeSettings() == settings


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cpu_cache": "lots"}, "--cpu-cache 'lots': expected a size such as 512MiB"),
        ({"block_size": "0"}, "--block-size '0': input should be greater than or equal to 1"),
        ({"nixl_ports": "5600"}, "such as 5600-5663"),
        ({"disk_cache_size": "1GB"}, "--disk-cache-size needs --disk-cache"),
        ({"remote_cache": "ftp://me:hunter2@store"}, "--remote-cache must start with"),
    ],
)
def test_a_bad_value_is_explained_without_showing_a_password(given, message):
    with pytest.raises(StartupError) as refused:
        load(NodeSettings, {"model": "m", "api_key": "hunter2", **given})
    assert message in str(refused.value)
    assert "hunter2" not in str(refused.value)


def test_a_bad_variable_is_named_as_a_variable(monkeypatch):
    monkeypatch.setenv("KVRELAY_PORT", "tcp://10.0.0.1:80")
    with pytest.raises(StartupError, match=r"^KVRELAY_PORT 'tcp:"):
        load(NodeSettings, {"model": "m"})
