"""The whole proxy on the test's event loop, with real sockets and stand-in nodes."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import httpx

from api.model.files import ModelFiles
from benchmarks.stand_in import node_info
from proxy.main import Proxy
from proxy.settings import ProxySettings
from tests.support.checkpoints import tiny_model
from tests.support.stand_in import StandIn

PROMPT = [5, 6, 7, 8]
SECRET = "only-for-this-test"


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Front:
    def __init__(self, model=None, port=0, **options):
        self.model = str(model or tiny_model(max_position_embeddings=65536))
        self.secret = options.pop("cluster_secret", SECRET)
        settings = ProxySettings(model=self.model, cluster_secret=self.secret, **options)
        self.files = ModelFiles.load(settings)
        listener = socket.create_server(("127.0.0.1", port))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.proxy = Proxy(settings, self.files, listener)
        self.dispatcher = self.proxy.catalog.own.versions[0].dispatcher
        self.serving = asyncio.create_task(self.proxy.serve())
        self.http = httpx.AsyncClient(base_url=self.url, trust_env=False, verify=False, timeout=60)
        self.links = {}

    def stand_in(self, name, step_seconds=0.0, **info):
        info = node_info(name, **{"tokenizer": self.files.digest} | info)
        return StandIn(info, name.partition("-")[0], step_seconds)

    async def join(self, name, step_seconds=0.0, **info):
        node = self.stand_in(name, step_seconds, **info)
        self.links[node] = asyncio.create_task(node.serve(self.url, self.secret))
        await until(lambda: node.received)
        return node

    def body(self, **fields):
        usual = {"prompt": PROMPT, "seed": 1, "max_tokens": 5, "return_token_ids": True}
        return {"model": self.model} | usual | fields

    async def complete(self, **fields):
        return await self.http.post("/v1/completions", json=self.body(**fields))

    async def events(self, **fields):
        body = self.body(stream=True, stream_options={"include_usage": True}, **fields)
        async with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])

    async def control(self, path, secret=SECRET, **body):
        headers = {"Authorization": f"Bearer {secret}"}
        return await self.http.post(f"/cluster/nodes/{path}", json=body, headers=headers)

    async def nodes(self):
        return {node["id"]: node for node in (await self.http.get("/cluster")).json()["nodes"]}


@asynccontextmanager
async def proxy(**options):
    front = Front(**options)
    try:
        yield front
    finally:
        await front.http.aclose()
        front.proxy.stop()
        await front.serving
        for link in front.links.values():
            link.cancel()
        await asyncio.gather(*front.links.values(), return_exceptions=True)
