"""A node's HTTP app: the OpenAI routes, its health and metrics, and the link for its peers."""

from typing import Annotated

from fastapi import FastAPI, Query, Response, WebSocket
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from api.app import create_app
from api.cache_reset import reset_route
from api.model.files import ModelFiles
from api.models import OneModel
from engine.ranks.commands import GetTierStats
from node.backend import LocalBackend
from node.cache_reset import reset_cache
from node.metrics import Scrape
from node.service import Node
from node.vllm_metrics import VllmScrape
from protocol.link import Accepted
from protocol.peers import PEER_PATH
from transfer.probe import PROBE_PATH


def create_node_app(node: Node, files: ModelFiles) -> FastAPI:
    core, backend = node.core, LocalBackend(node)
    model = OneModel(core.settings, files, backend, on_node=True)
    app = create_app(core.settings, model, on_node=True, on_refused=node.decode.decline)

    @app.get("/health")
    async def health(
        joined: Annotated[bool, Query(description="Also require a link to a proxy.")] = False,
    ) -> Response:
        """200 while the node takes work and its work gets on; otherwise 503, with the reason."""
        status = node.status()
        trouble = "draining" if status.draining else status.unhealthy
        if joined and core.settings.proxy and not node.standing.is_joined:
            trouble = trouble or "it has joined no proxy"
        body = {"status": trouble or "ok", "id": core.info.id, "role": status.role}
        return JSONResponse(body, 503 if trouble else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics."""
        tiers = [result.tiers for result in await core.engine.io.ask(GetTierStats())]
        load, layout = core.engine.occupancy(), core.engine.layout
        scrapes = (
            Scrape(core.metrics, node.status(), load.evicted_blocks, tiers),
            VllmScrape(core.settings.model_names[0], load, layout.block_size, len(layout.groups)),
        )
        return Response(b"".join(map(generate_latest, scrapes)), media_type=CONTENT_TYPE_LATEST)

    async def reset(with_tiers: bool) -> dict[str, str | None]:
        return {core.info.id: await reset_cache(core, with_tiers)}

    app.include_router(reset_route(core.settings, reset))

    # Only members of the cluster get past `StrangerGuard` with a WebSocket.
    @app.websocket(PEER_PATH)
    async def peer(websocket: WebSocket) -> None:
        await websocket.accept()
        await node.prefill.serve_peer(Accepted(websocket))

    @app.websocket(PROBE_PATH)
    async def probe(websocket: WebSocket) -> None:
        await websocket.accept()
        await node.prefill.serve_probe(Accepted(websocket))

    return app
