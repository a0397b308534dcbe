from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Length, Model, Rounds
from benchmarks.errors import BenchError
from benchmarks.load.client import Client
from benchmarks.load.generator import new_prompt
from benchmarks.report.results import Repeats, Report

BLOCK = 16
DIRECTIONS = {"push": "write", "pull": "read"}
ALONE = "alone"
AGES = ("never sent before", "sent before")


async def added_seconds(
    client: Client, transfer: str, prompt: list[int] | str, tokens: int
) -> float:
    """What moving a prompt that only the prefill node has cached adds to the first token's time."""
    moved, again = [await client.must(prompt, 1) for _ in range(2)]
    arrived = moved.account["prompt_tokens"][f"{transfer}ed"]
    if arrived < tokens - 4 * BLOCK or (moved.cached_tokens or 0) < tokens - BLOCK:
        raise BenchError(f"That was no pure {transfer} of the prompt: {moved.account}")
    return moved.ttft - again.ttft


class HandOffs:
    """Times hand-offs in which nothing is computed.

    The prefill node's cache holds the last three prompts and the decode node's only one, so each
    request moves its whole prompt. The baseline is the same prompt sent again at once, which hits
    the decode node's cache.
    """

    def __init__(self, proxies: dict[str, servers.Server], tokens: int) -> None:
        self._proxies = proxies
        self._tokens = tokens
        self._previous: list[int] | str = []

    async def warm_up(self) -> int:
        """Touch every page. Returns the bytes of a hand-off."""
        for transfer in ("pull", "push"):
            before, self._previous = await self._received(), await self._new_prompt()
            await self._proxies[transfer].client.must(self._previous, 1)
        return await self._received() - before

    async def seconds(self, transfer: str) -> list[float]:
        """What a hand-off adds to the first token's time, for each of AGES."""
        prompts = await self._new_prompt(), self._previous
        self._previous = prompts[0]
        client = self._proxies[transfer].client
        return [await added_seconds(client, transfer, each, self._tokens) for each in prompts]

    async def _new_prompt(self) -> list[int] | str:
        """The prefill node computes it alone, and so has sent none of its blocks."""
        client = self._proxies[ALONE].client
        await client.must(prompt := new_prompt(client, self._tokens + 1), 1)
        return prompt

    async def _received(self) -> int:
        return int((await self._proxies["push"].metrics("decode"))("kvrelay_transfer_bytes_total"))


async def run(
    report: Report, model: Model = SMALL_MODEL, prompt_len: Length = 4096, rounds: Rounds = 11
) -> None:
    """The bandwidth of a whole hand-off, verification included, beside raw NIXL's."""
    cores, blocks = machine.cores(2), -(-prompt_len // BLOCK)
    rows = report.table(f"Moving the KV of {prompt_len:,} tokens", "how", "MB", "GB/s")
    ours = {(transfer, age): Repeats() for transfer in DIRECTIONS for age in AGES}
    raw = {transfer: Repeats() for transfer in DIRECTIONS}
    async with _cluster(model, cores, prompt_len) as hand_offs:
        size = await hand_offs.warm_up()
        raw_nixl = ("benchmarks.workers.raw_nixl", blocks, size // blocks)
        with (
            servers.worker(cores[:1], *raw_nixl) as mover,
            servers.worker(cores[1:], *raw_nixl) as other,
        ):
            endpoint = await other.ask(None)
            await mover.ask(None)  # waits for its start, which would slow a hand-off
            for _ in range(rounds):
                for transfer, direction in DIRECTIONS.items():
                    for age, seconds in zip(AGES, await hand_offs.seconds(transfer), strict=True):
                        ours[transfer, age].values.append(size / seconds / 1e9)
                    # Only the third transfer counts. The first two warm the processor's caches.
                    seconds = [await mover.ask([direction, endpoint]) for _ in range(3)][-1]
                    raw[transfer].values.append(size / seconds / 1e9)
    rows += [[f"kvrelay, {', '.join(way)}", size / 1e6, rates] for way, rates in ours.items()]
    for transfer, direction in DIRECTIONS.items():
        rows.append([f"raw NIXL, {direction}", size / 1e6, raw[transfer]])
        for age in AGES:
            share = 100 * ours[transfer, age].over(raw[transfer])
            report.at_least(f"{transfer} of blocks {age}, of a raw {direction}", share, 70, "%")


@asynccontextmanager
async def _cluster(model: str, cores: list[int], tokens: int) -> AsyncIterator[HandOffs]:
    """Two nodes, behind a proxy that pushes and one that pulls. A third has the prefill node."""
    async with AsyncExitStack() as stack:
        start, proxies, nodes = stack.enter_async_context, {}, []
        for transfer in DIRECTIONS:
            words = ("--disaggregate", "always", "--transfer", transfer)
            proxies[transfer] = await start(servers.proxy(model, cores, *words))
        both = ",".join(proxy.client.url for proxy in proxies.values())
        proxies[ALONE] = await start(servers.proxy(model, cores))
        urls = {"prefill": f"{both},{proxies[ALONE].client.url}", "decode": both}
        for role, core, prompts in (("prefill", cores[0], 3), ("decode", cores[1], 1)):
            options = {"proxy": urls[role], "block_size": BLOCK, "max_model_len": tokens + 2}
            options |= {
                "kv_cache_tokens": prompts * (tokens + 2 * BLOCK),
                "inbox_tokens": 2 * tokens,
            }
            argv = servers.python("kvrelay", role, model, *servers.flags(options))
            nodes.append(await start(servers.server(role, argv, [core], wait=False)))
        for server in (*nodes, *proxies.values()):
            await servers.healthy(server)
        for name, proxy in proxies.items():
            await proxy.settled(1 if name == ALONE else 2)
        yield HandOffs(proxies, tokens)
