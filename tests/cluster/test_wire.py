"""A proxy and two nodes on three hosts, as a fourth host sees them that holds their bridge.

That host is the scenario's own network namespace, so it meets no service but those of this test.
"""

import socket
import ssl
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import msgspec
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from kvrelay.proxy_client import ProxyClient
from kvrelay.settings import ControlSettings
from protocol.peers import PEER_PATH
from protocol.tls import NAME_SUFFIX, tls_url
from protocol.wire import LINK_PATH
from tests.support.checkpoints import tiny_model
from tests.support.cluster import KVRELAY, START_SECONDS, service, wait_until
from tests.support.namespaces import new_bridge, new_host, open_ports, run_isolated
from tests.support.servers import certificate
from tests.support.transports import ONLY_TCP
from transfer.probe import PROBE_PATH

HOSTS = {"proxy": "10.78.0.1", "prefill": "10.78.0.2", "decode": "10.78.0.3"}
SECRET, KEY = "the-secret-of-this-test", "the-key-of-this-test"
PROMPT, SALT = list(range(10, 110)), "the-salt-of-this-test"
EVERY_PROTOCOL = socket.htons(3)


@contextmanager
def capture():
    """Yields the bytes that cross the bridge, which are whole once the block ends."""
    seen, last = bytearray(), b"the end of the capture"
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, EVERY_PROTOCOL) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)

        def read():
            while last not in (packet := tap.recv(2**17)):
                seen.extend(packet)

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        yield seen
        with socket.socket(type=socket.SOCK_DGRAM) as marker:
            while reader.is_alive():
                marker.sendto(last, (HOSTS["proxy"], 9))
                reader.join(0.1)


def answered(url, trust):
    """What a service gives without a key, of its routes and its links."""
    with httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=60) as http:
        described = http.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path, methods in described.items() for method in methods]
        routes += [("get", path) for path in ("/dashboard/data", "/nowhere")]
        given = {path for method, path in routes if http.request(method, path).status_code != 401}
    for path in (LINK_PATH, PEER_PATH, PROBE_PATH):
        how = {"ssl": trust} if url.startswith("https") else {}
        with suppress(InvalidStatus), connect(f"ws{url[4:]}{path}", proxy=None, **how):
            given.add(path)
    return sorted(given)


def talks(address):
    """Whether a port gives anything to a plain client, or to a TLS client with no certificate."""
    credulous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    credulous.check_hostname, credulous.verify_mode = False, ssl.CERT_NONE
    for wrap in (lambda line: line, credulous.wrap_socket):
        with (
            socket.create_connection(tuple(address.split(":")), 60) as plain,
            suppress(ssl.SSLError, ConnectionError),
            wrap(plain) as line,
        ):
            line.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            if line.recv(1) not in (b"", b"\x15"):  # The second begins a TLS alert.
                return True
    return False


def scenario(model, folder):
    new_bridge("10.78.0.4")
    cert, key = certificate(folder, f"IP:{HOSTS['proxy']}")
    trust = ssl.create_default_context(cafile=cert)
    with ExitStack() as stack:
        hosts = {name: stack.enter_context(new_host(name, at)) for name, at in HOSTS.items()}

        def start(name, within, **options):
            options |= {"cluster_secret": SECRET, "api_key": KEY, "max_model_len": 256}
            # Shared memory would carry KV past the bridge.
            how = {"program": (*hosts[name], *KVRELAY), "env": {"UCX_TLS": ONLY_TCP}, "wait": False}
            return within.enter_context(service(name, model, host=HOSTS[name], **how, **options))

        proxy = start("proxy", stack, ssl_certfile=cert, ssl_keyfile=key)
        operator = ProxyClient(ControlSettings(url=proxy.url, cluster_secret=SECRET))

        def start_nodes(within, **options):
            roles = ("prefill", "decode")
            nodes = {r: start(r, within, proxy=proxy.url, node_id=r, **options) for r in roles}
            wait_until(lambda: all("Joined" in n.log for n in nodes.values()), START_SECONDS)
            return nodes

        def ask(url):
            asked = {"model": proxy.model, "prompt": PROMPT, "cache_salt": SALT, "temperature": 0}
            how = {"headers": {"x-api-key": KEY}, "verify": trust, "trust_env": False}
            return httpx.post(f"{url}/v1/completions", json=asked, timeout=120, **how)

        with ExitStack() as pair:
            with capture() as guarded:
                services = {"proxy": proxy} | start_nodes(pair, nixl_devices=None)
                accounts = [ask(tls_url(proxy.url)).json()["kvrelay"]]
                operator.call("POST", "/reset_prefix_cache", seconds=90)
            urls = {name: each.url for name, each in services.items()}
            urls["proxy"] = tls_url(proxy.url)
            routes = {name: answered(url, trust) for name, url in urls.items()}
            talking = {
                name: [talks(at) for at in open_ports(hosts[name]) if f"http://{at}" != each.url]
                for name, each in services.items()
            }

        # The control: the same KV over NIXL, and the rest from a careless client.
        tokens = msgspec.msgpack.encode(PROMPT)[-32:]
        start_nodes(stack, nixl_devices="eth0", disk_cache=folder / "kv")
        with capture() as careless:
            accounts.append(ask(tls_url(proxy.url)).json()["kvrelay"])
            ask(proxy.url)
            in_the_clear = {"headers": {"x-api-key": SECRET}, "content": tokens, "trust_env": False}
            httpx.post(f"{proxy.url}/reset_prefix_cache", **in_the_clear)
        entries = wait_until(lambda: list(folder.glob("kv/*/*.kv")))
    sought = {
        "handshake": [NAME_SUFFIX.encode()],  # is public, and shows that a capture is not empty
        "secret": [SECRET.encode()],
        "key": [KEY.encode()],
        "salt": [SALT.encode()],
        "prompt": [tokens],
        "kv": [entry.read_bytes()[64:80] for entry in entries],  # each unit's first values
    }
    return {
        "hand-offs": [[each["transport"], each["prompt_tokens"]["pushed"]] for each in accounts],
        "seen": [
            [name for name, parts in sought.items() if any(part in wire for part in parts)]
            for wire in (guarded, careless)
        ],
        "routes": routes,
        "talking": talking,
    }


def test_the_wire_and_the_open_ports_give_a_stranger_nothing(tmp_path):
    found = run_isolated("tests.cluster.test_wire", tiny_model(), tmp_path)
    assert found["hand-offs"] == [["tls", len(PROMPT) - 1], ["nixl", len(PROMPT) - 1]]
    guarded, careless = (set(names) for names in found["seen"])
    assert guarded == {"handshake"}
    assert careless >= {"secret", "key", "salt", "prompt", "kv"}
    assert found["routes"] == {name: ["/health", "/metrics"] for name in HOSTS}
    # Beside its HTTP port, a node has only the one for KV.
    assert found["talking"] == {"proxy": [], "prefill": [False], "decode": [False]}


if __name__ == "__main__":
    print(msgspec.json.encode(scenario(sys.argv[1], Path(sys.argv[2]))).decode())
