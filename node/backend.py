"""Backs a node's own OpenAI routes with its engine, so that other routers can front it."""

import asyncio
from collections.abc import AsyncIterator

from node.service import Node
from protocol.errors import ApiError, Failure
from protocol.jobs import Job, Served, Speculation, Token
from protocol.wire import FromPeer

MAX_WAITING = 4096


class LocalStream:
    """What it buffers for a slow reader is bounded by the job's `max_tokens`."""

    served: Served

    def __init__(self, node: Node, job: Job, source: FromPeer | None) -> None:
        self._node = node
        self._tokens: list[Token] = []
        self._failure: Failure | None = None
        self._news = asyncio.Event()
        handoff = node.decode.handoff(job, source) if source else None
        self._running = node.start(job, self, handoff, node.prefill.lease(job))

    def on_served(self, job: str, served: Served) -> None:
        self.served = served

    def on_drafts(self, job: str, counts: Speculation) -> None:
        self.served.account.speculation += counts

    def on_token(self, job: str, token: Token) -> None:
        self._tokens.append(token)
        self._news.set()

    def on_failure(self, job: str, failure: Failure) -> None:
        self._failure = failure
        self._news.set()

    async def __aiter__(self) -> AsyncIterator[list[Token]]:
        while True:
            if self._tokens:
                batch, self._tokens = self._tokens, []
                yield batch
            elif self._failure is not None:
                raise ApiError(self._failure)
            elif self._running not in self._node.jobs:
                return
            else:
                self._news.clear()
                await self._news.wait()

    def stop(self, choice: int) -> None:
        self._running.stop(choice)
        self._news.set()

    def close(self) -> None:
        self._running.close()
        self._news.set()


class LocalBackend:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.max_model_len = node.core.info.max_model_len

    async def start(self, job: Job) -> LocalStream:
        node, params = self._node, job.kv_transfer_params or {}
        source = node.decode.redeem(params)
        try:
            if node.core.engine.waiting >= MAX_WAITING:
                raise ApiError(Failure(429, "This node's queue is full.", "queue_full", None, 1.0))
            node.check(job)
        except ApiError:
            node.decode.decline(params)
            raise
        return LocalStream(node, job, source)
