"""A `vllm serve` command line or --config file, as far as the settings that `serve` would run."""

import os
import re
import shlex
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from api.keys import listed_keys
from engine.errors import StartupError
from kvrelay import cli, launcher
from kvrelay.parsing.topics import GENERAL, topic_of
from kvrelay.parsing.vllm_options import LISTS, RENAMED, RULES

PROGRAM = typer.main.get_command(cli.app)


@pytest.fixture
def serve(monkeypatch, tmp_path, caplog):
    """Runs `kvrelay serve` up to the start of its processes. `file` becomes c.yaml."""
    launches = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(cli, "configure_logging", lambda name: None)
    monkeypatch.setattr(launcher.Launch, "run", lambda launch: launches.append(launch))
    caplog.set_level("INFO")

    def serve(line, file=None):
        if file is not None:
            (tmp_path / "c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
        PROGRAM.main(["serve", *shlex.split(line)], standalone_mode=False)
        parts = vars(launches.pop()).values()
        return SimpleNamespace(**{name: value for part in parts for name, value in part})

    return serve


def refusal(serve, *given):
    with pytest.raises(StartupError) as refused:
        serve(*given)
    return str(refused.value)


def test_an_everyday_command_line_works_unchanged(serve, caplog):
    got = serve(
        """org/m -tp 2 --gpu-memory-utilization=0.8 --max_model_len 32k --served-model-name a b
        --enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes --dtype bfloat16
        --trust-remote-code --download-dir models --hf-token t --no-enforce-eager -pp 1 -q awq
        --allowed-origins '["http://a.test"]' --limit-mm-per-prompt.image 0 --log-level DEBUG
        --spec-tokens 3 -sc.method ngram --kv-offloading-size 1.5 --api-key -dashed
        --reasoning-parser qwen3"""
    )
    assert (got.model, got.served_model_name, got.max_model_len) == ("org/m", "a,b", 32000)
    assert (got.tensor_parallel_size, got.gpu_memory_share, got.quantization) == (2, 0.8, None)
    assert (got.allowed_origins, got.cpu_cache) == ("http://a.test", 3 * 2**29)
    assert (got.log_level, got.api_key.get_secret_value()) == ("debug", "-dashed")
    assert got.speculative_config.num_speculative_tokens == 3
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == (os.path.abspath("models"), "t")
    assert "change nothing here: --enable-prefix-caching, --enable-auto-tool" in caplog.text


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("32K", 32768), ("1.5k", 1500), ("1M", 2**20), ("auto", None), ("-1", None)],
)
def test_a_context_may_have_a_suffix(serve, text, tokens):
    assert serve(f"m --max-model-len {text}").max_model_len == tokens


@pytest.mark.parametrize(
    "line",
    [
        "--served-model-name a m",
        "--model m --served-model-name a",
        "--trust-remote-code m --served-model-name=a",
        "--dtype auto m --hf-token --served-model-name x --served-model-name a",
        "--served-model-name a -- m",
    ],
)
def test_the_model_may_stand_anywhere(serve, line):
    got = serve(line)
    assert (got.model, got.served_model_name) == ("m", "a")


def test_all_that_is_refused_is_named_at_once_and_no_secret_is(serve):
    message = refusal(
        serve,
        """m --dtype float16 --enable-lora --lora-modules a=b c=d -O3 -cc.mode 0 -dp 2 -q fp8
        --no-enable-prefix-caching --api-key hunter2 hunter3 --ssl-ciphers k --tensor-parallel 2
        --apikey hunter4 --node-id n --port""",
    )
    assert [line.strip().partition(": ")[0] for line in message.splitlines()[1:]] == [
        *("--dtype float16", "--enable-lora, --lora-modules", "-O, -cc.mode", "-dp 2", "-q fp8"),
        *("--no-enable-prefix-caching", "--ssl-ciphers", "--tensor-parallel"),
        *("--apikey", "--node-id", "--port"),
    ]
    for advice in ("--decode N", "mean --tensor-parallel-size?", "Only `prefill` and `decode`"):
        assert advice in message
    assert "hunter" not in message


@pytest.mark.parametrize("name", ["api-key", "disk-cache", "chat-template", "served-model-name"])
def test_an_option_with_a_value_is_never_set_to_the_text_false(serve, name):
    assert f"--{name} takes a value" in refusal(serve, f"m --no-{name}")


FILE = """\
model: from-file
port: 9000
tensor_parallel_size: 2
dtype: float16
revision: 0123
api-key: no
served-model-name: [a, b]
enforce-eager: false
pin-cores: off
no-auto-switch: true
max-model-len:
node-id: for-another-command
speculative-config:
  num_speculative_tokens: 3
"""


