"""The proxy's routes beside OpenAI's: health, metrics, the fleet, and changes to it."""

import asyncio
from time import monotonic
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from api.cache_reset import reset_route
from api.http.auth import require_operator
from api.tenants.directory import Tenants
from api.tenants.guard import require_client
from api.tenants.tenant import Tenant
from protocol.errors import ApiError, Failure, bad_request
from protocol.wire import LINK_PATH, Role, Switch
from proxy.control_body import documented, read_body
from proxy.dashboard.routes import dashboard_routes
from proxy.fleet.cache_reset import reset_caches
from proxy.fleet.member import Member
from proxy.fleet.probes import Probes
from proxy.models.catalog import Catalog
from proxy.models.joining import Joining
from proxy.models.rollouts import Rollouts
from proxy.models.version import Version
from proxy.node_links import NodeLinks
from proxy.overview import Overview, describe_node
from proxy.rollout_routes import rollout_routes
from proxy.settings import ProxySettings

NodeId = Annotated[str, Path(description="A node's id, as /cluster lists it.")]


class RoleChange(msgspec.Struct):
    role: Annotated[Role, msgspec.Meta(description="The role that the node is to have.")]


def cluster_routes(
    settings: ProxySettings, catalog: Catalog, joining: Joining, tenants: Tenants
) -> APIRouter:
    routes = APIRouter(tags=["cluster"])
    reader = require_client(tenants, settings.cluster_secret) if settings.needs_key else None
    operators = [Depends(require_operator(settings))]
    overview = Overview(settings, catalog, joining)
    probes = Probes(through_store=settings.transfer == "store")
    routes.add_api_websocket_route(LINK_PATH, NodeLinks(settings, catalog, joining).serve)

    async def viewer(request: Request) -> Tenant | None:
        return (await reader(request)).confined_to if reader else None

    @routes.get("/health", responses={503: {"description": "No request can be served."}})
    async def health() -> JSONResponse:
        """200 once requests can be served."""
        body = overview.health()
        return JSONResponse(body, 200 if body["status"] == "ok" else 503)

    @routes.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """The proxy's metrics, in Prometheus's format."""
        overview.set_gauges()
        return Response(generate_latest(catalog.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/cluster")
    async def cluster(request: Request) -> JSONResponse:
        """Every model and node, with figures that are under a second old."""
        return JSONResponse(overview.cluster(await viewer(request)))

    @routes.get("/cluster/targets")
    async def targets(request: Request) -> JSONResponse:
        """The nodes that have a link, for Prometheus's HTTP service discovery."""
        return JSONResponse(overview.scrape_targets(await viewer(request)))

    @routes.post("/cluster/nodes/{node_id}/drain", dependencies=operators, status_code=202)
    async def drain(node_id: NodeId) -> JSONResponse:
        """Move a node's streams away. It ends when it has none left."""
        version, member = _linked(catalog, node_id)
        version.dispatcher.drain(member, monotonic())
        return JSONResponse(describe_node(version, member), 202)

    @routes.post(
        "/cluster/nodes/{node_id}/role",
        dependencies=operators,
        openapi_extra=documented(RoleChange),
    )
    async def switch(node_id: NodeId, request: Request) -> JSONResponse:
        """Give a node the role in `{"role": "prefill" | "decode"}`, and wait until it has it.

        From then on the load no longer switches this node.
        """
        example = '{"role": "prefill"} or {"role": "decode"}'
        role = (await read_body(request, RoleChange, example, "role")).role
        version, member = _linked(catalog, node_id)
        member.link.send(Switch(role))
        deadline = monotonic() + settings.peer_timeout
        while member.status.role != role:
            if monotonic() > deadline:
                message = f"{member.id} has not confirmed its new role."
                raise ApiError(Failure(504, message, "node_silent"))
            await asyncio.sleep(0.02)
        return JSONResponse(describe_node(version, member))

    @routes.post("/cluster/nodes/{node_id}/probe", dependencies=operators)
    async def probe(
        node_id: NodeId,
        sender: Annotated[str, Query(description="The id of the node that sends.")] = "",
    ) -> JSONResponse:
        """Have the node `sender` move random blocks to this one, as a hand-off moves KV."""
        if not sender:
            raise bad_request("Name the node that sends, as ?sender=ID.", "sender")
        (version, source), (other, receiver) = _linked(catalog, sender), _linked(catalog, node_id)
        if version is not other:
            message = (
                f"{sender} and {node_id} have different versions, so no KV passes between them."
            )
            raise ApiError(Failure(409, message, "not_probed"))
        probed = await probes.run(version.backend.orders, source, receiver)
        return JSONResponse(msgspec.to_builtins(probed))

    async def reset(with_tiers: bool) -> dict[str, str | None]:
        outcomes = await asyncio.gather(*(_reset(v, with_tiers) for _, v in catalog.versions()))
        return {node: trouble for each in outcomes for node, trouble in each.items()}

    def dashboard(tenant: Tenant | None) -> dict[str, Any]:
        return {"health": overview.health()} | overview.cluster(tenant)

    routes.include_router(rollout_routes(Rollouts(settings, catalog, joining), overview, operators))
    routes.include_router(reset_route(settings, reset))
    routes.include_router(dashboard_routes(catalog.history, dashboard, reader))
    return routes


async def _reset(version: Version, with_tiers: bool) -> dict[str, str | None]:
    outcomes = await reset_caches(version.fleet, version.backend.orders, with_tiers)
    for member, trouble in outcomes.items():
        if not (trouble or member.info.reports_holdings):  # Others report what they dropped.
            version.dispatcher.router.prefixes.forget(member)
    return {member.id: trouble for member, trouble in outcomes.items()}


def _linked(catalog: Catalog, node_id: str) -> tuple[Version, Member]:
    if (found := catalog.find_node(node_id)) is None:
        raise ApiError(Failure(404, f"No node named {node_id!r} has joined.", "node_not_found"))
    if not found[1].linked:
        raise ApiError(Failure(409, f"{node_id} is down: its link closed.", "node_down"))
    return found
