"""The OpenAPI description of the routes that msgspec decodes, which FastAPI cannot see into."""

from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import FastAPI

from api.failures import ErrorBody

_REFERENCE = "#/components/schemas/{name}"


@dataclass(frozen=True)
class Operation:
    path: str
    summary: str
    request: Any
    response: Any
    event: Any = None
    """The data of each server-sent event, for a route that can stream."""
    example: dict[str, Any] | None = None


def describe(app: FastAPI, operations: list[Operation], secured: bool) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        if operations[0].path not in document["paths"]:
            _add(document, operations, secured)
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add(document: dict[str, Any], operations: list[Operation], secured: bool) -> None:
    used = (type for o in operations for type in (o.request, o.response, o.event) if type)
    types = list(dict.fromkeys([ErrorBody, *used]))
    references, schemas = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schema_of = dict(zip(types, references, strict=True))
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas)

    def content(type: Any, **more: Any) -> dict[str, Any]:
        return {"application/json": {"schema": schema_of[type], **more}}

    paths: dict[str, Any] = {}
    for operation in operations:
        answers = content(operation.response)
        if operation.event:
            data = {"type": "string", "contentSchema": schema_of[operation.event]}
            answers["text/event-stream"] = {"schema": {"properties": {"data": data}}}
        described: dict[str, Any] = {
            "summary": operation.summary,
            "tags": ["Clients"],
            "responses": {
                "200": {"description": "The answer.", "content": answers},
                "default": {"description": "An error.", "content": content(ErrorBody)},
            },
        }
        if operation.request:
            body = content(operation.request, example=operation.example)
            described["requestBody"] = {"required": True, "content": body}
        if "{model}" in operation.path:
            parameter = {"name": "model", "in": "path", "required": True}
            described["parameters"] = [parameter | {"schema": {"type": "string"}}]
        paths[operation.path] = {"post" if operation.request else "get": described}
    document["paths"] = paths | document["paths"]
    if secured:
        components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}]
