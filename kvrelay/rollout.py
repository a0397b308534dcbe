"""`kvrelay rollout`: which models and versions a running cluster serves, and their traffic."""

import json
import time
from collections import Counter
from typing import Annotated, Any
from urllib.parse import quote

import typer

from kvrelay.options import with_settings
from kvrelay.output import AsJson, CommandError, print_table
from kvrelay.proxy_client import ProxyClient
from kvrelay.settings import ControlSettings
from protocol.wire import REFUSED_RETRY_SECONDS

Version = Annotated[
    str, typer.Argument(metavar="VERSION", help="An id that `kvrelay rollout status` lists.")
]

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Add or remove a model, or move its traffic to new weights, without downtime.",
)


@app.command()
@with_settings()
def status(settings: ControlSettings, as_json: AsJson = False) -> None:
    """Show each model's versions, with their traffic."""
    cluster = ProxyClient(settings).cluster()
    if as_json:
        print(json.dumps({key: cluster[key] for key in ("models", "refused")}, indent=2))
    else:
        _print_versions(cluster)


@app.command()
@with_settings()
def allow(version: Version, settings: ControlSettings) -> None:
    """Let a refused version's nodes join, and wait for the first.

    A new model then serves at once. A new version of a model gets no traffic until `shift`.
    """
    proxy = ProxyClient(settings)
    cluster = _order(proxy, version, "allow")
    deadline = time.monotonic() + 12 * REFUSED_RETRY_SECONDS
    while not _find(cluster, version)["ready_nodes"]:
        if time.monotonic() > deadline:
            raise CommandError(f"{version} is allowed, but has no ready node: see `kvrelay status`")
        time.sleep(0.2)
        cluster = proxy.cluster()
    _print_versions(cluster)


@app.command()
@with_settings()
def shift(
    version: Version,
    percent: Annotated[str, typer.Argument(metavar="PERCENT", help="From 0 to 100.")],
    settings: ControlSettings,
    steps: Annotated[
        int, typer.Option(min=1, max=100, metavar="N", help="Get there in equal steps.")
    ] = 1,
    interval: Annotated[
        float, typer.Option(min=0, max=86400, metavar="X", help="Seconds between the steps.")
    ] = 60,
) -> None:
    """Give a version this share of its model's new requests. The others divide the rest."""
    goal, proxy = _share(percent), ProxyClient(settings)
    if steps > 1:
        found = _find(proxy.cluster(), version)
        start = found["share"] if found["given_share"] is None else found["given_share"]
        for step in range(1, steps):
            share = start + (goal - start) * step / steps
            _order(proxy, version, "shift", {"share": share})
            print(f"{version} gets {_percent(share)}.", flush=True)
            time.sleep(interval)
    _print_versions(_order(proxy, version, "shift", {"share": goal}))


@app.command()
@with_settings()
def remove(version: Version, settings: ControlSettings) -> None:
    """Refuse a version's nodes from now on. Its running requests finish first.

    A model's last version takes the model with it. Any other must have no traffic.
    """
    _print_versions(_order(ProxyClient(settings), version, "remove"))


def _order(proxy: ProxyClient, version: str, verb: str, body: object = None) -> dict[str, Any]:
    return proxy.call("POST", f"/cluster/versions/{quote(version, safe='')}/{verb}", body)


def _share(percent: str) -> float:
    try:
        if 0 <= (share := float(percent.removesuffix("%")) / 100) <= 1:
            return share
    except ValueError:
        pass
    raise CommandError(f"PERCENT is a number from 0 to 100, not {percent!r}")


def _find(cluster: dict[str, Any], id: str) -> dict[str, Any]:
    for model in cluster["models"]:
        for version in model["versions"]:
            if version["id"] == id:
                return dict(version)
    raise CommandError(f"no version {id!r} is allowed: see `kvrelay rollout status`")


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _print_versions(cluster: dict[str, Any]) -> None:
    rows: list[list[object]] = []
    for model in cluster["models"]:
        if not model["versions"]:
            rows.append([model["name"], None, "waiting", _percent(0), 0, 0, None])
        for each in model["versions"]:
            figures = _percent(each["share"]), each["ready_nodes"], each["active_requests"]
            rows.append([model["name"], each["id"], _state(each), *figures, _source(each)])
    refused = Counter((n["model"], n["version"], _source(n)) for n in cluster["refused"])
    listed = {row[1] for row in rows}
    for (name, version, source), nodes in refused.items():
        if version not in listed:
            rows.append([name, version, "refused", _percent(0), nodes, 0, source])
    print_table(("model", "version", "state", "traffic", "nodes", "requests", "source"), rows)


def _state(version: dict[str, Any]) -> str:
    if not version["allowed"]:
        return "removed"
    if not version["ready_nodes"]:
        return "waiting"
    return "serving" if version["share"] else "standby"


def _source(entry: dict[str, Any]) -> str | None:
    return "@".join(filter(None, (entry["root"], entry["revision"]))) or None
