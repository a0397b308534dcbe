"""A node's ranks: the real commands and the real mover, over pretend memory, NIXL and tiers.

Steps, copies and stores touch memory as they end, so a block that is released too early is spoilt.
"""

import asyncio
from array import array
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import SimpleNamespace

from msgspec.structs import replace

from engine.errors import LoadFailure
from engine.parcels import layer_places
from engine.ranks.commands import Result
from engine.ranks.range_commands import Pack
from engine.ranks.rank import Drafted
from engine.ranks.tier_commands import handle_tiers
from engine.topology import Topology
from kv_cache.tiers.news import TierReport
from kv_cache.tiers.reader import Loaded
from protocol.peers import RankEndpoint, Region
from tests.simulation.loop import Promise, require
from tests.simulation.model import Logits, embed, through_layer, through_state
from transfer.commands import TransferCommand
from transfer.connections import Connections
from transfer.inbox import Inbox
from transfer.mover import Mover
from transfer.worker import advance

RUBBISH = -7
VALUE_BYTES = 8
"""Two planes that are each two bf16 wide, or MLA's one of four."""
INBOX_ADDRESS = 2**30


class Memory:
    """One number stands for a token's KV in one head of one layer, or for its hidden state."""

    def __init__(self, share, blocks, address):
        self.share, self.blocks, self.address = share, blocks, address
        layout, heads = self.layout, self.heads = share.layout, share.heads
        self.block_bytes = len(heads) * layout.unit_bytes
        self._unit = layout.layers_per_group * layout.block_size
        self._block = len(heads) * self._unit
        self.values = [RUBBISH] * (blocks * self._block)

    def place(self, block):
        """Of one of the node's blocks."""
        require(self.share.home.holds(block), "a block of another home")
        return self.share.home.place(block)

    def unit(self, block, local_head):
        start = block * self._block + local_head * self._unit
        return slice(start, start + self._unit)

    def layer(self, block, local_head, slot):
        start = block * self._block + local_head * self._unit + slot * self.layout.block_size
        return slice(start, start + self.layout.block_size)

    def block(self, block):
        return slice(block * self._block, (block + 1) * self._block)

    def span(self, address, length):
        start, count = (address - self.address) // VALUE_BYTES, length // VALUE_BYTES
        require(0 <= start <= len(self.values) - count, "a copy outside the memory")
        return slice(start, start + count)

    def hidden_places(self, piece):
        rows = range(piece.offset, piece.offset + len(piece.row.tokens))
        blocks, size = [*map(self.place, piece.hidden)], self._block
        return [blocks[row // size] * size + row % size for row in rows]

    def parcel_places(self, parcels):
        """(in the parcel, in the block) for each head of each block that they carry."""
        return [
            (
                self.layer(self.place(parcel.ref.block), local, index),
                self.layer(self.place(block), local, parcel.slot),
            )
            for parcel in parcels
            for index, block in enumerate(parcel.contents)
            for local in range(len(self.heads))
        ]

    def pack(self, parcels):
        for packed, unpacked in self.parcel_places(parcels):
            self.values[packed] = self.values[unpacked]
        return Result()

    def seal(self, refs):
        return [
            self.checksum(ref, head, self._held(ref, local))
            for ref in refs
            for local, head in enumerate(self.heads)
        ]

    def _held(self, ref, local_head):
        slots = range(self.layout.layers_per_group)
        layers = (self.values[self.layer(ref.block, local_head, slot)] for slot in slots)
        return [value for values in layers for value in values[: ref.tokens]]

    def unpack(self, inbox, refs, slots):
        for ref, slot in zip(refs, slots, strict=True):
            self.values[self.block(ref.block)] = inbox.values[inbox.block(slot)]
        return self.seal(refs)

    @staticmethod
    def checksum(ref, head, values):
        return hash((int.from_bytes(ref.key), ref.group, head, *values)) % 2**64


class WatchedInbox(Inbox):
    """Each reservation of a slot makes a new owner of it."""

    def __init__(self, size):
        super().__init__(size)
        self.owners = Counter()

    def _take(self, count):
        slots = super()._take(count)
        self.owners.update(slots)
        return slots


@dataclass(eq=False)
class Copy:
    write: bool
    peer: "Agent"
    spans: list
    owners: dict
    """For each slot that it lands in, who held the slot when the copy began."""
    done: bool = False
    forgotten: bool = False


class Agent:
    """NIXL. A copy still lands after its handle is released, and after a disconnect."""

    def __init__(self, world, host, cache, inbox):
        self._world, self.host, self.cache, self.inbox = world, host, cache, inbox
        self.name = f"agent{len(world.agents)}"
        world.agents[self.name] = self
        self.handles = []

    def transport(self, peer):
        return "simulated"

    def disconnect(self, agent):
        for copy in self.handles:
            copy.forgotten |= copy.peer.name == agent

    def start(self, direction, peer, spans):
        world, seconds = self._world, self._world.delay()
        if world.happens("copy refused"):
            raise LoadFailure("transport", "NIXL: the endpoint has failed")
        if world.happens("copy stalled"):
            seconds = world.rng.uniform(0.3, 1.6)
        write, other = direction == "write", world.agents[peer.agent]
        target = other if write else self
        slots = [(span[write] - INBOX_ADDRESS) // target.inbox.block_bytes for span in spans]
        owners = {slot: target.host.node.decode.inbox.owners[slot] for slot in slots}
        copy = Copy(write, other, spans, owners)
        world.loop.after(seconds, self._move, copy)
        self.handles.append(copy)
        return copy

    def finished(self, copy):
        if copy.forgotten:
            raise LoadFailure("transport", "NIXL: the peer was invalidated during the transfer")
        there = copy.peer.host.process
        if not (copy.done or there.alive) and self._world.network.passes(there, self.host.process):
            raise LoadFailure("transport", "NIXL: the peer is gone")
        return copy.done

    def release(self, copy):
        self.handles.remove(copy)

    def _move(self, copy):
        world, here, there = self._world, self.host.process, copy.peer.host.process
        if not (here.alive and there.alive):
            return
        passes = world.network.passes
        if not (here.running and there.running and passes(here, there) and passes(there, here)):
            world.loop.after(0.2, self._move, copy)
            return
        copy.done = True
        source, target = (self, copy.peer) if copy.write else (copy.peer, self)
        places, parts = [], []
        for local, remote, length in copy.spans:
            origin, place = (local, remote) if copy.write else (remote, local)
            parts.append(source.cache.values[source.cache.span(origin, length)])
            places.append(target.inbox.span(place, length))
        if world.happens("copy lost"):
            return
        if world.happens("copy damaged"):
            part = world.rng.choice(parts)
            part[world.rng.randrange(len(part))] += 1
        if len(parts) > 1 and world.happens("copy misplaced"):
            parts.reverse()
        if world.happens("copy doubled"):
            world.loop.after(world.rng.uniform(0, 0.1), target.land, places, parts)
        target.check_slots(copy)
        target.land(places, parts)

    def check_slots(self, copy):
        world, inbox = self._world, self.host.node.decode.inbox
        if copy.owners.keys() & inbox._aside:
            world.counts["late writes" if copy.write else "late reads"] += 1
        # A wrong message can name slots that were never offered, or announce them too early.
        if not (copy.write and world.suffered & {"message damaged", "message doubled"}):
            for slot, owner in copy.owners.items():
                require(slot not in inbox._free, "a free slot written")
                require(inbox.owners[slot] == owner, "a slot written that has been used again")

    def land(self, places, parts):
        for place, part in zip(places, parts, strict=True):
            self.inbox.values[place] = part


class TimedWorker:
    """Timers in place of the mover's thread."""

    def __init__(self, world):
        self._world, self._queue = world, deque()

    def submit(self, task):
        future = Promise()
        self._queue.append((task, future))
        self._world.loop.call_later(self._world.delay(), self._begin_next)
        return future

    def _begin_next(self):
        self._poll(*self._queue.popleft(), 0.005)

    def _poll(self, task, future, pause):
        if advance(task, future):
            self._world.loop.call_later(pause, self._poll, task, future, min(0.2, pause * 3))


class TimedMover(Mover):
    """The real mover, over a pretend agent."""

    def __init__(self, world, agent, timeout):
        cache, inbox = self._cache, self._inbox = agent.cache, agent.inbox
        self._worker = TimedWorker(world)
        self._connections = Connections(agent, self._worker, timeout)
        self.endpoint = RankEndpoint(
            agent=agent.name,
            metadata=b"",
            first_head=cache.heads.start,
            heads=len(cache.heads),
            cache=Region(cache.address, cache.blocks),
            inbox=Region(inbox.address, inbox.blocks),
            home=cache.share.home.number,
            homes=cache.share.home.homes,
        )


class Tiers:
    """A host tier of its own and the cluster's disk tier. Like the real ones, they verify what
    they load against the checksum that it was stored with."""

    def __init__(self, world, memory, names):
        self._world, self._memory = world, memory
        self._entries = {name: {} if name == "host" else world.disk for name in names}

    def look_up(self, tier, refs):
        def look():
            entries, down = self._entries[tier], self._world.happens("tier down")
            return [not down and all(name in entries for name in self._names(r)) for r in refs]

        return self._later(look)

    def load(self, tier, refs):
        return self._later(partial(self._load, self._entries[tier], refs))

    def store(self, refs, stamp):
        return self._later(partial(self._store, refs))

    def store_confirmed(self, refs, stamp):
        return self._later(partial(self._store, refs))

    def reports(self, doubts):
        return {name: TierReport(None, [], 0) for name in self._entries}

    def close(self):
        pass

    def _names(self, ref):
        return [(ref.key, ref.group, head) for head in self._memory.heads]

    def _load(self, entries, refs):
        world, memory = self._world, self._memory
        if world.happens("tier down"):
            return Loaded(0, "unavailable")
        if world.happens("tier entry evicted"):
            entries.pop(world.rng.choice(self._names(world.rng.choice(refs))), None)
        damaged = world.rng.choice(refs) if world.happens("tier entry damaged") else None
        for count, ref in enumerate(refs):
            block = memory.place(ref.block)
            for local, name in enumerate(self._names(ref)):
                if name not in entries:
                    return Loaded(count, "missing")
                memory.values[memory.unit(block, local)] = entries[name]
                if ref is damaged:
                    memory.values[memory.unit(block, local).start] = RUBBISH
                    del entries[name]
                    return Loaded(count, "corrupt")
        return Loaded(len(refs))

    def _store(self, refs):
        if self._world.happens("tier down"):
            return "unavailable"
        for ref in refs:
            block = self._memory.place(ref.block)
            for local, name in enumerate(self._names(ref)):
                values = self._memory.values[self._memory.unit(block, local)]
                for entries in self._entries.values():
                    entries.setdefault(name, values)
        return None

    def _later(self, work):
        future = Promise()
        self._world.loop.call_later(self._world.delay(), lambda: future.set_result(work()))
        return future


class Owner:
    """A rank that moves and stores blocks."""

    def __init__(self, world, host, cache, settings):
        inbox = Memory(cache.share, host.shape.inbox, INBOX_ADDRESS)
        self.home = cache.share.home.number
        self.agent = Agent(world, host, cache, inbox)
        self._mover = TimedMover(world, self.agent, settings.peer_timeout)
        self._tiers = Tiers(world, cache, settings.tier_names)
        self._compute = SimpleNamespace(submit=self._tiers._later)

    def handle(self, command):
        if isinstance(command, TransferCommand):
            return self._mover.handle(command)
        if isinstance(command, Pack):
            return self._tiers._later(partial(self.agent.cache.pack, command.parcels))
        return handle_tiers(self._tiers, self._compute, command)


class Ranks:
    hidden_bytes = VALUE_BYTES

    def __init__(self, world, host, settings, sampler):
        layout, size = world.scenario.layout, settings.tensor_parallel_size
        self._world, self._layout, self._sampler = world, layout, sampler
        topology = Topology((0, 1), size, settings.enable_expert_parallel)
        shares, owners = [topology.share(layout, r) for r in range(size)], topology.owners(layout)
        self._caches = [Memory(share, host.shape.blocks, 0) for share in shares]
        self._first_replicas = [shares.index(share) for share in shares]
        self.owners = [Owner(world, host, self._caches[rank], settings) for rank in owners]
        self._places = layer_places(layout)
        self._slow_from = host.shape.slow_from
        self.busy_until = 0.0
        self.draft_share = 0.05 if settings.rank_drafter else 0.0

    async def run(self, plan, sample):
        world, cost = self._world, self._world.scenario.step_cost
        seconds = cost.step + sum(cost.of_row(0, len(row.tokens)) for row in plan.rows)
        seconds += sum(len(s.row.tokens) for s in plan.slices) * cost.token / len(self._places)
        seconds *= 2 if world.loop.now > self._slow_from else 1
        self.busy_until = max(self.busy_until, world.loop.now) + seconds
        await asyncio.sleep(self.busy_until - world.loop.now)
        self._share(plan.shares)
        for source, copy in plan.copies:
            self._copy(source, copy)
        for piece in plan.slices:
            self._compute_slice(piece)
        logits, drafted = Logits(), Drafted([], [])
        for row in plan.rows:
            row = self._with_drafts(row, drafted) if row.draw else row
            logits += self._compute(row)[len(row.tokens) - row.logits :]
        return sample and sample(logits, drafted).read()

    def ask(self, command):
        answer = self._world.loop.create_future()
        asked = (owner for owner in self.owners if command.home in (None, owner.home))
        replies = [owner.handle(command) for owner in asked]

        def replied(_):
            if not answer.done() and all(reply.done() for reply in replies):
                answer.set_result([reply.result() for reply in replies])

        for reply in replies:
            reply.add_done_callback(partial(self._world.loop.call_soon, replied))
        return answer

    def _with_drafts(self, row, drafted):
        """Like a real drafter, it may stop early."""
        draw, most = row.draw, self._world.rng.choice((0, 1, row.drafts, row.drafts, row.drafts))
        drafts = self._world.guess(draw.seed, draw.choice, draw.position, most)
        drafted.counts.append(len(drafts))
        drafted.tokens.extend(drafts)
        return replace(row, tokens=row.tokens[: -row.drafts] + drafts, logits=1 + len(drafts))

    def _holding(self, block):
        return [cache for cache in self._caches if cache.share.home.holds(block)]

    def _copy(self, source, copy):
        for origin, target in zip(self._holding(source), self._holding(copy), strict=True):
            self._world.counts["copies between homes"] += origin is not target
            values = origin.values[origin.block(origin.place(source))]
            target.values[target.block(target.place(copy))] = values

    def _share(self, blocks):
        for cache, first in zip(self._caches, self._first_replicas, strict=True):
            owner = self._caches[first]
            for block in blocks if cache is not owner else ():
                cache.values[cache.block(block)] = owner.values[cache.block(block)]

    def _compute(self, row):
        tokens = [self._sampler.last[-1 - token] if token < 0 else token for token in row.tokens]
        if row.tokens[0] < 0:
            self._world.counts["rows run ahead"] += 1
        hidden = embed(tokens, row.start)
        if row.state:
            hidden = self._through_state(row, hidden)
        for layer in range(len(self._places)):
            hidden = self._through_layer(layer, row, hidden)
        return hidden

    def _through_state(self, row, hidden):
        """A unit repeats its one number, on each replica. Any that differs spoils the state."""
        self._world.counts["states advanced"] += 1
        heads = [[[] for _ in array("i", row.state)] for _ in range(self._layout.kv_heads)]
        for cache in self._caches:
            for local, head in enumerate(cache.heads):
                for copies, block in zip(heads[head], array("i", row.state), strict=True):
                    copies.append((cache.values, cache.unit(block, local)))

        def read(copies):
            numbers = {number for values, unit in copies for number in values[unit]}
            return numbers.pop() if len(numbers) == 1 else RUBBISH

        state = [[read(copies) if row.start else 0 for copies in head] for head in heads]
        hidden = through_state(hidden, state)
        for copies, number in zip(chain(*heads), chain(*state), strict=True):
            for values, unit in copies:
                values[unit] = [number] * (unit.stop - unit.start)
        return hidden

    def _compute_slice(self, piece):
        self._world.counts["parcels unpacked"] += len(piece.parcels)
        self._share([parcel.ref.block for parcel in piece.parcels])
        for parcel in piece.parcels:
            for cache in self._holding(parcel.ref.block):
                for packed, unpacked in cache.parcel_places([parcel]):
                    cache.values[unpacked] = cache.values[packed]
        if (row := piece.row).tokens:
            first = self._holding(piece.hidden[0])[0]
            places = first.hidden_places(piece)
            hidden = embed(row.tokens, row.start)
            if piece.layer:
                hidden = [first.values[place] for place in places]
            hidden = self._through_layer(piece.layer, row, hidden)
            for place, state in zip(places, hidden, strict=True):
                first.values[place] = state

    def _through_layer(self, layer, row, hidden):
        group, slot = self._places[layer]
        window, size = self._layout.groups[group].window, self._layout.block_size
        first = max(0, row.start - window + 1) if window else 0
        blocks = array("i", row.tables[group])[
            first // size : -(-(row.start + len(hidden)) // size)
        ]
        require(min(blocks) >= 0, "a step attends to a block that was dropped")
        by_head, targets, own = {}, [], first % size + row.start - first
        for cache in self._holding(blocks[-1]):
            for local, head in enumerate(cache.heads):
                places, values = [], []
                for block in blocks:
                    span = cache.layer(cache.place(block), local, slot)
                    places += range(span.start, span.stop)
                    values += cache.values[span]
                values = values[first % size : own]
                if by_head.setdefault(head, values) != values:  # replicas that disagree
                    by_head[head][:] = [RUBBISH] * len(values)
                targets.append((cache.values, places[own:], by_head[head]))
        hidden = through_layer(hidden, window, list(by_head.values()))
        for memory, places, values in targets:
            for place, value in zip(places, values[-len(hidden) :], strict=False):
                memory[place] = value
        return hidden
