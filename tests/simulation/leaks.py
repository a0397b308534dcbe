"""What an idle cluster must not hold."""

from collections import Counter

STANDING_TASKS = {
    *("EngineLoop.run", "Node.watch_progress", "_drain", "Event.wait", "report_holdings"),
    *("stay_joined", "_dial", "Session._announce_draining", "Catalog.keep_time"),
    *("Network._serve", "ReceivingLink._run", "Link._read", "Link._write", "Link._beat"),
}


def leaks(world):
    for host in world.nodes:
        yield from _named(host, _held_by_node(host))
    for host in world.proxies:
        yield from _named(host, _held_by_proxy(host.dispatcher))
    pairs = Counter(
        (end.process.name, end.other.process.name) for end in world.network.ends[::2] if end.open
    )
    yield from (f"{a} has {count} links to {b}" for (a, b), count in pairs.items() if count > 1)


def _named(host, held):
    tasks = (task.get_coro().__qualname__ for task in host.process.tasks if not task.done())
    held["tasks"] = [name for name in tasks if name not in STANDING_TASKS]
    return (f"{host.process.name} holds {what}: {much}" for what, much in held.items() if much)


def _held_by_node(host):
    node, scheduler = host.node, host.node.core.engine._scheduler
    dialled = [task for task in node.decode._peers._links.values() if task.done()]
    return {
        "blocks": scheduler.cache.pool.in_use,
        "inbox slots": node.decode.inbox.size - node.decode.inbox.free,
        "requests": len(scheduler.active) + len(scheduler.waiting) + len(node.jobs),
        "exports": len(node.prefill._exports.live),
        "leases": len(node.prefill._leases._held),
        "ranges": len(node.core.engine.ranges._open),
        "loads": len(scheduler._sources._tasks),
        "NIXL handles": sum(len(owner.agent.handles) for owner in host.ranks.owners),
        "writes": node.prefill._permits.writing,
        "incoming hand-offs": sum(len(t.result()._incoming) for t in dialled if not t.exception()),
        "outgoing hand-offs": sum(
            len(link._exports) + len(link._sending) + len(link._writes)
            for link in host.sending_links
        ),
    }


def _held_by_proxy(dispatcher):
    attempts, members = dispatcher.attempts, dispatcher.fleet.members.values()
    return {
        "jobs": len(dispatcher.jobs) + len(dispatcher.queue) + len(dispatcher.failover.displaced),
        "queued tokens": dispatcher.queue.tokens,
        "tenants with jobs": list(dispatcher.queue.shares.present),
        "attempts": len(attempts.by_job) + len(attempts.on_trial),
        "load on nodes": [m.id for m in members if m.own_streams or m.own_queued or m.arriving],
    }
