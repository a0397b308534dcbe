"""The routes by which an operator changes which versions serve. Each returns the new `/cluster`."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Path, Request, params
from fastapi.responses import JSONResponse

from proxy.control_body import documented, read_body
from proxy.models.rollouts import Rollouts
from proxy.overview import Overview

VersionId = Annotated[str, Path(description="A version's id, as /cluster lists it.")]


class Shift(msgspec.Struct):
    share: Annotated[float, msgspec.Meta(ge=0, le=1, description="Of its model's new requests.")]


def rollout_routes(
    rollouts: Rollouts, overview: Overview, operators: list[params.Depends]
) -> APIRouter:
    routes = APIRouter(prefix="/cluster/versions/{version}", dependencies=operators)

    @routes.post("/allow")
    async def allow(version: VersionId) -> JSONResponse:
        """Let the nodes of a version that is refused join. It may be a new model's first."""
        rollouts.allow(version)
        return JSONResponse(overview.cluster())

    @routes.post("/shift", openapi_extra=documented(Shift))
    async def shift(version: VersionId, request: Request) -> JSONResponse:
        """Give a version the share in `{"share": 0.25}`. The model's others divide the rest."""
        body = await read_body(request, Shift, 'like {"share": 0.25}', "share")
        rollouts.shift(version, body.share)
        return JSONResponse(overview.cluster())

    @routes.post("/remove")
    async def remove(version: VersionId) -> JSONResponse:
        """Refuse a version's nodes, once its requests have ended. A model goes with its last."""
        rollouts.remove(version)
        return JSONResponse(overview.cluster())

    return routes
