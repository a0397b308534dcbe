"""What a job costs its tenant, however it ends. The clock stands still."""

import asyncio
from contextlib import closing, suppress

import pytest

from api.tenants import usage as module
from api.tenants.tenant import Tenant
from api.tenants.usage import Usage
from protocol.errors import ApiError, Failure
from protocol.jobs import Account, Choice, Job, Sampling, Served, Token

LOST = ApiError(Failure(503, "The node went down."))
HANG_UP = asyncio.CancelledError()
TWO_CHOICES = [Token(0, 9), Token(1, 9)]


class Scripted:
    """A back end, and its one stream."""

    served = Served(account=Account(decode_node="d"))

    def __init__(self, *events):
        self._events = events

    async def start(self, job):
        return self

    async def __aiter__(self):
        for event in self._events:
            if isinstance(event, BaseException):
                raise event
            yield event

    def close(self):
        pass


@pytest.fixture
def usage(monkeypatch):
    monkeypatch.setattr(module, "monotonic", lambda: 0.0)
    usage, scope = Usage(), {}
    usage.admit(Tenant("a", tokens_per_minute=15), scope)
    usage.tokens = scope["limits"].tokens
    return usage


def job(output=()):
    sampling, choices = Sampling(seed=1, max_tokens=5), [Choice(0, list(output))]
    return Job(id="j", prompt=[5] * 10, sampling=sampling, choices=choices, tenant="a")


@pytest.mark.parametrize(
    ("events", "cost"),
    [([TWO_CHOICES] * 2, 14), ([TWO_CHOICES, LOST], 12), ([LOST], 0), ([HANG_UP], 10)],
)
async def test_a_prompt_is_free_only_if_the_service_fails_it(usage, events, cost):
    stream = await usage.start(Scripted(*events), job())
    with closing(stream), suppress(ApiError, asyncio.CancelledError):
        async for _ in stream:
            pass
    assert usage.tokens.used == cost


async def test_a_limit_refuses_a_new_job_but_not_the_rest_of_an_adopted_answer(usage):
    await usage.start(Scripted(), job())
    with pytest.raises(ApiError, match="Try again in 20 s"):
        await usage.start(Scripted(), job())
    await usage.start(Scripted(), job(output=[9]))
    assert usage.tokens.used == 20
