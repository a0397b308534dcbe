"""`kvrelay status`, `drain` and `switch`: a running cluster, through its proxy."""

import asyncio
import json
import socket
import sys
import time
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

import typer
from pydantic import SecretStr

from api.keys import first_key
from kvrelay import secret
from kvrelay.options import with_settings
from kvrelay.output import AsJson, CommandError, print_table, printable
from kvrelay.settings import ControlSettings
from protocol.wire import Role

Node = Annotated[str, typer.Argument(metavar="NODE", help="An id that `kvrelay status` lists.")]

app = typer.Typer()


@app.command()
@with_settings()
def status(settings: ControlSettings, as_json: AsJson = False) -> None:
    """Show the nodes of a running cluster."""
    cluster = ProxyClient(settings).cluster()
    if as_json:
        print(json.dumps(cluster, indent=2))
    elif not cluster["nodes"]:
        print("No node has joined.")
    else:
        heads = ("node", "role", "state", "running", "waiting", "kv blocks", "ranks", "kernels")
        print_table((*heads, "links", "url"), map(_row, cluster["nodes"]))
        if wanted := cluster.get("wanted_nodes"):
            # Scripts take every line of standard output but the first for a node.
            sizes = f"{wanted['prefill']} prefill and {wanted['decode']} decode"
            sys.stdout.flush()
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


class NoProxy(CommandError):
    """Nothing listens at the proxy's URL."""


class Refusal(CommandError):
    def __init__(self, message: str, code: object) -> None:
        super().__init__(message)
        self.code = code


class ProxyClient:
    def __init__(self, settings: ControlSettings) -> None:
        try:
            url = urlsplit(settings.url)
            host, port = url.hostname, url.port
        except ValueError as error:
            raise CommandError(f"--url is not valid: {error}") from error
        without_password = url._replace(netloc=url.netloc.rpartition("@")[2])
        self.url = without_password.geturl().rstrip("/").removesuffix("/v1")
        key = secret.resolve(settings.cluster_secret, settings.cluster_secret_file, create=False)
        key = key or _saved_secret(host, port or 80) or first_key(settings.api_key)
        self._headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}

    def cluster(self) -> dict[str, Any]:
        answer = self.call("GET", "/cluster")
        if "nodes" not in answer:
            raise CommandError(f"{self.url} is no kvrelay proxy")
        return answer

    def call(
        self, method: str, path: str, body: object = None, seconds: float = 30
    ) -> dict[str, Any]:
        status, content = asyncio.run(self._request(method, path, body, seconds))
        if status == 401:
            raise CommandError(
                f"{self.url} wants its cluster secret: "
                "set KVRELAY_CLUSTER_SECRET, or give --cluster-secret-file"
            )
        with suppress(ValueError, KeyError, TypeError):
            answer = dict(json.loads(content))
            if 200 <= status < 300:
                return answer
            raise Refusal(f"{self.url}: {answer['error']['message']}", answer["error"].get("code"))
        raise CommandError(f"{self.url} is no kvrelay proxy: it answered {status}")

    async def _request(
        self, method: str, path: str, body: object, seconds: float
    ) -> tuple[int, bytes]:
        import aiohttp  # It is slow to import, and most commands do not need it.

        url, timeout = self.url + path, aiohttp.ClientTimeout(seconds)
        try:
            async with aiohttp.request(
                method,
                url,
                json=body,
                headers=self._headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = str(error) or "timed out"
            raise (NoProxy if isinstance(error, aiohttp.ClientConnectorError) else CommandError)(
                f"no proxy answers at {self.url} ({cause}): start one, or give its --url"
            ) from error


def _saved_secret(host: str | None, port: int) -> SecretStr | None:
    """The secret that `serve` saved for this port. It is never sent to another machine."""
    with suppress(OSError, UnicodeError, OverflowError):
        for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with socket.socket(family) as probe:
                probe.bind(address)  # This fails unless the address is this machine's.
        return SecretStr(secret.saved_for(port).read_text().strip())
    return None


def _row(node: dict[str, Any]) -> list[object]:
    blocks = node.get("kv_blocks")
    return [
        node["id"],
        node["role"],
        node["state"] + (f" ({node['reason']})" if node.get("reason") else ""),
        node["running"],
        node["waiting"],
        f"{node['kv_blocks_in_use']}/{blocks}" if blocks else None,
        node.get("tensor_parallel_size"),
        node.get("kernels"),
        ",".join(sorted(set(node.get("links", {}).values()))) or None,
        node["url"],
    ]
