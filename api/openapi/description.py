"""The OpenAPI description of the routes that msgspec decodes, which FastAPI cannot see into."""

from typing import Any

import msgspec
from fastapi import FastAPI

from api.endpoints.routes import POSTS
from api.http.failures import AnthropicErrorBody, ErrorBody, speaks_anthropic
from api.openapi.field_descriptions import DESCRIPTIONS

_REFERENCE = "#/components/schemas/{name}"


def describe(app: FastAPI, gets: dict[str, tuple[str, type]], secured: bool) -> None:
    """`gets` has the summary and the response type of each GET route that msgspec encodes."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        if not POSTS.keys() <= document["paths"].keys():
            _add(document, gets, secured)
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add(document: dict[str, Any], gets: dict[str, tuple[str, type]], secured: bool) -> None:
    used = (type for e in POSTS.values() for type in (e.request, e.response, e.event) if type)
    errors = (ErrorBody, AnthropicErrorBody)
    types = list(dict.fromkeys([*errors, *used, *(type for _, type in gets.values())]))
    references, schemas = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schema_of = dict(zip(types, references, strict=True))
    _, of_requests = msgspec.json.schema_components([e.request for e in POSTS.values()])
    for name in of_requests:
        _describe_fields(name, schemas[name])
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas)

    def content(type: Any, **more: Any) -> dict[str, Any]:
        return {"application/json": {"schema": schema_of[type], **more}}

    error = {"description": "An error.", "content": content(ErrorBody)}
    # FastAPI lists its own 422 for the other routes, but their errors have OpenAI's shape too.
    for path in document["paths"].values():
        for route in path.values():
            route["responses"].pop("422", None)
            route["responses"]["default"] = error
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)

    def operation(summary: str, answers: dict[str, Any], **more: Any) -> dict[str, Any]:
        responses = {"200": {"description": "The answer.", "content": answers}, "default": error}
        return {"summary": summary, "tags": ["Clients"], "responses": responses, **more}

    paths: dict[str, Any] = {}
    for path, endpoint in POSTS.items():
        answers = content(endpoint.response)
        if endpoint.event:
            data = {"type": "string", "contentSchema": schema_of[endpoint.event]}
            answers["text/event-stream"] = {"schema": {"properties": {"data": data}}}
        body = {"required": True, "content": content(endpoint.request, example=endpoint.example)}
        paths[path] = {"post": operation(endpoint.summary, answers, requestBody=body)}
        if speaks_anthropic(path):
            own = error | {"content": content(AnthropicErrorBody)}
            paths[path]["post"]["responses"]["default"] = own
    for path, (summary, type) in gets.items():
        paths[path] = {"get": operation(summary, content(type))}
        if "{model}" in path:
            parameter = {"name": "model", "in": "path", "required": True}
            parameter["description"] = "One of the names that /v1/models lists."
            paths[path]["get"]["parameters"] = [parameter | {"schema": {"type": "string"}}]
    document["paths"] = paths | document["paths"]
    # Where the API needs no key, the routes that change the cluster may still need its secret.
    bearer = {"type": "http", "scheme": "bearer", "description": "The API key or cluster secret."}
    header = {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same."}
    components["securitySchemes"] = {"bearer": bearer, "x-api-key": header}
    document["security"] = [*([] if secured else [{}]), {"bearer": []}, {"x-api-key": []}]


def _describe_fields(type_name: str, schema: dict[str, Any]) -> None:
    fields, required = schema.get("properties", {}), schema.get("required", ())
    schema["properties"] = {name: fields[name] for name in required} | fields  # Required first.
    for name, field in fields.items():
        # msgspec puts the description of `Annotated[...] | None` on one branch of the union.
        own = [part.pop("description", None) for part in (field, *field.get("anyOf", ()))]
        listed = [DESCRIPTIONS.get(f"{type_name}.{name}"), DESCRIPTIONS.get(name)]
        if description := next(filter(None, own + listed), None):
            field["description"] = description
