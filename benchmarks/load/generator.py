"""The load generator: plays sessions against a server, open loop or at a fixed concurrency."""

import asyncio
import gc
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter, process_time
from typing import Any

import numpy as np
from msgspec import Struct
from rich.progress import MofNCompleteColumn, Progress

from benchmarks.errors import BenchError
from benchmarks.load.client import Client, Prompt, Sample
from benchmarks.load.workloads import Piece, Session
from benchmarks.report.results import stderr

# In the usual tokenizers, each of these words with a space before it is one token.
WORDS = (  # noqa: SIM905
    "time year way day man world life hand part child eye place work week case point group fact "
    "water room money story month book job word side kind head house friend hour game line end law "
    "car city name team idea body face level door art war party result change reason girl air "
    "force food light music land tree road river fire"
).split()
WATCH_SECONDS = 0.25
_THRESHOLDS = gc.get_threshold()
_playing: list[None] = []
"""An item for each run under way, since runs may overlap."""


class Writer:
    """Makes up prompts. They differ between writers, so no run hits an earlier run's cache."""

    def __init__(self, vocabulary: range | None) -> None:
        self.vocabulary = vocabulary
        self._nonce = secrets.randbits(64)

    def ids(self, *pieces: Piece) -> list[int]:
        pool = self.vocabulary or range(len(WORDS))
        ids: list[int] = []
        for piece in pieces:
            draw = np.random.default_rng([self._nonce, piece.name])
            ids += draw.integers(pool.start, pool.stop, piece.tokens).tolist()
        return ids

    def write(self, prompt: tuple[Piece, ...] | str) -> list[int] | str:
        if isinstance(prompt, str):
            return f"{self._nonce % 16**8:08x}\n{prompt}"
        ids = self.ids(*prompt)
        return ids if self.vocabulary else "".join(" " + WORDS[index] for index in ids)


def new_prompt(client: Client, tokens: int) -> list[int] | str:
    return Writer(client.vocabulary).write((Piece(0, tokens),))


async def send_new(client: Client, tokens: int, max_tokens: int = 1, **extra: Any) -> Sample:
    """One request with a prompt that no cache holds. It must succeed."""
    return await client.must(new_prompt(client, tokens), max_tokens, **extra)


class Run(Struct):
    samples: list[Sample] = []
    """The requests that have ended."""
    in_flight: dict[int, Sample] = {}
    """By session. Those that are left at the end were cancelled."""
    start: float = 0.0
    end: float = 0.0
    seconds: float = 0.0
    """The length of the run, including any idle time that was skipped."""
    requests: int = 0
    """How many were planned. A run that gave up has fewer samples."""
    lateness: list[float] = []
    """For each arrival, how many seconds late the generator was in starting it."""
    cpu_share: float = 0.0
    """The generator's own use of one core."""

    @property
    def started(self) -> list[Sample]:
        return [*self.samples, *self.in_flight.values()]

    def checked(self) -> "Run":
        """For a figure that would mean nothing if any request had failed."""
        for sample in self.samples:
            if sample.error:
                raise BenchError(f"A request failed: {sample.error}")
        return self


