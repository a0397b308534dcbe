import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Option

from benchmarks.command import Count
from benchmarks.errors import BenchError
from benchmarks.load.client import Sample, until
from benchmarks.report.results import Report, stderr
from benchmarks.servers import START_SECONDS, Server
from benchmarks.suites.rollout_fleet import Fleet, have_arrived

Weights = Annotated[
    str | None, Option(help="A Hugging Face id or a folder. Default: a small random model.")
]
_WORDS = "a river of light runs under the old bridge while two red birds sing to us".split()  # noqa: SIM905


async def run(
    report: Report,
    model: Weights = None,
    new_model: Weights = None,
    proxies: Count = 2,
    prefill: Annotated[bool, Option(help="Give each version a prefill node too.")] = True,
    concurrency: Count = 8,
    requests: Annotated[int, Option(min=1, help="How many end after each change.")] = 50,
    prompts: Count = 32,
    output_len: Count = 48,
) -> None:
    """Streams through a rollout, a rollback, and a restart of every node and proxy."""
    roles = ["prefill", "decode"] if prefill else ["decode"]
    async with Fleet(proxies, roles, {"max_model_len": 256 + output_len}) as fleet:
        folder = Path(fleet.enter_context(TemporaryDirectory()))
        old = model or _random_model(folder / "old", seed=0, vocab_size=512)
        new = new_model or _random_model(folder / "new", seed=1, vocab_size=640)
        load = Load(fleet, prompts, output_len, requests)
        nodes = await fleet.start_nodes(old)
        await load.learn("old", nodes)
        for _ in range(proxies):
            await fleet.start_proxy(old, "manual")
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(load.keep_sending())
            await _by_command(report, fleet, load, old, new)
            await _by_replacing(fleet, load, nodes, old, new)
            load.is_over = True
    load.judge(report)


async def _by_command(report: Report, fleet: Fleet, load: "Load", old: str, new: str) -> None:
    await load.during()
    await load.begin("new nodes are refused")
    nodes = await fleet.start_nodes(new)
    await load.learn("new", nodes)
    cluster = await fleet.proxies[0].wait("the refused nodes", lambda seen: seen["refused"])
    version = cluster["refused"][0]["version"]
    load.versions = {cluster["models"][0]["versions"][0]["id"]: "old", version: "new"}
    await load.during()

    async def order(verb: str, **body: float) -> None:
        """Only one proxy is told. The others must hear of it through the nodes."""
        await fleet.proxies[0].server.client.post(f"/cluster/versions/{version}/{verb}", **body)

    async def agree(share: float) -> None:
        def has_share(seen: dict[str, Any]) -> bool:
            found = [each for each in seen["models"][0]["versions"] if each["id"] == version]
            return any(each["ready_nodes"] and abs(each["share"] - share) < 1e-6 for each in found)

        for proxy in fleet.proxies:
            await proxy.wait(f"a share of {share:.0%}", has_share)

    async def shift(phase: str, share: float) -> None:
        await load.begin("changing shares")
        await order("shift", share=share)
        await agree(share)
        await load.during(phase)

    await order("allow")
    await agree(0)
    await shift("25% on the new version", 0.25)
    await shift("50%", 0.5)
    await load.begin("every proxy is restarted, at 50%")
    await fleet.replace_proxies(old, "manual")
    await agree(0.5)
    await load.during()
    await shift("100%", 1)
    await shift("rolled back to 0%", 0)
    await fleet.stop(*nodes.values())
    await order("remove")
    stray = {"new nodes are refused": "new", "100%": "old", "rolled back to 0%": "new"}
    strays = sum(load.answered_by(phase)[name] for phase, name in stray.items())
    report.at_most("answered by a version without a share", strays, 0)


async def _by_replacing(
    fleet: Fleet, load: "Load", nodes: dict[str, Server], old: str, new: str
) -> None:
    """What Helm's rolling updates do. The old nodes end as soon as the new ones are healthy."""
    changes = {
        "every proxy and node is restarted": old,
        "--rollout auto: all are replaced by the new version": new,
        "--rollout auto: all are replaced by the old version": old,
    }
    for phase, model in changes.items():
        await load.begin(phase)
        await fleet.replace_proxies(model, "auto")
        nodes, replaced = await fleet.start_nodes(model), nodes
        await fleet.stop(*replaced.values())
        await load.during()


