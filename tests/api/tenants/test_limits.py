import asyncio

import pytest

from api.tenants.limits import Limits
from api.tenants.tenant import Tenant
from api.tenants.turns import FairSemaphore
from protocol.errors import ApiError


def refusal(bucket, amount, now):
    with pytest.raises(ApiError) as refused:
        bucket.require(amount, now)
    return refused.value.failure


def test_a_limit_refills_evenly_and_an_overdraft_delays_the_next_request():
    limits = Limits()
    limits.follow(Tenant(tokens_per_minute=600), now=1000)
    limits.tokens.require(600, now=5000)
    assert "alone has 601" in refusal(limits.tokens, 601, now=5000).message
    limits.tokens.used += 900
    assert refusal(limits.tokens, 100, now=5010).retry_after == 30
    assert limits.headers(5010) == {
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "1m20s",
    }
    limits.tokens.require(100, now=5040)
    assert limits.headers(5089.75)["x-ratelimit-reset-tokens"] == "250ms"


def test_a_changed_limit_keeps_what_was_used_under_the_last_one():
    limits = Limits()
    limits.requests.used = 50
    limits.follow(Tenant(requests_per_minute=10), now=0)
    limits.requests.used += 8
    limits.follow(Tenant(requests_per_minute=9), now=0)
    assert limits.headers(0)["x-ratelimit-remaining-requests"] == "1"


async def test_tenants_take_turns_and_a_cancelled_waiter_loses_no_permit():
    semaphore, order = FairSemaphore(1), []

    async def work(name):
        await semaphore.acquire(name[0])
        order.append(name)
        semaphore.release()

    await semaphore.acquire("a")
    tasks = [asyncio.create_task(work(name)) for name in ("a1", "a2", "a3", "a4", "b1", "c1")]
    await asyncio.sleep(0)
    semaphore.release()
    tasks[0].cancel()  # It has just been given the permit.
    tasks[-1].cancel()
    await asyncio.wait(tasks)
    await work("d1")
    assert order == ["b1", "a2", "a3", "a4", "d1"]
