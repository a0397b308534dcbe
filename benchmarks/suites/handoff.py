from contextlib import AsyncExitStack

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Length, Model, Rounds
from benchmarks.errors import BenchError
from benchmarks.load import new_prompt
from benchmarks.report import Repeats, Report

BLOCK = 16


async def run(
    report: Report, model: Model = SMALL_MODEL, prompt_len: Length = 4096, rounds: Rounds = 9
) -> None:
    """The bandwidth of a whole hand-off, verification included, beside raw NIXL's."""
    cores = machine.cores(2)
    rows = report.table(f"Moving the KV of {prompt_len:,} tokens", "how", "MB", "GB/s")
    ours = {}
    for transfer in ("push", "pull"):
        size, seconds = await _hand_offs(model, cores, transfer, prompt_len, rounds)
        ours[transfer] = Repeats([size / each / 1e9 for each in seconds])
        rows.append([f"kvrelay, {transfer}", size / 1e6, ours[transfer]])
    blocks = -(-prompt_len // BLOCK)
    with (
        servers.worker("benchmarks.raw_nixl", cores[:1], blocks, size // blocks) as mover,
        servers.worker("benchmarks.raw_nixl", cores[1:], blocks, size // blocks) as other,
    ):
        endpoint = await other.ask(None)
        for transfer, direction in (("push", "write"), ("pull", "read")):
            seconds = [await mover.ask([direction, endpoint]) for _ in range(rounds + 2)][2:]
            raw = Repeats([size / each / 1e9 for each in seconds])
            rows.append([f"raw NIXL, {direction}", size / 1e6, raw])
            share = 100 * ours[transfer].median / raw.median
            report.at_least(f"{transfer}, against a raw {direction}", share, 70, "%")


async def _hand_offs(
    model: str, cores: list[int], transfer: str, tokens: int, rounds: int
) -> tuple[int, list[float]]:
    """The bytes of a hand-off, and what each added to the first token's time.

    The prefill node keeps two prompts and the decode node one, so in turn they move whole, and
    nothing is computed. Asked again, the same prompt moves next to nothing: that is the baseline.
    """
    async with AsyncExitStack() as stack:
        argv = servers.python("kvrelay", "proxy", model, "--transfer", transfer)
        proxy = await stack.enter_async_context(servers.server("proxy", argv, cores, wait=False))
        for role, core, prompts in (("prefill", cores[0], 3), ("decode", cores[1], 1)):
            options = {"proxy": proxy.client.url, "block_size": BLOCK, "max_model_len": tokens + 2}
            options |= {
                "kv_cache_tokens": prompts * (tokens + 2 * BLOCK),
                "inbox_tokens": 2 * tokens,
            }
            argv = servers.python("kvrelay", role, model, *servers.flags(options))
            await stack.enter_async_context(servers.server(role, argv, [core]))
        await servers.healthy(proxy)
        await proxy.settled(2)
        client, seconds = proxy.client, []
        pair = [new_prompt(client, tokens + 1) for _ in range(2)]
        for turn in range(4):  # compute both, and touch every page
            await client.must(pair[turn % 2], 1)
        before = (await proxy.metrics("decode"))("kvrelay_transfer_bytes_total")
        for turn in range(rounds):
            moved, again = [await client.must(pair[turn % 2], 1) for _ in range(2)]
            arrived = moved.account["prompt_tokens"][f"{transfer}ed"]
            if arrived < tokens - 4 * BLOCK or (moved.cached_tokens or 0) < tokens - BLOCK:
                raise BenchError(f"That was no pure {transfer} of the prompt: {moved.account}")
            seconds.append(moved.ttft - again.ttft)
        after = (await proxy.metrics("decode"))("kvrelay_transfer_bytes_total")
    return int(after - before) // rounds, seconds
