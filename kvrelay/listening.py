"""A service's listening socket, bound before anything slow so that a bad address fails at once."""

import errno
import socket
from ipaddress import ip_address

from engine.errors import StartupError

BACKLOG = 4096


def listen(host: str, port: int, *, has_secret: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--host {host!r} is no address of this machine: {error}") from error
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not has_secret and not ip_address(address[0]).is_loopback:
        raise StartupError(
            f"listening on {host} needs a cluster secret: give every service the same "
            "KVRELAY_CLUSTER_SECRET (such as the output of `openssl rand -hex 32`), or the same "
            "--cluster-secret-file, which is made if it is missing"
        )
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind(address)
        listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} on {host} is in use: choose another --port") from error
        raise StartupError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def local_url(listener: socket.socket, *, https: bool = False) -> str:
    """Where this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if https else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
