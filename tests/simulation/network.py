"""Connections as TCP gives them: in order, and losing messages only as they break.

A damaged or doubled message stands for a fault in the sender, or in what lies between the two.
"""

import asyncio
from collections import Counter, deque
from urllib.parse import urlsplit

import msgspec

from protocol.link import LinkError, PeerFrozen, PortClosed
from protocol.wire import REFUSED_RETRY_SECONDS
from tests.simulation.loop import PROCESS

HANG_UP = None


class End:
    """One end of a connection: a `Socket` to the dialler, and a WebSocket to the route."""

    server_shut_down = False

    def __init__(self, network, process, between_nodes):
        self._network, self._world = network, network.world
        self.process, self.between_nodes = process, between_nodes
        self.other = None
        self.open = True
        self.in_flight, self.arrived = deque(), deque()
        self.held = 0
        """Messages that a partition has kept from this end."""
        self._waiter = None

    async def send(self, data):
        if not self.open:
            raise LinkError("the connection closed")
        self._post(self._network.tampered(self, data))

    async def receive(self):
        while not self.arrived:
            if not self.open:
                raise LinkError("the connection closed")
            self._waiter = self._world.loop.create_future()
            await self._waiter
        return self.arrived.popleft()

    def abort(self):
        if self.open:
            self.arrived.clear()
            self.forget()
            self._post([HANG_UP])

    def forget(self):
        """Close without a word. The other end learns of it when it next sends."""
        self.open = False
        self._wake()

    def lose_in_flight(self):
        self._world.counts["messages lost"] += len(self.in_flight)
        self.in_flight.clear()

    def arrive(self):
        if not self.in_flight:
            return
        if not self._network.passes(self.other.process, self.process):
            self.held += 1
            return
        messages = self.in_flight.popleft()
        if messages[0] is HANG_UP:
            self.forget()
        elif not self.open:
            self._post([HANG_UP])
        else:
            self._world.record(messages[0])
            if self._world.verbose:
                self._describe(messages)
            self.arrived.extend(messages)
            self._wake()

    def _post(self, messages):
        self.other.in_flight.append(messages)
        self._world.loop.after(self._world.delay(), self.other.arrive)

    def _wake(self):
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _describe(self, messages):
        for data in messages:
            try:
                message = msgspec.msgpack.decode(data)
            except msgspec.DecodeError:
                message = {"type": "rubbish"}
            if message["type"] != "Beat" and message.keys() != {"type", "status"}:
                self._world.say(f"{self.other.process.name} > {self.process.name} {message}"[:400])


class Served:
    """An `End` as Starlette hands it to a route."""

    def __init__(self, end):
        self._end = end

    async def accept(self):
        pass

    async def close(self):
        self._end.abort()

    async def send_bytes(self, data):
        try:
            await self._end.send(data)
        except LinkError as error:
            raise RuntimeError("the connection closed") from error

    async def receive(self):
        try:
            return {"type": "websocket.receive", "bytes": await self._end.receive()}
        except LinkError:
            return {"type": "websocket.disconnect"}


class Network:
    def __init__(self, world):
        self.world = world
        self.routes = {}
        """By host name: the process that listens there, and what serves a connection."""
        self.ends = []
        self._cuts = Counter()

    def passes(self, source, target):
        return not self._cuts or (source.name, target.name) not in self._cuts

    def cut(self, paths):
        self._cuts += Counter(paths)

    def mend(self, paths):
        self._cuts -= Counter(paths)
        for end in self.ends:
            if end.held:
                # TCP backs off, so a connection may stay silent after its path is back.
                again = self.world.rng.choice((0.0, 0.0, 0.2, 0.8))
                for _ in range(end.held):
                    self.world.loop.after(again, end.arrive)
                end.held = 0

    def reset(self, end):
        for side in (end, end.other):
            side.lose_in_flight()
        end.forget()
        if self.world.chance(0.5):
            end.other.forget()

    def process_ended(self, process):
        for end in self.ends:
            if end.process is process:
                end.abort()

    async def dial(self, url, secret, seconds, address=None):
        world, caller, host = self.world, PROCESS.get(), urlsplit(url).hostname
        deadline = world.loop.now + seconds
        await asyncio.sleep(world.delay())
        while True:
            process, serve = self.routes[host]
            if reached := self.passes(caller, process) and self.passes(process, caller):
                if serve is None or not process.alive:
                    raise PortClosed("connection refused")
                if process.running:
                    break
            if world.loop.now >= deadline:
                raise (PeerFrozen if reached else LinkError)("timed out during opening handshake")
            await asyncio.sleep(0.25)
        between_nodes = not host.startswith("proxy")
        ours, theirs = End(self, caller, between_nodes), End(self, process, between_nodes)
        ours.other, theirs.other = theirs, ours
        self.ends += ours, theirs
        process.spawn(self._serve(serve, theirs))
        return ours

    async def _serve(self, serve, end):
        try:
            await serve(Served(end))
        finally:
            end.abort()

    def tampered(self, end, data):
        world = self.world
        if world.strikes("message doubled"):
            # Tokens carry no position: only the connection keeps them from coming twice.
            message = msgspec.msgpack.decode(data)
            if end.between_nodes or not {"served", "tokens"} & message.keys():
                world.disturb("message doubled")
                if message["type"] == "Join":  # the second is no frame, and so ends the link
                    world.faults.note_outage(end.process, 0)
                return [data, data]
        elif world.strikes("message damaged"):
            world.disturb("message damaged")
            if not end.between_nodes:
                node = end.other if end.process.name.startswith("proxy") else end
                refused = msgspec.msgpack.decode(data)["type"] == "Join"
                world.faults.note_outage(node.process, REFUSED_RETRY_SECONDS if refused else 0)
            return [self._damaged(data)]
        return [data]

    def _damaged(self, data):
        rng, message = self.world.rng, msgspec.msgpack.decode(data)
        match message["type"], rng.randrange(4):
            case "Chunk", 0:
                rng.choice(message["checksums"])[rng.randrange(message["count"])] ^= 1
            case "Chunk", 1:
                message["count"] += rng.choice((-1, 1))
            case "Chunk", 2 if message.get("blocks"):
                message["blocks"][rng.randrange(message["count"])] = rng.randrange(64)
            case "Begin", 0:
                message["tokens"][rng.randrange(len(message["tokens"]))] += 1
            case "Begin", 1 if message.get("slots"):
                message["slots"][rng.randrange(len(message["slots"]))] = rng.randrange(16)
            case _:
                return data[: rng.randrange(len(data))]
        return msgspec.msgpack.encode(message)
