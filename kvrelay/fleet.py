"""`kvrelay status`, `drain` and `switch`: a running cluster, through its proxy."""

import json
import sys
import time
from typing import Annotated, Any
from urllib.parse import quote

import typer

from kvrelay.options import with_settings
from kvrelay.output import AsJson, print_table, printable
from kvrelay.proxy_client import ProxyClient
from kvrelay.settings import ControlSettings
from protocol.wire import Role

Node = Annotated[str, typer.Argument(metavar="NODE", help="An id that `kvrelay status` lists.")]

_REFUSED = {"state": "refused", "reason": None}
"""The reason is too long for the table, and follows it."""

app = typer.Typer()


@app.command()
@with_settings()
def status(settings: ControlSettings, as_json: AsJson = False) -> None:
    """Show the nodes of a running cluster."""
    cluster = ProxyClient(settings).cluster()
    if as_json:
        print(json.dumps(cluster, indent=2))
    elif not (cluster["nodes"] or cluster["refused"]):
        print("No node has joined.")
    else:
        heads = ("node", "role", "state", "running", "waiting", "kv blocks", "ranks", "kernels")
        nodes = [*cluster["nodes"], *(node | _REFUSED for node in cluster["refused"])]
        versions = {node["version"] for node in nodes} - {None}
        more = ("model", "version") if len(versions) > 1 or cluster["refused"] else ()
        rows = ([*_row(node), *map(node.get, more)] for node in nodes)
        print_table((*heads, "links", "url", *more), rows)
        sys.stdout.flush()
        for node in cluster["refused"]:
            print(printable(f"{node['id']} is refused: {node['reason']}."), file=sys.stderr)
        if wanted := cluster.get("wanted_nodes"):
            # Scripts take every line of standard output but the first for a node.
            sizes = f"{wanted['prefill']} prefill and {wanted['decode']} decode"
            print(printable(f"The load wants {sizes} nodes."), file=sys.stderr)


@app.command()
@with_settings()
def drain(
    node: Node,
    settings: ControlSettings,
    wait: Annotated[bool, typer.Option(help="Return only once the node has gone.")] = True,
) -> None:
    """Move a node's streams to other nodes, and end it."""
    proxy = ProxyClient(settings)
    draining = proxy.call("POST", f"/cluster/nodes/{quote(node, safe='')}/drain")
    print(f"{node} is draining.", flush=True)
    if wait and draining["pid"]:  # A vLLM worker has no pid, and a drain does not end it.
        while any(
            each.get("incarnation") == draining["incarnation"] and each["state"] != "down"
            for each in proxy.cluster()["nodes"]
        ):
            time.sleep(0.2)
        print(f"{node} has gone.")


@app.command()
@with_settings()
def switch(
    node: Node, role: Annotated[Role, typer.Argument(metavar="ROLE")], settings: ControlSettings
) -> None:
    """Make a node a prefill or a decode node, without reloading its weights, and keep it one."""
    ProxyClient(settings).call(
        "POST", f"/cluster/nodes/{quote(node, safe='')}/role", {"role": role}
    )
    print(f"{node} is now a {role} node.")


def _row(node: dict[str, Any]) -> list[object]:
    blocks, ranks = node.get("kv_blocks"), node.get("tensor_parallel_size")
    return [
        node["id"],
        node["role"],
        node["state"] + (f" ({node['reason']})" if node.get("reason") else ""),
        node.get("running"),
        node.get("waiting"),
        f"{node['kv_blocks_in_use']}/{blocks}" if blocks else None,
        ranks and ranks * node.get("pipeline_parallel_size", 1),
        node.get("kernels"),
        ",".join(sorted(set(node.get("links", {}).values()))) or None,
        node["url"],
    ]