async def play(
    client: Client,
    sessions: list[Session],
    *,
    concurrency: int | None = None,
    skip_idle: float = 0.0,
    give_up: Callable[[Sample], bool] | None = None,
    watch: Callable[[Run], bool] | None = None,
    writer: Writer | None = None,
    extra: Callable[[int], dict[str, Any]] = lambda session: {},
    title: str | None = "requests",
) -> Run:
    """Latency counts from a request's planned time, even if it then waits for `concurrency`.

    The exception is a closed loop, where all sessions start at 0 under `concurrency`: there, each
    is planned for the moment when a slot becomes free.
    Up to `skip_idle` seconds in which nothing is in flight are left out.
    `give_up` sees each finished request, and `watch` the whole run a few times a second. Either may
    end it.
    """
    writer = writer or Writer(client.vocabulary)
    closed_loop = bool(concurrency) and not sessions[-1].at
    slots = asyncio.Semaphore(concurrency) if concurrency else nullcontext()
    run = Run(start=perf_counter(), requests=sum(len(session.turns) for session in sessions))
    cpu_start, skipped = process_time(), 0.0
    running: set[asyncio.Task[None]] = set()
    idle = asyncio.Event()
    stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    progress = Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        console=stderr,
        transient=True,
        refresh_per_second=2,
        disable=not (title and stderr.is_terminal),
    )
    bar = progress.add_task(title or "", total=run.requests)

    async def converse(index: int, session: Session, planned: float) -> None:
        async with slots:
            planned = perf_counter() if closed_loop else planned
            prompt: Prompt = []
            last = None
            for number, turn in enumerate(session.turns):
                if last:
                    planned = last.ended + session.think
                    await _sleep_until(planned)
                sample = Sample(planned=planned, session=index, turn=number)
                if last and last.error:
                    sample.error, sample.ended = "an earlier turn of its chat failed", last.ended
                else:
                    prompt = _extend(client, prompt, last, writer.write(turn.prompt))
                    run.in_flight[index] = sample
                    await client.send(prompt, turn.output_tokens, sample, **extra(index))
                    del run.in_flight[index]
                run.samples.append(last := sample)
                progress.advance(bar)
                if give_up and give_up(sample) and not stop.done():
                    stop.set_result(None)

    def ended(task: asyncio.Task[None]) -> None:
        running.discard(task)
        if not task.cancelled() and (error := task.exception()) and not stop.done():
            stop.set_exception(error)
        if not running:
            idle.set()

    async def arrive() -> None:
        nonlocal skipped
        for index, session in enumerate(sessions):
            planned = run.start + session.at - skipped
            await _sleep_until(planned, idle if skip_idle else None)
            if (early := min(planned - perf_counter(), skip_idle - skipped)) > 0:
                skipped, planned = skipped + early, planned - early
            await _sleep_until(planned)
            run.lateness.append(perf_counter() - planned)
            idle.clear()
            running.add(task := asyncio.create_task(converse(index, session, planned)))
            task.add_done_callback(ended)
        await idle.wait()
        if not stop.done():
            stop.set_result(None)

    arrivals = asyncio.create_task(arrive())
    try:
        with _no_full_collections(), progress if not progress.disable else nullcontext():
            while not stop.done() and not (watch and watch(run)):
                await asyncio.wait([stop], timeout=WATCH_SECONDS if watch else None)
        if stop.done():
            stop.result()
    finally:
        run.end = perf_counter()
        stop.cancel()
        for task in (tasks := [arrivals, *running]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    elapsed = perf_counter() - run.start
    run.seconds, run.cpu_share = elapsed + skipped, (process_time() - cpu_start) / elapsed
    run.samples.sort(key=lambda sample: (sample.session, sample.turn))
    return run


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """A full garbage collection walks every open request, and would be a gap in every stream."""
    _playing.append(None)
    gc.set_threshold(_THRESHOLDS[0], 1, 2**31 - 1)
    try:
        yield
    finally:
        _playing.pop()
        if not _playing:
            gc.set_threshold(*_THRESHOLDS)


async def _sleep_until(moment: float, unless: asyncio.Event | None = None) -> None:
    unless = unless or asyncio.Event()
    while (left := moment - perf_counter()) > 0 and not unless.is_set():
        try:
            await asyncio.wait_for(unless.wait(), left)
        except TimeoutError:
            continue


def _extend(client: Client, history: Any, answer: Sample | None, new: list[int] | str) -> Any:
    """The next prompt of a session: its last prompt, the server's own answer, and `new`."""
    if client.endpoint.endswith("chat/completions"):
        said = [{"role": "assistant", "content": answer.text}] if answer else []
        return [*history, *said, {"role": "user", "content": new}]
    if answer is None:
        return new
    if isinstance(new, str):
        return history + answer.text + new
    if not answer.token_ids:
        raise BenchError("The server returns no token ids to go on from: use --prompt-format text.")
    return history + answer.token_ids + new