class Load:
    """Clients that ask the same few prompts, whose answers from each version are known."""

    def __init__(self, fleet: Fleet, prompts: int, output_len: int, per_phase: int) -> None:
        self._fleet = fleet
        self._prompts = [" ".join(random.Random(n).choices(_WORDS, k=24)) for n in range(prompts)]
        self._output_len = output_len
        self._per_phase = per_phase
        self._numbers = count()
        self._answers: dict[str, list[list[int]]] = {}
        self._phases = defaultdict[str, list[Sample]](list)
        self._phase = "before"
        self.versions: dict[str, str] = {}
        """By a version's id, "old" or "new"."""
        self.is_over = False

    async def learn(self, version: str, nodes: dict[str, Server]) -> None:
        """Ask a node itself, so that no proxy has a part in the answers to compare with."""
        client = next(iter(nodes.values())).client
        asked = (
            client.must(prompt, self._output_len, cache_salt="known") for prompt in self._prompts
        )
        answers = [sample.token_ids for sample in await asyncio.gather(*asked)]
        if answers in self._answers.values():
            raise BenchError("The two models answer alike, so a mix of them would not show.")
        self._answers[version] = answers

    async def keep_sending(self) -> None:
        while not self.is_over:
            number, proxies = next(self._numbers), self._fleet.proxies
            lap, index = divmod(number, len(self._prompts))
            proxy, sample = proxies[(lap + index) % len(proxies)], Sample(session=index)
            proxy.requests.append(sample)
            self._phases[self._phase].append(sample)
            # Every other lap finds its prompts cached, and the rest need a hand-off.
            salt = str(lap // 2)
            await proxy.server.client.send(
                self._prompts[index], self._output_len, sample, cache_salt=salt
            )

    async def begin(self, phase: str) -> None:
        """Return once the last phase's requests are routed, so that no change reaches them."""
        stderr.print(f"Now: {phase}")
        last, self._phase = self._phases[self._phase], phase
        await until(lambda: have_arrived(last), "requests", START_SECONDS)

    async def during(self, phase: str | None = None) -> None:
        """Return once enough requests that were sent from now on have ended."""
        if phase:
            await self.begin(phase)
        samples = self._phases[self._phase]
        wanted = len(samples) + self._per_phase

        def have_ended() -> bool:
            return len(samples) >= wanted and all(each.ended for each in samples[:wanted])

        await until(have_ended, "requests", START_SECONDS)

    def answered_by(self, phase: str) -> Counter[str | None]:
        return Counter(map(self._version_of, self._phases[phase]))

    def judge(self, report: Report) -> None:
        heads = ("old version", "new version", "failovers", "failed", "longest wait, s")
        rows = report.table("Requests, by when they were sent", "while", *heads)
        for phase, samples in self._phases.items():
            by, failovers = (
                self.answered_by(phase),
                sum(s.account.get("failovers", 0) for s in samples),
            )
            wait = max(max([sample.ttft, *sample.gaps]) for sample in samples)
            rows.append([phase, by["old"], by["new"], failovers, _errors(samples).total(), wait])
        samples = [sample for each in self._phases.values() for sample in each]
        for error, times in _errors(samples).most_common(3):
            report.warn(f"{times} failed: {error}")
        report.at_most("failed", _errors(samples).total(), 0)
        mixed = sum(not self._is_whole(sample) for sample in samples if not sample.error)
        report.at_most("not wholly the answer of the version in their account", mixed, 0)

    def _version_of(self, sample: Sample) -> str | None:
        return self.versions.get(sample.account.get("version", ""))

    def _is_whole(self, sample: Sample) -> bool:
        version = self._version_of(sample)
        return version is not None and sample.token_ids == self._answers[version][sample.session]


def _errors(samples: Iterable[Sample]) -> Counter[str]:
    return Counter(sample.error for sample in samples if sample.error)


def _random_model(folder: Path, **config: Any) -> str:
    """Two of these differ in their tokenizers too, if their vocabularies do."""
    from benchmarks.random_model import write_model  # It imports torch.

    return str(write_model(folder, **config))
