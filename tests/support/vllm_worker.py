"""A stand-in for a vLLM server with a NixlConnector, with the shapes that vLLM 0.32 sends.

Its model is `next_token`. A test breaks it by setting its attributes.
"""

import asyncio
import json
import socket

from aiohttp import web

MODEL = "some/model"


def next_token(context, seed=0):
    return 10 + hash((*context, seed)) % 200


def answer(prompt, count, seed=0):
    context = list(prompt)
    for _ in range(count):
        context.append(next_token(context, seed))
    return context[len(prompt) :]


def error(status, message):
    return {"error": {"message": message, "type": "Error", "param": None, "code": status}}


def logprobs(tokens, *, first_is_unknown):
    """The chosen token comes first, and is less likely than the one alternative."""
    values = [-token / 100 for token in tokens]
    top = [{f"token_id:{t}": v, "token_id:1": -0.01} for t, v in zip(tokens, values, strict=True)]
    if first_is_unknown:
        values[0] = top[0] = None
    return {
        "tokens": [f"token_id:{t}" for t in tokens],
        "token_logprobs": values,
        "top_logprobs": top,
    }


class MockVllm:
    def __init__(self, leases, model=MODEL, api_key=None):
        self.leases = leases
        """What the prefill workers hold, shared by all the workers of a test."""
        self.model = model
        self.api_key = api_key
        self.port = 0
        self.requests = []
        """(X-Request-Id, body)."""
        self.traceparent = None
        self.running = 0
        self.pulled = []
        self.has_connector = True
        self.refusal = None
        self.last_words = None
        """Bytes to end a stream with, in place of its third event."""
        self.pause_after = None
        """Tokens after which a stream waits for ever."""
        self.drift = 0
        self.resets = None
        """The query of each reset of its cache. None is a worker without that route."""
        self.thawed = asyncio.Event()
        self.thawed.set()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def name(self):
        return f"vllm-127.0.0.1:{self.port}"

    async def start(self):
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/reset_prefix_cache", self._reset)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        await web.SockSite(self._runner, listener).start()
        return self

    async def kill(self):
        await self._runner.cleanup()

    async def _reset(self, request):
        if self.resets is None:
            raise web.HTTPNotFound
        self.resets.append(request.query_string)
        return web.json_response({"success": not self.running})

    @web.middleware
    async def _guard(self, request, handler):
        await self.thawed.wait()
        guarded = self.api_key and request.path.startswith("/v1")
        if guarded and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    async def _health(self, request):
        return web.Response()

    async def _metrics(self, request):
        labels = f'engine="0",model_name="{self.model}"'
        return web.Response(
            text=f"# TYPE vllm:num_requests_running gauge\n"
            f"vllm:num_requests_running{{{labels}}} {self.running}.0\n"
            f"vllm:kv_cache_usage_perc{{{labels}}} {self.running / 10}\n"
            'vllm:cache_config_info{_block_size_resolved="True",block_size="128",engine="0",'
            'mamba_block_size="None",num_gpu_blocks="360"} 1.0\n'
        )

    async def _models(self, request):
        card = {"id": self.model, "root": self.model, "max_model_len": 2048}
        return web.json_response({"object": "list", "data": [card]})

    async def _complete(self, request):
        body = await request.json()
        self.requests.append((request.headers["X-Request-Id"], body))
        self.traceparent = request.headers.get("traceparent")
        params = body.get("kv_transfer_params") or {}
        held = self.leases.pop(params["remote_request_id"]) if "remote_host" in params else None
        if self.refusal:
            return web.json_response(error(*self.refusal), status=self.refusal[0])
        if params.get("do_remote_decode"):
            return self._prefill(request, body)
        if held is not None:
            assert held == body["prompt"], "vLLM would decode from another prompt's KV"
            self.pulled.append(held)
        self.running += 1
        try:
            return await self._stream(request, body)
        finally:
            self.running -= 1

    def _prefill(self, request, body):
        params = None
        if self.has_connector:
            lease = f"cmpl-{request.headers['X-Request-Id']}-0"
            self.leases[lease] = body["prompt"]
            params = {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_block_ids": [[1, 2]],
                "remote_engine_id": self.name,
                "remote_request_id": lease,
                "remote_host": "127.0.0.1",
                "remote_port": self.port,
                "tp_size": 1,
            }
        return web.json_response({"choices": [{"text": "x"}], "kv_transfer_params": params})

    async def _stream(self, request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(event):
            data = f"data: {json.dumps(event)}\n\n".encode()
            await response.write(data[:9])
            await response.write(data[9:])

        seed = self.drift + (body["seed"] if body["temperature"] else 0)
        tokens = answer(body["prompt"], body["max_tokens"], seed)
        stop = next((i + 1 for i, t in enumerate(tokens) if t in body["stop_token_ids"]), None)
        tokens = tokens[:stop]
        for at in range(0, len(tokens), 2):  # vLLM merges tokens that its server was late for
            if at == self.pause_after:
                await asyncio.Event().wait()
            if at == 4 and self.last_words is not None:
                await response.write(self.last_words)
                return response
            delta = {"index": 0, "text": "", "token_ids": tokens[at : at + 2]}
            if at + 2 >= len(tokens):
                delta["finish_reason"] = "stop" if stop else "length"
            if "logprobs" in body:
                echoes = body["echo"] and not body["return_token_ids"]  # as in vLLM 0.36
                echoed = body["prompt"] if echoes and at == 0 else []
                scored = echoed + delta["token_ids"]
                delta["logprobs"] = logprobs(scored, first_is_unknown=bool(echoed))
            if not body["return_token_ids"]:
                delta["token_ids"] = None
            await send({"choices": [delta]})
            await asyncio.sleep(0)
        await send({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 2}}})
        await response.write(b"data: [DONE]\n\n")
        return response
