"""Clients, which check every token, and that every error has a reason."""

import asyncio

from msgspec.structs import replace

from protocol.errors import ApiError
from proxy.dispatch.tracked_job import SUSPECT_AFTER_NODES_LOST
from tests.simulation.hosts import NODE_WAIT_TIMEOUT
from tests.simulation.loop import require

RECOVERY_SECONDS = 2.0
"""For a node to notice that an outage is over, and to dial again."""


async def place(world, order):
    """Returns how the request was served, if it was."""
    await asyncio.sleep(order.at)
    if order.lease:
        return await _route_by_lease(world, order)
    return await _call(world, world.proxies[order.proxy], order)


async def _route_by_lease(world, order):
    """As vllm-router does, with no proxy: one token on one node, then the rest on another."""
    first, second = world.rng.sample(world.nodes, 2)
    job = order.job
    leg = world.scenario.new_order(f"{job.id}-prefill", job.prompt, salt=job.cache_salt)
    leg.job = replace(leg.job, kv_transfer_params={"do_remote_decode": True})
    leg.leaves_after = order.leaves_after
    served = await _call(world, first, leg)
    if served is None:
        return None
    world.counts[f"lease {order.lease}"] += 1
    if order.lease == "dropped":
        return None
    # Leases can fill a node while their decode nodes are full of requests that wait for it.
    world.contended = True
    order.job = replace(job, kv_transfer_params=served.kv_transfer_params)
    if order.lease == "used twice":
        world.disturb("voucher replayed")
        prompt = world.rng.choice((job.prompt, job.prompt[::-1]))
        again = world.scenario.new_order(f"{job.id}-again", prompt)
        again.job = replace(again.job, kv_transfer_params=served.kv_transfer_params)
        calls = (_call(world, world.rng.choice(world.nodes), again), _call(world, second, order))
        return (await asyncio.gather(*calls))[1]
    return await _call(world, second, order)


async def _call(world, host, order):
    process, name = host.process, order.job.id
    served, outcome = None, "lost its server"
    if process.alive:
        world.open_requests.add(name)
        reading = process.spawn(_read(world, host.backend, order))
        await asyncio.wait(
            [reading, process.death], timeout=order.leaves_after, return_when="FIRST_COMPLETED"
        )
        if reading.done():
            served, outcome = reading.result()
        elif process.alive:
            reading.cancel()
            outcome = "hung up"
        world.open_requests.discard(name)
    world.say(f"{name} {outcome}")
    if not world.calm:
        world.counts[f"requests {outcome}"] += 1
    return served


async def _read(world, backend, order):
    job, stream = order.job, None
    missing = {choice: list(tokens) for choice, tokens in order.right.items()}
    stopped = None
    try:
        stream = await backend.start(job)
        async for batch in stream:
            for token in batch:
                if token.choice == stopped:
                    continue
                right = missing[token.choice].pop(0) if missing[token.choice] else None
                require(token == right, f"wrong token for {job.id}: {token}, not {right}")
            if order.stops_choice is not None and stopped is None:
                stopped = order.stops_choice
                stream.stop(stopped)
                missing[stopped] = []
        require(not any(missing.values()), f"{job.id} ended early, without an error")
        _check_account(world, order, stream.served)
        return stream.served, "answered"
    except ApiError as error:
        failure = error.failure
        require(
            failure.message and _has_reason(world, failure),
            f"{job.id} failed without a reason: {failure}",
        )
        return None, f"failed with {failure.code}"
    finally:
        if stream is not None:
            stream.close()


def _check_account(world, order, served):
    job, account = order.job, served.account
    require(served.prompt_logprobs == order.scores, f"wrong prompt logprobs for {job.id}")
    counts = [getattr(account.prompt_tokens, n) for n in account.prompt_tokens.__struct_fields__]
    adds_up = min(counts) >= 0 and sum(counts) == len(job.prompt)
    require(adds_up, f"the account of {job.id} does not add up: {account}")
    drafts, tokens = account.speculation, sum(map(len, order.right.values()))
    require(
        drafts.accepted <= drafts.drafted and (world.disturbed or drafts.accepted < tokens),
        f"the drafts of {job.id} do not add up: {account}",
    )
    # Recomputing and moving hide faults, so without one there must be neither.
    require(
        (world.faults.outages or not account.failovers)
        and (world.disturbed or world.contended or not account.load_failures),
        f"{job.id} fell back without a reason: {account}",
    )


def _has_reason(world, failure):
    """By what was really done to the cluster, not by what it believes."""
    scenario, outages = world.scenario, world.faults.outages
    losses = sum(len(outage.nodes) for outage in outages)
    match failure.code:
        case "overloaded":
            return len(world.open_requests) > scenario.proxy_options["max_queued_requests"]
        case "kv_load_failed":
            return scenario.policy == "fail" and (world.disturbed or world.contended)
        case "draining":
            return any(event.kind == "drain" for event in scenario.events)
        case "node_stalled":
            return bool(outages)
        case "node_lost":
            return losses > scenario.proxy_options["max_retries"]
        case "no_node" if "went down" in failure.message:
            return losses >= SUSPECT_AFTER_NODES_LOST
        case "no_node":
            since = world.loop.now - NODE_WAIT_TIMEOUT
            lately = [outage for outage in outages if outage.end + RECOVERY_SECONDS > since]
            out = {node for outage in lately for node in outage.nodes}
            return len(out) == len(scenario.shapes)
    return False
