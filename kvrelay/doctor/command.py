"""The command itself: which checks run, the report, and the exit status."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Literal, get_args

import msgspec
import typer
from pydantic import Field

from engine.errors import StartupError
from kvrelay.doctor.findings import Finding, Status
from kvrelay.options import with_settings
from kvrelay.output import AsJson, CommandError
from kvrelay.parsing.command import ServiceCommand
from kvrelay.proxy_client import NoProxy, ProxyClient
from kvrelay.service import require_linux
from kvrelay.settings import NOT_FOR_SERVE, ClusterSettings, ControlSettings, ProcessSettings
from node.settings import NodeSettings
from proxy.settings import ProxySettings

REPORT_VERSION = 1
_MODEL = "A Hugging Face id or a folder. Without one, no model or memory is checked."

app = typer.Typer()


class _Proxy(ProxySettings):
    model: str = Field("", description=_MODEL)


class _Node(NodeSettings):
    model: str = Field("", description=_MODEL)


@app.command(cls=ServiceCommand)
@with_settings(omit={*NOT_FOR_SERVE, "other_models"} - {"nixl_ports"})
def doctor(
    control: ControlSettings,
    cluster: ClusterSettings,
    front: _Proxy,
    engine: _Node,
    process: ProcessSettings,
    only: Annotated[
        Literal["machine", "cluster", "model"] | None,
        typer.Option(help="Leave out the rest. The model is one of a machine's checks."),
    ] = None,
    node: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="Check only this node's transfers. It may be repeated."),
    ] = None,
    check_timeout: Annotated[
        float, typer.Option(min=0.1, max=86400, metavar="X", help="Seconds for a machine's check.")
    ] = 120,
    strict: Annotated[bool, typer.Option("--strict", help="Let a warning fail, too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check this machine for `serve` with these options, and the cluster at --url.

    The exit status is 0 if no check failed, 1 if one did, and 2 for a fault in the options.
    """

    def machine() -> Iterator[Finding]:
        try:
            require_linux()
        except StartupError as error:
            yield Finding("fail", "system", str(error), "For a cluster alone, add --only cluster.")
            return
        from kvrelay.doctor.isolation import isolated
        from kvrelay.doctor.machine import machine_checks
        from kvrelay.launcher import Launch

        for check in machine_checks(Launch(cluster, front, engine, process)):
            if only != "model" or check.name == "model":
                yield from isolated(check, check_timeout)

    if node and only in ("machine", "model"):
        raise StartupError(f"--node has no meaning with --only {only}")
    if only == "model" and not engine.model:
        raise StartupError("--only model needs a MODEL")
    process.export_hub()
    asked = bool(only or node) or "url" in control.model_fields_set
    findings = []
    for finding in chain(
        machine() if only != "cluster" else (),
        _cluster(control, node or [], asked) if only in (None, "cluster") else (),
    ):
        findings.append(finding)
        if not as_json:
            print(finding, flush=True)
    counts = Counter(finding.status for finding in findings)
    failed = bool(counts["fail"] or (strict and counts["warn"]))
    if as_json:
        report = {"version": REPORT_VERSION, "passed": not failed, "findings": findings}
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        print("\n" + ", ".join(f"{counts[status]} {status}" for status in get_args(Status)))
    raise typer.Exit(int(failed))


def _cluster(settings: ControlSettings, nodes: list[str], asked: bool) -> Iterator[Finding]:
    from kvrelay.doctor.cluster import check_cluster

    try:
        proxy = ProxyClient(settings)
        cluster = proxy.cluster()
    except (CommandError, StartupError) as error:
        if isinstance(error, NoProxy) and not asked:
            advice = "To check a cluster, start one, or give its --url."
            yield Finding("skip", "cluster", f"none runs at {settings.url}", advice)
        else:
            advice = "Check --url and the cluster secret, and read the proxy's log."
            yield Finding("fail", "cluster", str(error), advice)
    else:
        yield from check_cluster(proxy, cluster, nodes)
