"""The thread on which a rank's transfers take turns."""

import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from engine.errors import LoadFailure
from engine.ranks.commands import Result

T = TypeVar("T")
Task = Generator[None, None, T]
"""A generator that yields whenever it waits for a peer, so that a frozen peer blocks no other."""

_POLL_SECONDS = (0.0001, 0.02)


class Worker:
    def __init__(self, prepare_thread: Callable[[], object]) -> None:
        self._tasks: queue.SimpleQueue[tuple[Task[Any], Future[Any]] | None] = queue.SimpleQueue()
        self._prepare_thread = prepare_thread
        threading.Thread(target=self._work, name="mover", daemon=True).start()

    def submit(self, task: Task[Any]) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # NIXL cannot cancel, so a caller cannot either
        self._tasks.put((task, future))
        return future

    def wake(self) -> None:
        """Look at the waiting tasks now, from any thread."""
        self._tasks.put(None)

    def _work(self) -> None:
        self._prepare_thread()
        waiting: list[tuple[Task[Any], Future[Any]]] = []
        shortest, longest = _POLL_SECONDS
        pause = shortest
        while True:
            try:
                if new := self._tasks.get(timeout=pause if waiting else None):
                    waiting.append(new)
                pause = shortest
            except queue.Empty:
                pause = min(longest, pause * 1.2)
            waiting = [(task, future) for task, future in waiting if advance(task, future)]


def advance(task: Task[Any], future: Future[Result]) -> bool:
    """Run a task until it waits. Returns whether it has more to do."""
    try:
        next(task)
    except StopIteration as stop:
        future.set_result(stop.value)
    except LoadFailure as failure:
        future.set_result(Result(failure.cause, str(failure), failure.may_land))
    except Exception as error:  # a fault of the node
        future.set_exception(error)
    return not future.done()
