"""Downloads through the real hub client, from a stand-in hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download

from api.model.files import ModelError
from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from tests.support.adapters import write_adapter
from tests.support.chat_families import load
from tests.support.checkpoints import tiny_model

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as test/open, and as test/gated to those who have the token.

    `server.tuned` is served as test/tuned.
    """

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        _, owner, name, action, *rest = [*path.removeprefix("/api/models").split("/"), ""]
        revision, file = rest[0] if action else "main", "/".join(rest[1:-1])
        if self.server.refusal:
            return self.answer(*self.server.refusal)
        if owner != "test" or name not in ("open", "gated", "tuned"):
            return self.answer(404, "RepoNotFound")
        if revision not in ("main", "v1", COMMIT):
            return self.answer(404, self.server.no_revision)
        files = self.server.tuned if name == "tuned" else self.server.files
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            return self.answer(200, body=json.dumps(tree).encode())
        if action != "resolve":
            named = self.server.named_commit or COMMIT
            return self.answer(200, body=json.dumps({"id": name, "sha": named}).encode())
        self.server.asked.append(file)
        if name == "gated" and self.headers["Authorization"] != "Bearer hf_test":
            return self.answer(401, "GatedRepo")
        if file not in files:
            return self.answer(404, "EntryNotFound")
        return self.answer(200, body=files[file])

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
        server.asked, server.named_commit, server.refusal = [], None, None
        server.no_revision = "RevisionNotFound"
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


@pytest.fixture
def tuned(hub, tmp_path):
    """The folder of the adapter test/tuned, whose base is test/open."""
    folder = write_adapter(
        tmp_path / "tuned", tiny_model(), base_model_name_or_path="test/open", revision="v1"
    )
    hub.tuned = {file.name: file.read_bytes() for file in folder.iterdir()}
    return folder


@pytest.mark.parametrize("error", ["RevisionNotFound", ""])
@pytest.mark.parametrize("model", ["test/open", "test/tuned"])
def test_a_mirror_that_lacks_the_commit_it_names_serves_its_own(hub, tuned, model, error, caplog):
    hub.named_commit, hub.no_revision = "d1" * 20, error
    assert Checkpoint.open(model).folder.name == COMMIT
    assert f"names for {model}; using {COMMIT}" in caplog.text


@pytest.mark.parametrize("refusal", [(401, "RepoNotFound"), (503, "")])
def test_a_cached_adapter_opens_although_the_hub_refuses(hub, tuned, refusal):
    layout = Checkpoint.open("test/tuned").layout(16)
    hub.refusal = refusal
    assert Checkpoint.open("test/tuned").layout(16) == layout


def test_an_adapter_on_the_hub_brings_its_base_and_then_opens_offline(hub, tuned, monkeypatch):
    assert load("test/tuned").vocab_size == 512
    assert not [name for name in hub.asked if name.startswith("model")]  # the proxy needs none
    checkpoint = Checkpoint.open("test/tuned")
    layout = checkpoint.layout(16)
    assert layout == Checkpoint.open(str(tuned)).layout(16)
    assert layout != Checkpoint.open("test/open").layout(16)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for model in ("test/tuned", str(checkpoint.folder)):
        assert Checkpoint.open(model).layout(16) == layout


def test_a_rank_opens_the_base_that_its_node_found_although_the_hub_has_a_newer_one(
    hub, tuned, monkeypatch
):
    node = Checkpoint.open(str(tuned))
    hub.files = {file.name: file.read_bytes() for file in tiny_model(seed=1).iterdir()}
    monkeypatch.setattr(f"{__name__}.COMMIT", "d1" * 20)
    rank = Checkpoint.open(str(node.folder), base_folder=str(node.base_folder))
    assert rank.layout(16) == node.layout(16) != Checkpoint.open(str(tuned)).layout(16)


def test_weights_beside_an_adapter_on_the_hub_are_not_taken_for_its_base(hub, tuned):
    hub.tuned |= {file.name: file.read_bytes() for file in tiny_model(seed=1).iterdir()}
    layout = Checkpoint.open(str(tuned)).layout(16)
    for model in ("test/tuned", snapshot_download("test/tuned")):
        assert Checkpoint.open(model).layout(16) == layout


def test_an_unsupported_adapter_costs_only_its_config(hub, tuned):
    hub.tuned["adapter_config.json"] = b'{"peft_type": "IA3"}'
    with pytest.raises(StartupError, match="IA3"):
        Checkpoint.open("test/tuned")
    assert set(hub.asked) == {"adapter_config.json"}


def test_a_base_that_cannot_be_fetched_is_named_with_its_adapter(hub, tmp_path):
    folder = write_adapter(tmp_path / "a", tiny_model(), base_model_name_or_path="test/gated")
    message = "names test/gated as base_model_name_or_path, but test/gated is gated"
    with pytest.raises(StartupError, match=message):
        Checkpoint.open(str(folder))
    with pytest.raises(ModelError, match=message):
        load(folder)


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


def test_a_cache_without_the_files_that_only_adapters_need_opens_offline(hub, monkeypatch):
    hub.files["added_tokens.json"] = b"{}"
    snapshot_download("test/open", ignore_patterns="added_tokens.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load("test/open").vocab_size == 512


def test_tokens_that_an_adapter_on_the_hub_adds_need_its_own_tokenizer(hub, tuned):
    hub.tuned["added_tokens.json"] = b'{"[PII]": 512}'
    with pytest.raises(ModelError, match="adds the token"):
        load("test/tuned")


def test_only_one_form_of_the_weights_is_downloaded_and_none_for_a_preview(hub):
    others = ["consolidated.safetensors", "original/model.safetensors", "model-Q4_0.gguf"]
    hub.files |= dict.fromkeys(others, b"weights")
    preview = Checkpoint.preview("test/open")
    assert set(hub.asked) == {"config.json", "model.safetensors.index.json"}
    assert preview.weight_bytes(2) == Checkpoint.open("test/open").weight_bytes(2)
    assert not set(others) & set(hub.asked)


def test_a_preview_does_not_change_which_form_of_the_weights_is_served(hub):
    hub.files["model.safetensors"] = (tiny_model() / "model.safetensors").read_bytes()
    Checkpoint.preview("test/open")  # leaves the index in the cache, without its shards
    files = Checkpoint.open("test/open").tensors.files
    assert [file.name for file in files] == ["model.safetensors"]


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(
    ("file", "named"),
    [("Q4_0/model.gguf", "only GGUF"), ("consolidated.safetensors", "only `consolidated`")],
)
def test_a_repository_in_another_form_costs_only_its_config(hub, file, named, has_config):
    hub.files = {file: b"weights"} | (
        {"config.json": hub.files["config.json"]} if has_config else {}
    )
    for action in (Checkpoint.open, Checkpoint.preview):
        with pytest.raises(StartupError, match=named):
            action("test/open")
    assert file not in hub.asked
