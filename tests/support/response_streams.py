"""Reads the event streams of /v1/responses as JSON."""

import json

ROUTE = "/v1/responses"


def events(http, method="POST", path="", **how):
    """Closing the generator hangs up."""
    with http.stream(method, ROUTE + path, **how) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: "):
                yield json.loads(line[6:])


def begin(http, **fields):
    return events(http, json={"input": "Hi", "stream": True, "background": True} | fields)


def resume(http, id, after=-1):
    return events(http, "GET", f"/{id}", params={"stream": True, "starting_after": after})


def comparable(stream):
    """Without what two runs of one request differ in: its id, its time and its account."""
    own = stream[0]["response"]["id"].removeprefix("resp_")
    stream = json.loads(json.dumps(stream).replace(own, ""))
    for event in stream:
        for part in (event, event.get("response", {})):
            part.pop("kvrelay", None)
            part.pop("created_at", None)
    return stream
