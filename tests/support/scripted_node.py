"""A node that has the real links to its proxies and a real model's files, but no engine."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

from api.description import ModelDescription
from api.model.files import ModelFiles
from benchmarks.stand_in import node_info
from node.membership import stay_joined
from node.service import Node
from node.settings import NodeSettings
from node.standing import Standing
from protocol.jobs import Account, Served, Token
from protocol.wire import NodeStatus
from tests.support.front import SECRET


class _Job:
    def __init__(self, node, job, listener):
        self._task = asyncio.create_task(self._run(node, job, listener))
        self._task.add_done_callback(lambda _: node.jobs.discard(self))

    async def _run(self, node, job, listener):
        listener.on_served(job.id, Served(account=Account(decode_node=node.core.info.id)))
        last = job.sampling.max_tokens - 1
        for position in range(len(job.choices[0].output), last + 1):
            if position == last:
                await node.may_finish.wait()
            finish = "length" if position == last else None
            listener.on_token(job.id, Token(0, node.token, finish))

    def close(self):
        self._task.cancel()


class ScriptedNode:
    """Its weights are the one token that it always writes."""

    check = Node.check

    def __init__(self, id, model, token, name=None, **info):
        settings = NodeSettings(model=str(model), cluster_secret=SECRET, peer_timeout=30)
        files = ModelFiles.load(settings)
        description = ModelDescription.of(settings, files)
        info = node_info(
            id,
            files.digest,
            model=str(model),
            names=name.split(",") if name else [],
            description=description.digest,
            layout={"block_size": 16, "weights": token},
            **{"max_model_len": files.max_model_len} | info,
        )
        self.core = SimpleNamespace(
            settings=settings,
            info=info,
            description=description.encode(),
            vocab_size=files.vocab_size,
        )
        self.token, self.jobs, self.prompts = token, set(), []
        self.standing, self.draining = Standing(), asyncio.Event()
        self.may_finish = asyncio.Event()
        """While it is clear, answers wait before their last token."""
        self.may_finish.set()
        self._links = []

    def status(self):
        return NodeStatus(role="decode", draining=self.draining.is_set(), kv_blocks_free=2**20)

    def start(self, job, listener, handoff):
        self.prompts.append(job.prompt)
        self.jobs.add(running := _Job(self, job, listener))
        return running

    def dial(self, *fronts):
        self._links += [asyncio.create_task(stay_joined(self, front.url)) for front in fronts]

    async def kill(self):
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)


class ScriptedNodes(AsyncExitStack):
    def start(self, fronts, *arguments, **options):
        node = ScriptedNode(*arguments, **options)
        self.push_async_callback(node.kill)
        node.dial(*fronts)
        return node
