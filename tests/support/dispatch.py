"""The proxy's dispatcher under a virtual clock, with nodes that the test plays."""

from itertools import count

from msgspec.structs import replace

from benchmarks.stand_in import node_info
from protocol import wire
from protocol.jobs import (
    DEFAULT_TENANT,
    Account,
    Choice,
    Job,
    PromptTokens,
    Sampling,
    Served,
    Token,
)
from proxy.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from proxy.dispatch.tracked_job import TrackedJob
from proxy.routing.prefixes import marks_of
from proxy.settings import ProxySettings


class PlayedNode:
    def __init__(self, rig, name, status, **info):
        self.rig, self.id, self.status = rig, name, status
        self.sent, self.closed, self.frozen = [], False, False
        self.member = rig.dispatcher.join(node_info(name, **info), status, self, rig.now)

    def send(self, message):
        self.sent.append(message)

    def close(self):
        self.closed = True

    def got(self, kind):
        return [message for message in self.sent if isinstance(message, kind)]

    @property
    def job(self):
        """The last that it was given."""
        return self.got(wire.Submit | wire.StorePrompt)[-1].job

    def say(self, **frame):
        self.rig.dispatcher.receive(self.member, wire.Frame(**frame), self.rig.now)

    def report(self, **changes):
        self.status = replace(self.status, **changes)
        self.say(status=self.status)

    def serve(self, job=None, cached_tokens=0, prompt_logprobs=None, **account):
        job = job or self.job
        account = {"prompt_tokens": PromptTokens(computed=len(job.prompt))} | account
        served = Served(
            account=Account(decode_node=self.id, **account),
            cached_tokens=cached_tokens,
            prompt_logprobs=prompt_logprobs,
        )
        self.say(served=[(job.id, served)])

    def emit(self, *ids, job=None, choice=0, finish=None):
        tokens = [Token(choice, token) for token in ids]
        tokens[-1].finish = finish
        self.say(tokens=[((job or self.job).id, token) for token in tokens])

    def die(self):
        self.rig.dispatcher.leave(self.member, self.rig.now)


class Rig:
    def __init__(self, **settings):
        self.dispatcher = Dispatcher(
            ProxySettings(model="none", **{"disaggregate": "always"} | settings)
        )
        self.now = 0.0
        self.nodes = {}
        self._ids = count()

    def join(self, name, status=None, **info):
        """Names that start with "p" are prefill nodes."""
        role = "prefill" if name.startswith("p") else "decode"
        status = wire.NodeStatus(**{"role": role, "kv_blocks_free": 2**20} | (status or {}))
        self.nodes[name] = PlayedNode(self, name, status, **info)
        return self.nodes[name]

    def ask(
        self,
        prompt=(5, 6, 7),
        n=1,
        salt=None,
        group=None,
        tenant=DEFAULT_TENANT,
        priority=0,
        **sampling,
    ):
        job = Job(
            id=f"job{next(self._ids)}",
            group=group,
            prompt=list(prompt),
            sampling=Sampling(**{"seed": 1, "max_tokens": 100} | sampling),
            choices=[Choice(index) for index in range(n)],
            cache_salt=salt,
            tenant=tenant,
            priority=priority,
        )
        marks = marks_of(job.prompt, salt, self.dispatcher.router.prefixes.naming)
        tracked = TrackedJob(job, marks, self.now, lambda: None)
        self.dispatcher.admit(tracked, self.now)
        return tracked

    def node_of(self, tracked):
        return tracked.attempt and tracked.attempt.decode.link

    def finish(self, tracked, output=(9,)):
        node, job = self.node_of(tracked), tracked.attempt.job
        node.serve(job)
        node.emit(*output, job=job, finish="length")
        self.dispatcher.release(tracked, self.now)

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            for node in self.nodes.values():
                if not node.frozen:
                    node.report()
            self.dispatcher.tick(self.now)

    def metric(self, name, **labels):
        return self.dispatcher.metrics.registry.get_sample_value(f"kvrelay_{name}", labels)
