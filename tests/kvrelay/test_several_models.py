"""What `kvrelay serve A B` starts, and what it refuses."""

import socket

import pytest
import typer
from pydantic import SecretStr

from engine.errors import StartupError
from kvrelay.cli import app
from kvrelay.gpus import place
from kvrelay.launcher import Launch
from kvrelay.options import load
from kvrelay.settings import ClusterSettings, ProcessSettings
from node.settings import NodeSettings
from proxy.settings import ProxySettings

GIB = 2**30


def parsed(command, *words):
    return typer.main.get_command(app).commands[command].make_context(command, [*words]).params


def launch(*words):
    given = parsed("serve", *words, "--device", "cpu")
    kinds = (ClusterSettings, ProxySettings, NodeSettings, ProcessSettings)
    return Launch(*(load(kind, given) for kind in kinds))


def test_each_model_gets_its_nodes_and_the_memory_for_its_weights():
    two = launch("A", "B", "--served-model-name", "a", "b", "--memory-budget", "14GiB")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy, nodes = two.children(listener, SecretStr("secret"), [GIB, 4 * GIB])

    def options(child, *names):
        return [child.environment[f"KVRELAY_{name}"] for name in ("MODEL", *names)]

    assert options(proxy, "SERVED_MODEL_NAME", "OTHER_MODELS") == ["A", "a", "b"]
    small, large = ["A", "a", str(2 * GIB)], ["B", "b", str(5 * GIB)]
    assert {node.name: options(node, "SERVED_MODEL_NAME", "MEMORY_BUDGET") for node in nodes} == {
        "prefill-0": small,
        "decode-0": small,
        "prefill-1": large,
        "decode-1": large,
    }


def test_a_larger_model_gets_more_of_a_shared_gpu():
    shares = [each.share for each in place([0], [1, 1], [4 * GIB, 28 * GIB])]
    assert shares == [0.2, 0.8]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["A", "B", "--revision", "v2"], "--revision would apply to all 2 models"),
        (["A", "B", "--served-model-name", "a"], "one name for each, but it has 1"),
        (["A", "A"], "two models are named A"),
    ],
)
def test_options_that_fit_only_one_model_are_refused(words, message):
    with pytest.raises(StartupError, match=message):
        launch(*words).check_options()


@pytest.mark.parametrize("command", ["decode", "doctor"])
def test_other_commands_take_one_model(command):
    with pytest.raises(StartupError, match="expected one MODEL"):
        parsed(command, "A", "B")
