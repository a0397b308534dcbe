"""The proxy's routes beside OpenAI's: health, metrics, the fleet, and changes to it."""

import asyncio
from collections import Counter
from itertools import islice
from time import monotonic
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

import msgspec
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from api.cache_reset import reset_route
from api.http.auth import require_operator
from api.tenants.directory import Tenants
from api.tenants.guard import require_client
from protocol.errors import ApiError, Failure, bad_request
from protocol.wire import LINK_PATH, NodeStatus, Role, Switch
from proxy.backend import ClusterBackend
from proxy.dashboard.routes import dashboard_routes
from proxy.fleet.cache_reset import reset_caches
from proxy.fleet.member import Member, State
from proxy.fleet.probes import Probes
from proxy.fleet.registry import Fleet
from proxy.node_links import NodeLinks
from proxy.settings import ProxySettings

MAX_CONTROL_BYTES = 4096
ROLE_CHANGES_LISTED = 20


NodeId = Annotated[str, Path(description="A node's id, as /cluster lists it.")]


class RoleChange(msgspec.Struct):
    role: Annotated[Role, msgspec.Meta(description="The role that the node is to have.")]


# The route reads its body itself, to bound it, so FastAPI must be told what it holds.
_ROLE_SCHEMA = msgspec.json.schema(RoleChange)["$defs"]["RoleChange"]
_ROLE_BODY = {"required": True, "content": {"application/json": {"schema": _ROLE_SCHEMA}}}


def cluster_routes(
    settings: ProxySettings, backend: ClusterBackend, tenants: Tenants, *, chat: bool
) -> APIRouter:
    """`chat` tells the dashboard whether the model has a chat template."""
    routes = APIRouter(tags=["cluster"])
    dispatcher = backend.dispatcher
    fleet, metrics = dispatcher.fleet, dispatcher.metrics
    reader = require_client(tenants, settings.cluster_secret) if settings.needs_key else None
    readers = [Depends(reader)] if reader else []
    operators = [Depends(require_operator(settings))]
    orders = backend.orders
    probes = Probes(orders, through_store=settings.transfer == "store")
    routes.add_api_websocket_route(LINK_PATH, NodeLinks(settings, dispatcher, orders).serve)

    @routes.get("/health", responses={503: {"description": "No request can be served."}})
    async def health() -> JSONResponse:
        """200 once requests can be served."""
        body = _health(backend)
        return JSONResponse(body, 200 if body["status"] == "ok" else 503)

    @routes.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """The proxy's metrics, in Prometheus's format."""
        counts = Counter((node["role"], node["state"]) for node in _nodes(fleet))
        for role in get_args(Role):
            for state in get_args(State):
                metrics.nodes.labels(role, state).set(counts[role, state])
        metrics.active.set(sum(not tracked.ended for tracked in dispatcher.jobs))
        metrics.queued.set(len(dispatcher.queue))
        metrics.queued_tokens.set(dispatcher.queue.tokens)
        metrics.wanted_nodes.clear()  # An autoscaler changes nothing while its metric is missing.
        for role, size in dispatcher.pools.wanted().items():
            metrics.wanted_nodes.labels(role).set(size)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/cluster", dependencies=readers)
    async def cluster() -> JSONResponse:
        """Every node, with figures that are under a second old."""
        return JSONResponse(_cluster(settings, backend))

    @routes.get("/cluster/targets", dependencies=readers)
    async def targets() -> JSONResponse:
        """The nodes that have a link, for Prometheus's HTTP service discovery."""
        return JSONResponse([_target(member) for member in fleet.members.values() if member.linked])

    @routes.post("/cluster/nodes/{node_id}/drain", dependencies=operators, status_code=202)
    async def drain(node_id: NodeId) -> JSONResponse:
        """Move a node's streams away. It ends when it has none left."""
        member = _linked(fleet, node_id)
        dispatcher.drain(member, monotonic())
        return JSONResponse(_describe(fleet, member), 202)

    @routes.post(
        "/cluster/nodes/{node_id}/role",
        dependencies=operators,
        openapi_extra={"requestBody": _ROLE_BODY},
    )
    async def switch(node_id: NodeId, request: Request) -> JSONResponse:
        """Give a node the role in `{"role": "prefill" | "decode"}`, and wait until it has it.

        From then on the load no longer switches this node.
        """
        role = await _requested_role(request)
        member = _linked(fleet, node_id)
        member.link.send(Switch(role))
        deadline = monotonic() + settings.peer_timeout
        while member.status.role != role:
            if monotonic() > deadline:
                message = f"{member.id} has not confirmed its new role."
                raise ApiError(Failure(504, message, "node_silent"))
            await asyncio.sleep(0.02)
        return JSONResponse(_describe(fleet, member))

    @routes.post("/cluster/nodes/{node_id}/probe", dependencies=operators)
    async def probe(
        node_id: NodeId,
        sender: Annotated[str, Query(description="The id of the node that sends.")] = "",
    ) -> JSONResponse:
        """Have the node `sender` move random blocks to this one, as a hand-off moves KV."""
        if not sender:
            raise bad_request("Name the node that sends, as ?sender=ID.", "sender")
        probed = await probes.run(_linked(fleet, sender), _linked(fleet, node_id))
        return JSONResponse(msgspec.to_builtins(probed))

    async def reset(with_tiers: bool) -> dict[str, str | None]:
        outcomes = await reset_caches(fleet, orders, with_tiers)
        for member, trouble in outcomes.items():
            if not (trouble or member.info.reports_holdings):  # Others report what they dropped.
                dispatcher.router.prefixes.forget(member)
        return {member.id: trouble for member, trouble in outcomes.items()}

    def overview() -> dict[str, Any]:
        return {"health": _health(backend), "chat": chat} | _cluster(settings, backend)

    routes.include_router(reset_route(settings, reset))
    routes.include_router(dashboard_routes(backend.history, overview, reader))
    return routes


