"""A bare OpenAI-compatible server whose pace and faults a test can set."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.test_utils import TestServer


@dataclass
class Fake:
    url: str = ""
    delay: float = 0.0
    """Seconds before a request's first chunk."""
    per_chunk: int = 1
    token_ids: bool = True
    usage: bool = True
    fault: str | None = None
    """What happens to every second request: "status", "event", "cut" or "garbage"."""
    bodies: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    active: int = 0
    most_active: int = 0

    async def models(self, request):
        return web.json_response({"data": [{"id": "fake"}]})

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        self.headers.append(request.headers)
        fault = self.fault if len(self.bodies) % 2 == 0 else None
        if fault == "status":
            return web.Response(status=503, text="<script>no room</script>")
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        await asyncio.sleep(self.delay)
        self.active -= 1
        events = {
            "event": [*self._events(body)[:1], {"error": {"message": "node lost"}}],
            "cut": self._events(body)[:1],
            "garbage": [[1]],
        }.get(fault, self._events(body))
        text = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
        return web.Response(text=f": waiting\n\n{text}data: [DONE]\n\n")

    def _events(self, body):
        ids, events = list(range(body["max_tokens"])), []
        for start in ids[:: self.per_chunk]:
            own = ids[start : start + self.per_chunk]
            text = "".join(f" t{token}" for token in own)
            choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
            choice["token_ids"] = own if self.token_ids else None
            choice["finish_reason"] = "length" if own[-1] == ids[-1] else None
            events.append({"choices": [choice]})
        usage = {
            "prompt_tokens": len(body.get("prompt") or body["messages"]),
            "completion_tokens": len(ids),
            "prompt_tokens_details": {"cached_tokens": 2},
        }
        return [*events, {"choices": [], "usage": usage}] if self.usage else events


@asynccontextmanager
async def fake_openai(**options):
    fake, app = Fake(**options), web.Application()
    app.router.add_get("/v1/models", fake.models)
    app.router.add_post("/v1/completions", fake.complete)
    app.router.add_post("/v1/chat/completions", fake.complete)
    async with TestServer(app) as server:
        fake.url = str(server.make_url(""))
        yield fake