def test_the_command_line_beats_the_file_which_beats_the_environment(serve):
    os.environ.update(KVRELAY_PORT="1", KVRELAY_BLOCK_SIZE="32", KVRELAY_MODEL="from-variable")
    got = serve("-tp 4 --config c.yaml --dtype auto", FILE)
    assert (got.model, got.port, got.tensor_parallel_size) == ("from-file", 9000, 4)
    assert (got.block_size, got.served_model_name, got.max_model_len) == (32, "a,b", None)
    assert (got.revision, got.api_key.get_secret_value()) == ("0123", "no")
    assert (got.pin_cores, got.auto_switch, got.node_id) == (False, False, None)
    assert got.speculative_config.num_speculative_tokens == 3
    os.environ.update(KVRELAY_CONFIG="c.yaml", KVRELAY_GPU_MEMORY_UTILIZATION="0.5")
    got = serve("m --dtype auto --pin-cores")
    assert (got.model, got.port, got.pin_cores, got.gpu_memory_share) == ("m", 9000, True, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_be_saved_by_windows(serve, encoding):
    text = "---\r\n# ours\r\nmodel: é\r\nport: 9000\r\n---\r\n"
    got = serve("--config=c.yaml", text.encode(encoding))
    assert (got.model, got.port) == ("é", 9000)


DOUBLING_ALIASES = ", ".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40))


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ("gpu-memory-utilization: 90", "c.yaml, line 2: gpu-memory-utilization '90': input should"),
        ("max-model-len: 0.1K", "line 2: max-model-len '0.1K': that is 102.4, not a whole number"),
        ("swap-space: 4", "swap-space (c.yaml, line 2): Use --cpu-cache"),
        ("prot: 1", "prot (c.yaml, line 2): No such option. Did you mean --port?"),
        ("port: [1, 2]", "port (c.yaml, line 2): It takes one value."),
        ("pin-cores: maybe", "c.yaml, line 2: pin-cores 'maybe': expected true or false"),
        ("api-key: hunter2: x", "c.yaml, line 2: not YAML"),
        ("api-key: 'hunter2\n\n", "from line 2"),
        ("api-key: !hunter2", "c.yaml, line 2: YAML reads `!` as a tag"),
        ("api-key: !ENV hunter2", "c.yaml, line 2: YAML reads `!` as a tag"),
        ("api-key: !hunter2!x", "c.yaml, line 2: not YAML: found undefined tag handle"),
        ("api-key: *hunter2", "c.yaml, line 2: not YAML: found undefined alias"),
        ("api-key: #hunter2", "c.yaml, line 2: api-key has no value"),
        ("cluster_secret: &hunter2", "c.yaml, line 2: cluster_secret has no value"),
        (f"speculative-config: {{a0: &a0 xxxx, {DOUBLING_ALIASES}}}", "its value is over 1 MiB"),
        ("\tport: 1", "c.yaml, line 2: not YAML"),
        ("port: \x07", "c.yaml, line 2: not YAML"),
        ("speculative-config: {a: !!python/name:os.system x}", "c.yaml, line 2: not YAML"),
        ("speculative-config: &a {a: *a}", "c.yaml, line 2"),
        ("config: c.yaml", "c.yaml, line 2: a --config file cannot name another"),
        ("--- {port: 1}", "c.yaml, line 2: a second document"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(serve, second_line, message):
    said = refusal(serve, "--config c.yaml", f"model: m\n{second_line}\n")
    assert message in said and "hunter2" not in said


def test_a_file_that_is_missing_or_no_mapping_is_refused(serve):
    assert "cannot read none.yaml" in refusal(serve, "m --config none.yaml")
    assert "line 1: expected an option a line" in refusal(serve, "--config c.yaml", "port=1")


def own_options():
    commands = (PROGRAM.commands[name] for name in ("serve", "proxy", "decode"))
    return {param.name.replace("_", "-") for command in commands for param in command.params}


def test_the_tables_agree_with_our_own_options():
    own = own_options()
    assert {new.name.partition(".")[0] for new in RENAMED.values()} | LISTS <= own
    assert [name for name in own & RULES.keys() if not RULES[name].ours] == []


def test_help_has_a_topic_for_every_option_and_can_be_searched():
    unplaced = {name for name in own_options() if topic_of(name) == GENERAL}
    assert unplaced == {"config"}, "place them in kvrelay/parsing/topics.py"
    whole = CliRunner().invoke(cli.app, ["serve", "--help"]).stdout
    assert re.search(r"(?s)\nHardware:\n[^:]*.*Ranks that.*Also\s+-tp\..*\nScheduling:", whole)
    found = CliRunner().invoke(cli.app, ["serve", "--help=utilization"]).stdout
    assert re.findall(r"(?m)^  (--[\w-]+)", found) == ["--gpu-memory-share"]


@pytest.mark.parametrize(
    ("line", "variable", "keys"),
    [
        ("m --api-key a b --api-key=c", "z", ["a", "b", "c"]),
        ("--api-key a b m", "", ["a", "b"]),
        ("m --api-key a,b", "", ["a,b"]),
        ("m --config c.yaml", "z", ["f", "0,1"]),
        ("m --config c.yaml --api-key a", "", ["a"]),
        ("m", '["a", "b,c"]', ["a", "b,c"]),
        ("m", "a,b", ["a,b"]),
    ],
)
def test_there_may_be_several_keys(serve, line, variable, keys):
    os.environ["KVRELAY_API_KEY"] = variable
    assert listed_keys(serve(line, "api-key: [f, '0,1']").api_key) == keys


@pytest.mark.parametrize(
    ("line", "file", "expected"),
    [
        ("m --api-key hunter2 ''", None, "an empty key"),
        ("m --api-key []", None, "must not be empty"),
        ("m --api-key [hunter2,hunter3]", None, "write a list of keys as JSON"),
        ("m --api-key hunter2 org/model", None, "looks like a model"),
        ("m --config c.yaml", "tenants:", "tenants has no value"),
        ("m --config c.yaml", "tenants: {a: {keys: [hunter2]}}", "a file of their own"),
    ],
)
def test_a_slip_with_keys_does_not_leave_the_service_open(serve, line, file, expected):
    message = refusal(serve, line, file)
    assert expected in message and "hunter" not in message