def _health(backend: ClusterBackend) -> dict[str, str]:
    fleet = backend.dispatcher.fleet
    if backend.draining:
        return {"status": "draining", "reason": "the proxy is shutting down"}
    if fleet.awaited:
        return {"status": "starting", "reason": f"waiting for {', '.join(fleet.awaited)}"}
    if not fleet.ready:
        return {"status": "unavailable", "reason": "no node is ready"}
    return {"status": "ok"}


def _cluster(settings: ProxySettings, backend: ClusterBackend) -> dict[str, Any]:
    dispatcher = backend.dispatcher
    return {
        "model": settings.model,
        "transfer": settings.transfer,
        "disaggregate": settings.disaggregate,
        "ttft_target": settings.ttft_target,
        "itl_target": settings.itl_target,
        "routing_policy": settings.routing_policy,
        "queued_requests": len(dispatcher.queue),
        "wanted_nodes": dispatcher.pools.wanted() or None,
        "why_roles_stay": dispatcher.pools.why_roles_stay(),
        "role_changes": _role_changes(dispatcher.fleet),
        "nodes": _nodes(dispatcher.fleet),
    }


def _role_changes(fleet: Fleet) -> list[dict[str, Any]]:
    now = monotonic()
    return [
        {"node": node, "role": role, "reason": reason, "seconds_ago": now - at}
        for at, node, role, reason in islice(reversed(fleet.role_changes), ROLE_CHANGES_LISTED)
    ]


async def _requested_role(request: Request) -> Role:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_CONTROL_BYTES:
            raise ApiError(Failure(413, f"The body is over {MAX_CONTROL_BYTES} bytes."))
    try:
        return msgspec.json.decode(body, type=RoleChange).role
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        message = f'The body must be {{"role": "prefill"}} or {{"role": "decode"}}: {error}'
        raise bad_request(message, "role") from error


def _linked(fleet: Fleet, node_id: str) -> Member:
    member = fleet.members.get(node_id)
    if member is None:
        raise ApiError(Failure(404, f"No node named {node_id!r} has joined.", "node_not_found"))
    if not member.linked:
        raise ApiError(Failure(409, f"{node_id} is down: its link closed.", "node_down"))
    return member


def _nodes(fleet: Fleet) -> list[dict[str, Any]]:
    nodes = [_describe(fleet, member) for member in fleet.members.values()]
    for name in fleet.awaited:
        if name not in fleet.members:
            # Until it joins, only its name says what it will be.
            role: Role = "prefill" if name.startswith("prefill") else "decode"
            entry = {"id": name, "url": None, "pid": None, "state": "starting"}
            nodes.append(entry | _figures(NodeStatus(role=role)))
    return sorted(nodes, key=lambda node: (node["role"] == "decode", node["id"]))


def _describe(fleet: Fleet, member: Member) -> dict[str, Any]:
    info, trouble = member.info, fleet.trouble(member)
    # The last figures of a node that no longer reports would look current.
    reporting = trouble is None or trouble == member.status.unhealthy
    return {
        "id": member.id,
        "url": info.url,
        "pid": info.pid,
        "state": member.state,
        "reason": trouble,
        **_figures(member.status if reporting else NodeStatus(role=member.status.role)),
        "kv_blocks": info.kv_blocks,
        "block_size": member.block_size,
        "max_model_len": info.max_model_len,
        "max_num_seqs": info.max_num_seqs,
        "kernels": info.kernels,
        "tensor_parallel_size": info.tensor_parallel_size,
        "tiers": info.tiers,
        "answers_probes": info.answers_probes,
        "incarnation": info.incarnation,
    }


def _target(member: Member) -> dict[str, Any]:
    url = urlsplit(member.info.url)
    place = {"__scheme__": url.scheme, "__metrics_path__": f"{url.path}/metrics"}
    labels = {"instance": member.id, "pool": member.status.role}
    return {"targets": [url.netloc], "labels": place | labels}


def _figures(status: NodeStatus) -> dict[str, Any]:
    figures = msgspec.structs.asdict(status)
    del figures["draining"], figures["unhealthy"], figures["schedule"]
    return figures
