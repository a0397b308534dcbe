"""Stand-in nodes: they speak the node protocol and compute nothing.

They show what a router itself costs and how it behaves. Each token is a hash of the request and
its position, so a stream that moves to another stand-in must come out the same. Each also answers
`/v1/completions` over HTTP, so that another router can be put in front of the same nodes.

    python -m benchmarks.stand_in MODEL PROXY_URL NODES STEP_SECONDS
"""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec
import uvloop
from pydantic import SecretStr
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from api.http.server import Server
from api.model.files import ModelFiles
from api.settings import ServiceSettings
from protocol import wire
from protocol.jobs import Account, Logprob, PromptTokens, Served, Token
from protocol.tls import cluster_tls, tls_url

TOKENS = range(68, 94)
"""In every vocabulary, and neither special nor part of a character in those that we use."""
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(wire.ToNode).decode


def _token(key: int, position: int) -> int:
    return TOKENS[hash((key, position)) % len(TOKENS)]


def node_info(node_id: str, tokenizer: str = "", **overrides: Any) -> wire.NodeInfo:
    fields: dict[str, Any] = {
        "id": node_id,
        "incarnation": secrets.token_hex(8),
        "url": f"http://{node_id}.invalid",
        "pid": os.getpid(),
        "model": "stand-in",
        "tokenizer": tokenizer,
        "layout": {"block_size": 16, "kv_dtype": "bfloat16"},
        "max_model_len": 2**20,
        "max_num_seqs": 2048,
        "max_num_batched_tokens": 512,
        "kv_blocks": 2**20,
        "kernels": "stand-in",
    }
    return wire.NodeInfo(**fields | overrides)


class RefusedError(Exception):
    """The proxy turned the node away."""


@dataclass(slots=True)
class _Sequence:
    key: int
    position: int
    limit: int
    logprobs: bool


class StandIn:
    """One node with one link. Each step gives every running choice a token."""

    def __init__(self, info: wire.NodeInfo, role: wire.Role, step_seconds: float = 0.0) -> None:
        self.info = info
        self.status = wire.NodeStatus(role=role, kv_blocks_free=info.kv_blocks)
        self.step_seconds = step_seconds
        self.running: dict[tuple[str, int], _Sequence] = {}
        self._frame = wire.Frame()
        self._woken = asyncio.Event()

    async def serve(
        self, proxy: str, secret: str | None = None, protocol: int = wire.PROTOCOL_VERSION
    ) -> None:
        """Join a proxy, and serve until the link closes or the node has drained."""
        async with connect(
            tls_url(proxy).replace("http", "ws", 1) + wire.LINK_PATH,
            **cluster_tls(SecretStr(secret) if secret else None).dialling,
            max_size=wire.MAX_MESSAGE_BYTES,
            compression=None,
            ping_interval=None,
            proxy=None,
        ) as link:
            await link.send(_encode(wire.Join(protocol, self.info, self.status)))
            tasks = [
                asyncio.create_task(run(link)) for run in (self._read, self._steps, self._beats)
            ]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                with contextlib.suppress(WebSocketException):
                    await asyncio.gather(*done)
            finally:
                self.running.clear()
                for task in tasks:
                    task.cancel()

    async def _read(self, link: ClientConnection) -> None:
        while True:
            message = _decode(await link.recv(decode=False))
            if not isinstance(message, wire.Beat):
                await self._obey(message)
                self._woken.set()

    async def _obey(self, message: wire.ToNode) -> None:
        match message:
            case wire.Refused(reason):
                raise RefusedError(reason)
            case wire.Submit(job):
                self._frame.served.append((job.id, self._served(message)))
                sampling = job.sampling
                for choice in job.choices:
                    key = hash((*job.prompt, sampling.seed, choice.index))
                    self.running[job.id, choice.index] = _Sequence(
                        key, len(choice.output), sampling.max_tokens, sampling.logprobs is not None
                    )
            case wire.Abort(job_id, index):
                for name in [n for n in self.running if n[0] == job_id and index in (None, n[1])]:
                    del self.running[name]

    def _served(self, message: wire.Submit) -> Served:
        account = Account(decode_node=self.info.id)
        account.prompt_tokens = PromptTokens(computed=len(message.job.prompt))
        return Served(account=account)

    async def _steps(self, link: ClientConnection) -> None:
        loop = asyncio.get_running_loop()
        while self.running or not self.status.draining or self._frame.status:
            if not self.running:
                await self._woken.wait()
            due = loop.time() + self.step_seconds
            await link.send(_encode(await self._step()))
            if self.running:
                await asyncio.sleep(max(0.0, due - loop.time()))

    async def _step(self) -> wire.Frame:
        self._woken.clear()
        frame, self._frame = self._frame, wire.Frame()
        for (job, choice), sequence in list(self.running.items()):
            token = Token(choice, _token(sequence.key, sequence.position))
            sequence.position += 1
            if sequence.logprobs:
                token.logprob = Logprob(-1.0, [])
            if sequence.position >= sequence.limit:
                token.finish = "length"
                del self.running[job, choice]
            frame.tokens.append((job, token))
        return frame

    async def _beats(self, link: ClientConnection) -> None:
        while True:
            await asyncio.sleep(wire.BEAT_SECONDS)
            await link.send(_encode(await self._beat()))

    async def _beat(self) -> wire.Frame:
        count = len(self.running)
        self.status = msgspec.structs.replace(self.status, running=count, kv_blocks_in_use=count)
        return wire.Frame(status=self.status)


