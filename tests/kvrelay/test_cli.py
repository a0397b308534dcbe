import re
import socket
import subprocess
import sys

import pytest
import typer

from benchmarks.servers import free_port
from engine.errors import StartupError
from kvrelay import service
from kvrelay.cli import app
from tests.support.checkpoints import tiny_model
from tests.support.cluster import kvrelay
from tests.support.option_tables import PAGE, with_current_tables


def refusal(*words, status=2, **how):
    result = kvrelay(*words, **how)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve", "MODEL (or KVRELAY_MODEL) is missing"),
        ("serve m --transfer post", "--transfer 'post': input should be 'push', 'pull' or 'store'"),
        ("serve m --transfer store", "add --disk-cache DIR or --remote-cache URL"),
        ("serve /no/such/model --port 0", "/no/such/model is not a folder"),
        ("decode m --host 0.0.0.0", "needs a cluster secret: give every service the same KVRELAY_"),
        ("proxy m --host 0.0.0.0", "needs a cluster secret"),
        ("decode m --swap-space 4", "--swap-space: Use --cpu-cache"),
        ("cache stats", "Name a cache with --disk-cache or --remote-cache"),
    ],
)
def test_a_bad_start_is_one_line_that_names_the_cause(words, message):
    assert message in refusal(*words.split())


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is in use" in refusal(
            "serve", tiny_model(), "--port", port
        )


def test_status_says_when_no_proxy_answers():
    url = f"http://127.0.0.1:{free_port()}"
    assert f"no proxy answers at {url}" in refusal("status", "--url", url, status=1)


def test_other_systems_are_pointed_to_compose(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(StartupError, match="docker compose up"):
        service.require_linux()


def test_the_command_line_and_the_launcher_load_no_torch():
    code = "import sys, kvrelay.cli, kvrelay.launcher; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_running_as_a_module_ignores_the_working_directory(tmp_path):
    (tmp_path / "api.py").write_text("raise SystemExit('shadowed')")
    words = [sys.executable, "-m", "kvrelay", "serve", "--help"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert "--decode-tensor-parallel-size N" in result.stdout, result.stderr


def test_the_manual_has_the_current_tables():
    page = PAGE.read_text()
    assert page == with_current_tables(page), "run: python -m tests.support.option_tables"


def test_the_manual_names_every_command_and_option():
    page = PAGE.read_text()
    commands = dict(typer.main.get_command(app).commands)
    assert [name for name in commands if f"`kvrelay {name}" not in page] == []
    del commands["bench"], commands["plan"]  # they have pages of their own
    commands |= commands.pop("cache").commands
    spellings = [p.opts + p.secondary_opts for c in commands.values() for p in c.params]
    documented = set(re.findall(r"--[a-z0-9-]+", page))
    assert [s for s in spellings if s[0].startswith("--") and not documented & set(s)] == []
