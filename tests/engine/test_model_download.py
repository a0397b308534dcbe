"""Downloads through the real hub client, from a stand-in hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from tests.support.checkpoints import tiny_model

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as test/open, and as test/gated to those who have the token."""

    def do_HEAD(self):
        _, owner, name, _, revision, file = self.path.split("/", 5)
        self.server.asked.append(file)
        if (owner, name) not in (("test", "open"), ("test", "gated")):
            return self.answer(404, "RepoNotFound")
        if name == "gated" and self.headers["Authorization"] != "Bearer hf_test":
            return self.answer(401, "GatedRepo")
        if revision not in ("main", "v1", COMMIT):
            return self.answer(404, "RevisionNotFound")
        if file not in self.server.files:
            return self.answer(404, "EntryNotFound")
        return self.answer(200, body=self.server.files[file])

    do_GET = do_HEAD

    def answer(self, status, error="", body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        server.files = {file.name: file.read_bytes() for file in tiny_model(shards=3).iterdir()}
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_sharded_model_downloads_and_then_opens_offline(hub, monkeypatch):
    expected = Checkpoint.open(str(tiny_model(shards=3))).layout(16)
    assert Checkpoint.open("test/open", "v1").layout(16) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert Checkpoint.open("test/open", "v1").layout(16) == expected
    assert not hub.asked


def test_an_unsupported_model_costs_only_its_config(hub):
    hub.files["config.json"] = json.dumps({"model_type": "mamba"}).encode()
    with pytest.raises(StartupError, match="mamba"):
        Checkpoint.open("test/open")
    assert set(hub.asked) == {"config.json"}


def test_a_gated_model_needs_the_token(hub, monkeypatch):
    with pytest.raises(StartupError, match=r"gated.*HF_TOKEN"):
        Checkpoint.open("test/gated")
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert Checkpoint.open("test/gated").vocab_size == 512


@pytest.mark.parametrize(
    ("model", "revision", "lacking", "message"),
    [
        ("test/unknown", None, None, "neither a folder nor a model"),
        ("not a name", None, None, "neither a folder nor a model"),
        ("test/open", "v2", None, "no revision 'v2'"),
        ("test/open", None, "config.json", "has no config.json"),
        ("test/open", None, "model.safetensors.index.json", "Only safetensors"),
        ("test/open", None, "model-00003-of-00003.safetensors", "lacks model-00003"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, model, revision, lacking, message):
    hub.files.pop(lacking, None)
    with pytest.raises(StartupError, match=message):
        Checkpoint.open(model, revision)


def test_offline_mode_is_named_when_it_is_the_cause(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE is set"):
        Checkpoint.open("test/open")
    assert not hub.asked
