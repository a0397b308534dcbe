"""Runs one service in this process.

`serve` starts each as `python -m kvrelay.service NAME KIND LISTENER REPORT`, with its options in
the environment. The last two are descriptors: its socket, and a file for whether it started,
and if not, why.
"""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from api.http.https import CertificateError
from api.model.files import ModelError
from api.settings import ServiceSettings
from api.tenants.file import TenantsError
from engine.errors import StartupError
from kv_cache.tiers.settings import TierError
from kvrelay.child import SERVING
from node.settings import NodeSettings
from protocol.cache_key import CacheKeyError
from protocol.wire import Role
from proxy.settings import ProxySettings
from telemetry.logs import configure_logging

USER_ERRORS = (StartupError, CacheKeyError, CertificateError, ModelError, TenantsError, TierError)
USER_ERROR_STATUS = 2


def require_linux() -> None:
    if sys.platform != "linux":
        raise StartupError(
            "nodes need Linux, because NIXL is built only for it. "
            "On this system, run `docker compose up` in a clone of kvrelay"
        )


def run_proxy(
    settings: ProxySettings, listener: socket.socket, started: Callable[[], object] = lambda: None
) -> int:
    _end_on_signals()
    with _importing():
        from proxy.main import run

    return run(settings, listener, started)


def run_node(
    settings: NodeSettings,
    role: Role,
    listener: socket.socket,
    started: Callable[[], object] = lambda: None,
) -> int:
    _end_on_signals()
    with _importing():
        from decode_node import service as decode
        from prefill_node import service as prefill

    if role == "prefill":
        return prefill.run(settings, listener, started, decode.DecodeService)
    return decode.run(settings, listener, started, prefill.PrefillService)


def _fetch(settings: ServiceSettings) -> int:
    with _importing():
        from engine.checkpoint import Checkpoint

    Checkpoint.open(settings.model, settings.revision)
    return 0


@contextmanager
def _importing() -> Iterator[None]:
    """Imports leave almost no garbage, and searching for it would take a tenth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _end_on_signals() -> None:
    """Until a service installs its own handlers it has nothing to drain.

    Without these, an interrupt would print a traceback from inside an import, and a container's
    first process would ignore SIGTERM.
    """
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))


def _run_for_launcher(name: str, kind: str, listener_fd: str, report_fd: str) -> int:
    configure_logging(name)
    listener = socket.socket(fileno=int(listener_fd))
    listener.set_inheritable(False)
    started = partial(os.write, int(report_fd), SERVING)
    try:
        if kind == "fetch":
            return _fetch(ServiceSettings())
        if kind == "proxy":
            return run_proxy(ProxySettings(), listener, started)
        role: Role = "prefill" if kind == "prefill" else "decode"
        return run_node(NodeSettings(), role, listener, started)
    except USER_ERRORS as error:
        os.write(int(report_fd), str(error).encode(errors="replace"))
        return USER_ERROR_STATUS


if __name__ == "__main__":
    sys.exit(_run_for_launcher(*sys.argv[1:]))
