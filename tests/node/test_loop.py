"""Overlapped steps, with either sampler, give the tokens of one step at a time."""

import asyncio
import math
import random
import time
from contextlib import suppress

import pytest
import torch

from engine import loop, step_output
from engine.sampling.device_batch import DeviceChoice
from engine.sampling.device_sampler import DeviceSampler
from engine.sampling.sampler import Sampler
from engine.scheduler import Scheduler
from engine.step_timer import StepTimer
from node import host_plan, startup
from protocol.jobs import Grammar
from tests.support.each_device import on_each_device
from tests.support.local_nodes import local_node, until

PROMPT = list(range(10, 37))
HOT = {"temperature": 1.0, "seed": 3}


def one_step_at_a_time(monkeypatch):
    monkeypatch.setattr(loop, "_MOST_IN_FLIGHT", 1)
    monkeypatch.setattr(startup, "DeviceSampler", Sampler)


class Watch:
    """Counts the rows that were planned before their token was known, and can spoil logits."""

    def __init__(self, monkeypatch, sampler):
        self.rows_ahead, self.spoils_next = 0, False
        plan, start = Scheduler.plan, sampler.start

        def plan_and_count(scheduler, *when):
            if step := plan(scheduler, *when):
                self.rows_ahead += sum(row.tokens[0] < 0 for row in step.plan.rows)
            return step

        def spoil_and_start(sampler, states, logits, idle):
            if self.spoils_next and states:
                self.spoils_next, logits[0, 0] = False, math.nan
            return start(sampler, states, logits, idle)

        monkeypatch.setattr(Scheduler, "plan", plan_and_count)
        monkeypatch.setattr(sampler, "start", spoil_and_start)
        monkeypatch.setattr(startup, "Sampler", sampler)
        monkeypatch.setattr(loop, "planning_delay", lambda *_: 0.0)


def outlast_planning(monkeypatch):
    """As on a GPU, a step ends only after the event loop has had its turn to plan the next."""
    read, event_loop = step_output.StepOutput.read, asyncio.get_running_loop()

    async def some_turns():
        for _ in range(5):
            await asyncio.sleep(0)

    def read_later(output):
        with suppress(TimeoutError):  # The event loop may be waiting to close this thread.
            asyncio.run_coroutine_threadsafe(some_turns(), event_loop).result(1)
        return read(output)

    monkeypatch.setattr(step_output.StepOutput, "read", read_later)


async def answers(local, jobs):
    asked = [local.ask(PROMPT[index:], salt="s", **how) for index, how in enumerate(jobs)]
    for each in asked:
        await each
    # Choices take turns in an order that depends on the steps.
    tokens = [
        sorted(a.tokens) if "choices" in how else a.tokens
        for a, how in zip(asked, jobs, strict=True)
    ]
    scores = [score.value for each in asked for score in each.served.prompt_logprobs or []]
    return tokens, scores


