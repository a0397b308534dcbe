"""The `kvrelay` command. Importing it loads no torch."""

import gc
import logging
import socket
import sys
from importlib.metadata import version
from typing import Annotated, TypeVar

import typer

from api.http.https import https_context
from api.settings import ServiceSettings
from benchmarks.cli import app as bench
from kvrelay import cache, fleet, rollout, secret, service
from kvrelay.doctor.command import app as doctor
from kvrelay.listening import listen
from kvrelay.options import NOTES, with_settings
from kvrelay.output import CommandError, printable
from kvrelay.parsing.command import ServiceCommand
from kvrelay.settings import NOT_FOR_SERVE, ClusterSettings, ProcessSettings
from node.settings import NodeSettings
from planner.cli import app as plan
from protocol.wire import Role
from proxy.settings import ProxySettings
from telemetry.logs import configure_logging

S = TypeVar("S", bound=ServiceSettings)

# Rich's help cuts long option names short, and its tracebacks show locals, secrets among them.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(fleet.app)
app.add_typer(rollout.app, name="rollout")
app.add_typer(doctor)
app.add_typer(cache.app, name="cache")
app.add_typer(bench, name="bench")
app.add_typer(plan, name="plan")


def main() -> None:
    gc.freeze()  # Otherwise Python walks all that was imported, several times, as it exits.
    try:
        app(prog_name="kvrelay")
    except service.USER_ERRORS as error:
        if logging.root.handlers:
            logging.getLogger(__name__).error("%s", error)
        else:
            print(f"kvrelay: {error}", file=sys.stderr)
        sys.exit(service.USER_ERROR_STATUS)
    except CommandError as error:
        sys.exit(f"kvrelay: {printable(str(error))}")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvrelay {version('kvrelay')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Serve a language model with prefill and decode on separate nodes.

    Every option of a service can also be set as KVRELAY_<NAME>.
    """


@app.command(cls=ServiceCommand)
@with_settings(omit=NOT_FOR_SERVE)
def serve(
    ctx: typer.Context,
    cluster: ClusterSettings,
    front: ProxySettings,
    node: NodeSettings,
    process: ProcessSettings,
) -> None:
    """Run a whole cluster on this machine: the proxy, and each node in its own process.

    With several MODELs, each gets nodes of its own behind the one proxy.
    """
    service.require_linux()
    from kvrelay.launcher import Launch

    _begin(ctx, "serve", process)
    Launch(cluster, front, node, process).run()


@app.command(cls=ServiceCommand)
@with_settings()
def proxy(ctx: typer.Context, settings: ProxySettings, process: ProcessSettings) -> None:
    """Run the front door, which clients call and nodes join."""
    _begin(ctx, "proxy", process)
    raise typer.Exit(service.run_proxy(*_bound(settings, process)))


@app.command(cls=ServiceCommand)
@with_settings()
def prefill(ctx: typer.Context, settings: NodeSettings, process: ProcessSettings) -> None:
    """Run one prefill node."""
    _run_node(ctx, "prefill", settings, process)


@app.command(cls=ServiceCommand)
@with_settings()
def decode(ctx: typer.Context, settings: NodeSettings, process: ProcessSettings) -> None:
    """Run one decode node."""
    _run_node(ctx, "decode", settings, process)


def _run_node(
    ctx: typer.Context, role: Role, settings: NodeSettings, process: ProcessSettings
) -> None:
    service.require_linux()
    _begin(ctx, settings.node_id or role, process)
    settings, listener = _bound(settings, process)
    raise typer.Exit(service.run_node(settings, role, listener))


def _begin(ctx: typer.Context, name: str, process: ProcessSettings) -> None:
    process.export_hub()
    process.export_logging()
    configure_logging(name)
    for note in ctx.meta[NOTES]:
        logging.getLogger(__name__).info("%s", note)


def _bound(settings: S, process: ProcessSettings) -> tuple[S, socket.socket]:
    key = secret.resolve(settings.cluster_secret, process.cluster_secret_file, create=True)
    secret.warn_if_weak(key)
    https_context(settings)  # Find a bad file before the model is loaded.
    listener = listen(settings.host, settings.port, has_secret=key is not None)
    settled = {"cluster_secret": key, "port": listener.getsockname()[1]}
    return settings.model_copy(update=settled), listener
