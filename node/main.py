"""A node's life: start, serve, and end."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import NoReturn

import uvloop

from api.garbage import Collector
from api.http.https import https_context
from api.http.server import Server
from api.model.files import ModelFiles
from engine.errors import StartupError
from engine.ranks.commands import Flush
from engine.ranks.pipe import RankLost
from node.app import create_node_app
from node.host_plan import HostPlan
from node.hosts.follower import follow
from node.hosts.leader import Followers
from node.membership import proxy_urls, stay_joined
from node.roles import Roles
from node.service import Node
from node.settings import NodeSettings
from node.startup import name_of, start_node
from protocol.wire import BEAT_SECONDS, Role
from telemetry.tracing import flush_traces, start_tracing

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 10.0
_REPORT_SECONDS = 5.0


def run(
    settings: NodeSettings,
    role: Role,
    listener: socket.socket,
    roles: Roles,
    started: Callable[[], object],
) -> int:
    """Serve until drained, interrupted or broken, and then end the process."""
    loop = uvloop.new_event_loop()
    try:
        loop.run_until_complete(_serve(settings, role, listener, roles, started))
    except RankLost as error:
        raise StartupError(f"{error} while the node was starting.") from error
    finally:
        if settings.ranks > 1:
            # The first rank may still wait for a peer that is lost, and Python, having reported
            # the error, would wait for that thread before it ends.
            backstop = threading.Timer(_REPORT_SECONDS, os._exit, [2])
            backstop.daemon = True
            backstop.start()
    raise AssertionError("a node that has started ends the process itself")


async def _serve(
    settings: NodeSettings,
    role: Role,
    listener: socket.socket,
    roles: Roles,
    started: Callable[[], object],
) -> NoReturn:
    files = ModelFiles.load(settings)
    if settings.node_rank:
        plan = HostPlan(settings, files.max_model_len)
        await follow(plan, name_of(settings, role, listener), listener, started)
    followers = Followers(settings) if settings.nnodes > 1 else None
    node, ranks = await start_node(settings, role, listener, files, roles, followers)
    start_tracing(settings, role, node.core.info.id)
    app = create_node_app(node, files)
    server = Server(app, listener, settings.cluster_secret, https_context(settings))
    collector = Collector()

    def end(status: int) -> NoReturn:
        # Threads may be inside a kernel, a collective or NIXL, none of which can be interrupted.
        ranks.kill()
        flush_traces()
        logging.shutdown()
        os._exit(status)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, end, 128 + signal.SIGINT)
    loop.add_signal_handler(signal.SIGTERM, node.draining.set)
    started()
    duties = [
        _drain(node, server),
        ranks.while_whole(node.core.engine.run()),
        node.watch_progress(),
        collector.run(),
        *(stay_joined(node, url) for url in proxy_urls(settings.proxy)),
        *([followers.lead(node.draining)] if followers else []),
    ]
    tasks = [asyncio.create_task(duty) for duty in duties]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    error = done.pop().exception()
    if isinstance(error, RankLost):
        logger.critical("Ending this node: %s.", error)
    elif error is not None:
        logger.critical("Ending this node after a fault.", exc_info=error)
    end(0 if error is None else 1)


async def _drain(node: Node, server: Server) -> None:
    """Serve until told to drain, and then until the work in hand has moved away or ended."""
    serving = asyncio.create_task(server.serve())
    told = asyncio.create_task(node.draining.wait())
    await asyncio.wait([serving, told], return_when=asyncio.FIRST_COMPLETED)
    if serving.done():
        raise RuntimeError("the HTTP server ended") from serving.exception()
    logger.info("Draining.")
    # One quiet beat lets hand-offs that were already routed here arrive, and last frames leave.
    quiet, waited = 0.0, 0.0
    while quiet < BEAT_SECONDS and waited < node.core.settings.drain_timeout:
        await asyncio.sleep(0.1)
        waited += 0.1
        # Peers take a closed port for proof that this node writes no more.
        busy = node.jobs or node.prefill.busy
        quiet = 0.0 if busy else quiet + 0.1
    if node.jobs:
        logger.warning("Cutting off %d requests after --drain-timeout.", len(node.jobs))
    server.stop(1.0)
    await asyncio.wait([serving], timeout=3.0)
    # Bounded, since it waits behind the step under way, which may be why the node is being ended.
    await asyncio.wait([node.core.engine.io.start(Flush())], timeout=_FLUSH_SECONDS)
    logger.info("Drained.")
