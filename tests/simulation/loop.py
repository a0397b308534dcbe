"""One event loop in virtual time, on which several processes run, freeze and die."""

import asyncio
import traceback
from collections import deque
from contextlib import suppress
from contextvars import Context, ContextVar
from heapq import heappop, heappush
from itertools import count

PROCESS = ContextVar("process")
MAX_CALLBACKS = 500_000
"""A seed needs a few thousand, so this many means that something spins."""


class Violation(AssertionError):
    """The cluster did what it must never do."""


def require(condition, message):
    if not condition:
        raise Violation(message)


class Process:
    """Owns every task and callback that descends from its own, through their contexts."""

    def __init__(self, loop, name):
        self.loop, self.name = loop, name
        self.alive = self.running = True
        self.tasks, self.backlog = [], []
        self.context = Context()
        self.context.run(PROCESS.set, self)
        self.death = loop.create_future()

    def spawn(self, coroutine):
        return self.loop.create_task(coroutine, context=self.context.copy())

    def freeze(self):
        self.running = False

    def thaw(self):
        self.running = self.alive
        self.loop.ready.extend(self.backlog)
        self.backlog.clear()

    def kill(self):
        """None of its code runs again, not even a `finally`."""
        self.alive = self.running = False
        self.death.set_result(None)


class Call(list):
    """A context, a function and its arguments. As a list, it is made without any Python code."""

    __slots__ = ()
    cancel = list.clear


class Promise:
    """A `concurrent.futures.Future` without its locks, which hides no error of a callback."""

    __class_getitem__ = classmethod(lambda cls, item: cls)
    _done, _value, _error = False, None, None

    def __init__(self):
        self._callbacks = []

    def done(self):
        return self._done

    def result(self):
        assert self._done
        if self._error:
            raise self._error
        return self._value

    def add_done_callback(self, callback):
        if self._done:
            callback(self)
        else:
            self._callbacks.append(callback)

    def set_result(self, value):
        assert not self._done
        self._done, self._value = True, value
        while self._callbacks:
            self._callbacks.pop(0)(self)

    def set_exception(self, error):
        self._error = error
        self.set_result(None)


class Loop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.now = 0.0
        self.ready = deque()
        self._timers = []
        self._numbers = count()
        self._tasks = []
        self.outside = Process(self, "")
        """The network, the faults and the checks, which never stop."""
        self._context = self.outside.context

    def run(self, main):
        """Raises whatever any callback raises."""
        previous = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            task, ready, timers = self.outside.spawn(main), self.ready, self._timers
            for _ in range(MAX_CALLBACKS):
                if task.done():
                    return task.result()
                if ready:
                    call = ready.popleft()
                else:
                    self.now, _, call = heappop(timers)
                if call:
                    context, function, arguments = call
                    self._context = context
                    if (process := context[PROCESS]).running:
                        context.run(function, *arguments)
                    else:
                        process.backlog.append(call)
            raise Violation(f"{process.name or 'the simulation'} goes round in circles")
        finally:
            asyncio._set_running_loop(previous)

    def unheard_errors(self):
        """Of tasks that nobody has awaited. A real loop logs them when it collects the task."""
        return [task.exception() for task in self._tasks if task.done() and task._log_traceback]

    def close(self):
        """Tasks are kept until here, so that the garbage collector decides nothing in a run."""
        asyncio._set_running_loop(self)
        for task in self._tasks:
            task._log_destroy_pending = task._log_traceback = False
            if not task.done():
                with suppress(Exception):
                    task.get_coro().close()
        asyncio._set_running_loop(None)
        self.call_exception_handler = lambda context: None

    def after(self, seconds, function, *arguments):
        """A timer outside every process."""
        return self.call_later(seconds, function, *arguments, context=self.outside.context)

    # What asyncio asks of a loop.

    def time(self):
        return self.now

    def call_soon(self, function, *arguments, context=None):
        call = Call((context or self._context, function, arguments))
        self.ready.append(call)
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, seconds, function, *arguments, context=None):
        call = Call((context or self._context, function, arguments))
        heappush(self._timers, (self.now + max(0.0, seconds), next(self._numbers), call))
        return call

    def call_at(self, when, function, *arguments, context=None):
        return self.call_later(when - self.now, function, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None):
        task = asyncio.Task(coroutine, loop=self, context=context)
        self._tasks.append(task)
        (context or self._context)[PROCESS].tasks.append(task)
        return task

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        self.call_later(0.001, lambda: future.set_result(function(*arguments)))
        return future

    async def getaddrinfo(self, host, port, **how):
        return [(None, None, None, None, (host, port))]

    def call_exception_handler(self, context):
        error = context.get("exception")
        detail = "".join(traceback.format_exception(error)) if error else ""
        self.after(0, require, False, f"{context['message']}\n{detail}")

    get_debug = is_closed = bool  # False