@pytest.mark.parametrize("sampler", [Sampler, DeviceSampler])
async def test_through_stops_forks_grammars_preemptions_and_aborts(monkeypatch, sampler):
    long = {"max_tokens": 70}
    jobs = [
        long,
        long | HOT | {"top_p": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 1.0},
        long | HOT | {"stop_token_ids": list(range(0, 512, 8)), "min_tokens": 3},
        long | HOT | {"choices": 3, "top_k": 20},
        long | HOT | {"grammar": Grammar(kind="regex", text="[a-f]{9}")},
        {"max_tokens": 9, "prompt_logprobs": 1},
        {"max_tokens": 1},
    ]
    options = {"max_model_len": 128, "kv_cache_tokens": 256, "max_num_batched_tokens": 24}
    options["speculation"] = False  # Steps with drafts do not overlap.
    with monkeypatch.context() as patch:
        one_step_at_a_time(patch)
        async with local_node("plain", **options) as local:
            wanted = await answers(local, jobs)
    follow_up = PROMPT + wanted[0][0]
    assert 3 < len(wanted[0][2]) < 70 and len(wanted[1]) == len(PROMPT) - 6

    watch = Watch(monkeypatch, sampler)
    async with local_node("overlapped", **options) as local:
        assert await answers(local, jobs) == wanted
        assert watch.rows_ahead > 100 and local.core.metrics.preemptions._value.get() > 0

        aborted, beside = local.ask(PROMPT, max_tokens=100), local.ask(PROMPT, salt="t", **long)
        emit = aborted.on_token
        aborted.on_token = lambda *token: (emit(*token), aborted.running.close())
        await beside
        assert beside.tokens == wanted[0][0] and len(aborted.tokens) == 1
        # Blocks that were filled ahead of their tokens are found under the right keys.
        assert (await local.ask(follow_up, salt="t")).prompt_tokens.local == 96

        watch.spoils_next = True
        spoiled = local.ask(PROMPT[:15], **long)
        await until(lambda: spoiled.failure)
        assert "not finite" in spoiled.failure.message and not spoiled.tokens


async def test_a_step_behind_another_is_planned_for_the_time_at_which_it_begins(monkeypatch):
    plan, leads = Scheduler.plan, {True: [], False: []}

    def plan_and_note(scheduler, begins, claim):
        leads[scheduler.oldest_step is not None].append(begins - time.monotonic())
        return plan(scheduler, begins, claim)

    monkeypatch.setattr(Scheduler, "plan", plan_and_note)
    monkeypatch.setattr(StepTimer, "expected_seconds", lambda *_: 100.0)
    monkeypatch.setattr(loop, "planning_delay", lambda *_: 0.0)
    async with local_node("overlapped", speculation=False) as local:
        await local.ask(PROMPT, max_tokens=5)
    assert max(leads[False]) <= 0 and 50 < min(leads[True]) <= max(leads[True]) <= 100


@on_each_device
async def test_on_the_triton_kernels(monkeypatch, device):
    jobs = [{"max_tokens": 4}, HOT | {"max_tokens": 3, "choices": 2, "presence_penalty": 1.0}]
    options = {"kernels": "triton", "device": device, "batch_invariant": True, "max_num_seqs": 4}
    if device == "cpu":  # the rank sizes its own memory, as it does on a GPU
        monkeypatch.setattr(host_plan, "plan_memory", lambda *_: None)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**32, 2**33))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    async with local_node("overlapped", **options) as local:
        assert local.core.engine.sampler.on_device
        found = await answers(local, jobs)
    one_step_at_a_time(monkeypatch)
    async with local_node("plain", **options) as local:
        assert await answers(local, jobs) == found
    assert list(map(len, found[0])) == [4, 6]


@pytest.mark.parametrize("late_share", [0, 0.3])
async def test_rows_under_a_grammar_run_ahead_unless_their_mask_is_late(monkeypatch, late_share):
    grammar = {"grammar": Grammar(kind="regex", text="[a-f]{40}"), "max_tokens": 60}
    jobs = [grammar, HOT | grammar | {"frequency_penalty": 1.0, "choices": 2}]
    with monkeypatch.context() as patch:
        one_step_at_a_time(patch)
        async with local_node("plain", lean=True, speculation=False) as local:
            wanted = await answers(local, jobs)
    watch, luck = Watch(monkeypatch, DeviceSampler), random.Random(0)
    monkeypatch.setattr(step_output, "_IDLE_SHARE", 10**5)
    outlast_planning(monkeypatch)
    has_mask = property(lambda state: state.mask.done() and luck.random() >= late_share)
    monkeypatch.setattr(DeviceChoice, "has_mask", has_mask)
    async with local_node("overlapped", lean=True, speculation=False) as local:
        assert await answers(local, jobs) == wanted
    assert watch.rows_ahead > (0 if late_share else 80)
