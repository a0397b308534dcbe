"""POST /reset_prefix_cache, as vLLM has it. A node resets itself, and a proxy all of its nodes."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import JSONResponse

from api.http.auth import require_operator
from api.settings import ServiceSettings

logger = logging.getLogger(__name__)

Reset = Callable[[bool], Awaitable[Mapping[str, str | None]]]
"""Is told whether to empty the tiers too. Returns for each node what went wrong, or None."""

_EXTERNAL = Query(description="Also empty the host, disk and remote tiers.")
_RUNNING = Query(description="No effect: running requests go on, but nothing finds their KV.")


def reset_route(settings: ServiceSettings, reset: Reset) -> APIRouter:
    routes = APIRouter(tags=["cluster"], dependencies=[Depends(require_operator(settings))])

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache(
        reset_external: Annotated[bool, _EXTERNAL] = False,
        reset_running_requests: Annotated[bool, _RUNNING] = False,
    ) -> JSONResponse:
        """Forget the cached KV. `success` is false if a node could not, and `failures` says why."""
        outcomes = await reset(reset_external)
        failures = {node: trouble for node, trouble in outcomes.items() if trouble}
        for node, trouble in failures.items():
            logger.warning("The cache of %s was not reset: %s", node, trouble)
        done = [node for node in outcomes if node not in failures]
        return JSONResponse({"success": not failures, "nodes": done, "failures": failures})

    return routes
