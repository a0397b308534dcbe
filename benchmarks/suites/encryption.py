from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import product
from pathlib import Path

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Length, Model, Rounds
from benchmarks.errors import BenchError
from benchmarks.load.generator import new_prompt
from benchmarks.report.results import Repeats, Report
from benchmarks.suites.handoff import BLOCK, DIRECTIONS, added_seconds

CARRIERS = {"nixl": "NIXL over TCP", "tls": "encrypted link"}
"""By the account's name for each."""
MOVES_PER_ROUND = 3
# Beside a GPU, NIXL insists on cuda_copy, which carries nothing between processes.
ONLY_TCP = {"UCX_TLS": "tcp,self" + ",cuda_copy" * Path("/dev/nvidiactl").exists()}
Proxies = dict[tuple[str, str], servers.Server]
"""By carrier and transfer."""


async def run(
    report: Report, model: Model = SMALL_MODEL, prompt_len: Length = 2048, rounds: Rounds = 9
) -> None:
    """What KV's encrypted link costs beside NIXL over TCP, in bandwidth and in the first token."""
    async with _cluster(model, machine.cores(2), prompt_len) as proxies:
        size, rates = await _bandwidths(proxies, prompt_len, rounds * MOVES_PER_ROUND)
        first_token = {carrier: Repeats() for carrier in CARRIERS}
        for turn in range(rounds):
            for carrier in sorted(CARRIERS, reverse=turn % 2 == 1):
                client = proxies[carrier, "push"].client
                answer = await client.must(new_prompt(client, prompt_len), 1)
                first_token[carrier].values.append(1000 * answer.ttft)
    columns = ("MB", *(f"{transfer}, GB/s" for transfer in DIRECTIONS), "first token, ms")
    rows = report.table(f"The KV of {prompt_len:,} tokens", "carrier", *columns)
    for carrier, name in CARRIERS.items():
        speeds = [rates[carrier, transfer] for transfer in DIRECTIONS]
        rows.append([name, size / 1e6, *speeds, first_token[carrier]])
    for transfer in DIRECTIONS:
        share = 100 * rates["tls", transfer].over(rates["nixl", transfer])
        report.at_least(f"an encrypted {transfer}'s bandwidth, of NIXL's over TCP", share, 70, "%")
    added = 100 * (first_token["tls"].over(first_token["nixl"]) - 1)
    report.at_most("what encryption adds to a new prompt's first token", added, 5, "%")


async def _bandwidths(
    proxies: Proxies, tokens: int, moves: int
) -> tuple[float, dict[tuple[str, str], Repeats]]:
    """The bytes of a hand-off, and its GB/s in each way.

    The prefill node's cache holds two prompts, and a decode node's only one. So a decode node
    that is given them in turns takes each whole, and nothing is computed.
    """
    first = proxies["nixl", "push"]
    prompts = [new_prompt(first.client, tokens + 1) for _ in DIRECTIONS]
    for carrier in CARRIERS:
        for transfer, prompt in zip(DIRECTIONS, prompts, strict=True):
            account = (await proxies[carrier, transfer].client.must(prompt, 1)).account
            if account["transport"] != carrier:
                raise BenchError(f"That hand-off did not use {carrier}: {account}")
    size = (await first.metrics("decode"))("kvrelay_transfer_bytes_total") / len(prompts)
    rates = {way: Repeats() for way in proxies}
    for _ in range(moves):
        for (transfer, prompt), carrier in product(zip(DIRECTIONS, prompts, strict=True), CARRIERS):
            client = proxies[carrier, transfer].client
            seconds = await added_seconds(client, transfer, prompt, tokens)
            rates[carrier, transfer].values.append(size / seconds / 1e9)
    return size, rates


@asynccontextmanager
async def _cluster(model: str, cores: list[int], tokens: int) -> AsyncIterator[Proxies]:
    """One prefill node, and a decode node for each carrier, with a proxy for each transfer."""
    async with AsyncExitStack() as stack:
        start, proxies = stack.enter_async_context, Proxies()
        for carrier, transfer in product(CARRIERS, DIRECTIONS):
            words = ("--disaggregate", "always", "--transfer", transfer)
            proxies[carrier, transfer] = await start(servers.proxy(model, cores, *words))

        async def node(role: str, core: int, prompts: int, *carriers: str) -> servers.Server:
            options = {
                "proxy": ",".join(proxies[way].client.url for way in product(carriers, DIRECTIONS)),
                "nixl_devices": "lo" if "nixl" in carriers else "none",
                "block_size": BLOCK,
                "max_model_len": tokens + 2,
                "kv_cache_tokens": prompts * (tokens + 2 * BLOCK),
                "inbox_tokens": 2 * tokens,
            }
            argv = servers.python("kvrelay", role, model, *servers.flags(options))
            return await start(servers.server(role, argv, [core], ONLY_TCP, wait=False))

        nodes = [await node("prefill", cores[0], 2, *CARRIERS)]
        nodes += [await node("decode", cores[1], 1, carrier) for carrier in CARRIERS]
        for server in (*nodes, *proxies.values()):
            await servers.healthy(server)
        for proxy in proxies.values():
            await proxy.settled(2)
        yield proxies
