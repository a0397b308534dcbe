"""The part of `bench features` that compares the agents' endpoints with chat completions."""

from time import perf_counter

from benchmarks.errors import BenchError
from benchmarks.load.agents import Agent, BackgroundAgent, ChatAgent, MessagesAgent, StoredAgent
from benchmarks.load.client import Client
from benchmarks.report.results import Report
from benchmarks.suites.turns import take_turns

CHAT = "chat completions"
AGENTS: dict[str, type[Agent]] = {
    CHAT: ChatAgent,
    "messages": MessagesAgent,
    "responses, stored": StoredAgent,
    "responses, in background": BackgroundAgent,
}
TASK = "Read the files of this project, one at a time, and then say what it does."
TURNS = 10
ANSWER_TOKENS = 32
BLOCK_SIZE = 16
CONTEXT = 4096
"""Room for the last turn, even with a tokenizer that has only bytes."""


async def compare_costs(report: Report, client: Client, rounds: int) -> None:
    """The prompt is cached and the answer short, so that the endpoint's own share is large."""
    agents = {name: agent(client, TASK) for name, agent in AGENTS.items()}
    counts = {name: await agent.answer(ANSWER_TOKENS) for name, agent in agents.items()}
    if len(set(counts.values())) > 1:
        raise BenchError(f"The endpoints did not do the same work: {counts}")

    async def milliseconds(name: str) -> float:
        start = perf_counter()
        await agents[name].answer(ANSWER_TOKENS)
        return (perf_counter() - start) * 1000

    times = await take_turns(rounds, agents, milliseconds)
    rows = report.table(f"A streamed answer of {ANSWER_TOKENS} tokens", "endpoint", "ms")
    for name, repeats in times.items():
        rows.append([name, repeats])
        if name != CHAT:
            report.at_most(f"{name}, above {CHAT}", 100 * (repeats.over(times[CHAT]) - 1), 5, "%")


async def last_turns(report: Report, client: Client) -> None:
    rows = report.table(
        f"Prompt tokens of an agent's turn {TURNS}", "endpoint", "all", "new", "computed"
    )
    for name, make in AGENTS.items():
        agent = make(client, TASK)
        *_, before, last = [await agent.turn(_file(turn)) for turn in range(TURNS)]
        new, computed = last.prompt - before.prompt, last.prompt - last.cached
        rows.append([name, last.prompt, new, computed])
        # The cache holds whole blocks, so the end of the last prompt may be computed again.
        report.at_most(
            f"{name}: computed in turn {TURNS}", computed, new + BLOCK_SIZE - 1, " tokens"
        )


def _file(number: int) -> str:
    return "\n".join(f"def step_{number}_{line}(x): return x + {line}" for line in range(3))
