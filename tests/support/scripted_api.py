"""The OpenAI layer on a real server, over a back end that plays a script."""

import asyncio
import contextlib
import functools
import math
import socket
import threading
import time

import httpx
import openai
import uvloop

from api.app import create_app
from api.http.https import https_context
from api.http.server import Server
from api.model.files import ModelFiles
from api.models import OneModel
from api.settings import ServiceSettings
from api.stored.memory import MemoryStore
from protocol.jobs import Account, Logprob, PromptTokens, Seconds, Served, Token

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello"}]
HANG = object()
"""In a script: nothing more comes."""


@functools.cache
def smollm_files():
    return ModelFiles.load(ServiceSettings(model=MODEL))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def logprob(token, alternatives):
    if alternatives is None:
        return None
    return Logprob(-0.5, [(token + i, -0.5 - i) for i in range(alternatives)])


class ScriptedStream:
    def __init__(self, job, script, batch_size, is_paused):
        self.job, self.script, self.batch_size = job, script, batch_size
        self.is_paused = is_paused
        self.stopped, self.closed = [], False
        wanted = job.sampling.prompt_logprobs
        self.served = Served(
            account=Account(
                prefill_node="prefill-0",
                decode_node="decode-0",
                transport="nixl",
                prompt_tokens=PromptTokens(pushed=len(job.prompt) - 1, computed=1),
                seconds=Seconds(first_token=len(job.prompt)),
            ),
            cached_tokens=1,
            prompt_logprobs=None
            if wanted is None
            else [logprob(t, wanted) for t in job.prompt[1:]],
            kv_transfer_params={"do_remote_prefill": True},
        )

    async def __aiter__(self):
        sampling, batch = self.job.sampling, []
        resumed = len(self.job.choices[0].output)
        for count, step in enumerate(self.script[resumed:], resumed + 1):
            while self.is_paused(count):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            if not isinstance(step, int):
                if batch:
                    yield batch
                if step is HANG:
                    await asyncio.Event().wait()
                raise step
            finish = "length" if count == sampling.max_tokens else None
            finish = "stop" if step in sampling.stop_token_ids else finish
            batch += [
                Token(choice.index, step, finish, logprob(step, sampling.logprobs))
                for choice in self.job.choices
            ]
            if finish or count % self.batch_size == 0:
                yield batch
                batch = []
                await asyncio.sleep(0)
            if finish:
                return

    def stop(self, choice):
        self.stopped.append(choice)

    def close(self):
        self.closed = True


class ScriptedBackend:
    max_model_len = None

    def __init__(self, files):
        self.files = files
        self.released = []
        self.reset()

    def reset(self):
        self.streams, self.refusal, self.max_model_len = [], None, None
        self.pause_after = math.inf
        """Streams wait after this many tokens, until it is raised."""
        self.say("Hello there, world!")

    def encode(self, text):
        return self.files.tokenizer.encode(text, add_special_tokens=False).ids

    def say(self, text, then=None, batch_size=1):
        """Every choice gets this text, and then the end token, an exception or HANG."""
        self.script = [*self.encode(text), then or self.files.end_tokens[0]]
        self.batch_size = batch_size

    @property
    def job(self):
        return self.streams[-1].job

    @property
    def prompt(self):
        return self.files.tokenizer.decode(self.job.prompt, skip_special_tokens=False)

    def _is_paused(self, count):
        return count > self.pause_after

    async def start(self, job):
        if self.refusal:
            raise self.refusal
        self.streams.append(ScriptedStream(job, self.script, self.batch_size, self._is_paused))
        return self.streams[-1]


class Api:
    def __init__(self, app, backend, server, loop, port):
        self.app, self.backend, self.server, self.loop, self.port = app, backend, server, loop, port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=30, trust_env=False, verify=False)
        # With its own HTTP client, openai would read all of the system's certificates each time.
        plain = openai.DefaultHttpxClient(verify=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=plain
        )

    def chat(self, **options):
        return self.client.chat.completions.create(**{"model": MODEL, "messages": HELLO} | options)

    def complete(self, **options):
        return self.client.completions.create(**{"model": MODEL, "prompt": "Say it"} | options)


@contextlib.contextmanager
def scripted_api(files=None, *, on_node=False, stall_seconds=60, store=None, **options):
    files = files or smollm_files()
    backend = ScriptedBackend(files)
    settings = ServiceSettings(model=MODEL, **options)
    store = None if on_node else store or MemoryStore(2**26, 3600)
    released = backend.released.append
    model = OneModel(settings, files, backend, on_node)
    app = create_app(settings, model, on_node=on_node, on_refused=released, store=store)
    listener = socket.create_server(("127.0.0.1", 0))
    server = Server(
        app, listener, settings.cluster_secret, https_context(settings), stall_seconds=stall_seconds
    )

    async def serve():
        async with app.state.responses.running() if store else contextlib.nullcontext():
            await server.serve()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        api = Api(app, backend, server, runner.get_loop(), listener.getsockname()[1])
        api.thread = threading.Thread(target=runner.run, args=[serve()])
        api.thread.start()
        try:
            with api.http, api.client:
                yield api
        finally:
            api.loop.call_soon_threadsafe(server.stop, 0)
            api.thread.join()
            app.state.sandbox.close()
