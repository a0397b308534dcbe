"""Tells a service that hangs from one that is only busy, starting or ending."""

import asyncio
from contextlib import suppress

import httpx

PROBES = 6
"""Failed probes in a row that make up the patience. They are counted rather than timed, so that a
stall of the whole machine blames no service."""


async def until_hung(http: httpx.AsyncClient, url: str, is_node: bool, patience: float) -> str:
    """Returns once the service has been silent, or a node unhealthy, for `patience` seconds."""
    interval, failures = patience / PROBES, 0
    # Its socket listens before it starts, so this waits for as long as loading the model takes.
    with suppress(httpx.HTTPError):
        await http.get(url, timeout=None)
    while True:
        trouble, _ = await asyncio.gather(
            _probe(http, url, is_node, interval), asyncio.sleep(interval)
        )
        failures = failures + 1 if trouble else 0
        if failures == PROBES:
            return f"{trouble} for {patience:g} s"


async def _probe(http: httpx.AsyncClient, url: str, is_node: bool, seconds: float) -> str | None:
    try:
        answer = await http.get(url, timeout=seconds)
    except httpx.TimeoutException:
        return "did not answer"
    except httpx.HTTPError:
        return None  # it has closed its socket, on its way out
    # A proxy's health is red for the lack of nodes, which a restart would not mend.
    if is_node and answer.status_code == 503 and (status := answer.json()["status"]) != "draining":
        return f"was unhealthy ({status})"
    return None