def http_app(model: str, step_seconds: float) -> Starlette:
    """Completions at the same speed, streamed with one event for each token."""

    def body_of(text: str, finish: str | None, **more: Any) -> dict[str, Any]:
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish}
        head = {"id": "cmpl-0", "object": "text_completion", "created": 0, "model": model}
        return {**head, "choices": [choice], **more}

    def event(body: dict[str, Any]) -> bytes:
        return b"data: " + msgspec.json.encode(body) + b"\n\n"

    async def events(count: int, usage: dict[str, int]) -> AsyncIterator[bytes]:
        middle = event(body_of("a", None))
        for _ in range(count - 1):
            yield middle
            await asyncio.sleep(step_seconds)
        yield event(body_of("a", "length", usage=usage)) + b"data: [DONE]\n\n"

    async def completions(request: Request) -> Response:
        body = msgspec.json.decode(await request.body())
        count, prompt = body.get("max_tokens") or 16, len(body["prompt"])
        usage = {"prompt_tokens": prompt, "completion_tokens": count}
        usage["total_tokens"] = prompt + count
        return StreamingResponse(events(count, usage), media_type="text/event-stream")

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [{"id": model, "object": "model"}]})

    return Starlette(
        routes=[
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/models", models),
            Route("/health", Response()),
        ]
    )


async def _stay_joined(node: StandIn, proxy: str, secret: str | None) -> None:
    while True:
        with contextlib.suppress(OSError, WebSocketException):
            await node.serve(proxy, secret)
        await asyncio.sleep(0.2)


async def main(model: str, proxy: str, nodes: int, step_seconds: float) -> None:
    """Prints each node's URL as a line of JSON."""
    settings = ServiceSettings(model=model)
    digest = ModelFiles.load(settings).digest
    secret = settings.cluster_secret.get_secret_value() if settings.cluster_secret else None
    async with asyncio.TaskGroup() as group:
        for number in range(nodes):
            listener = socket.create_server(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            node = StandIn(node_info(f"decode-{number}", digest, url=url), "decode", step_seconds)
            group.create_task(Server(http_app(model, step_seconds), listener).serve())
            group.create_task(_stay_joined(node, proxy, secret))
            print(json.dumps(url), flush=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])))
