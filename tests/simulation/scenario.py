"""What a seed decides before the cluster starts: its shape, its traffic and its faults."""

from dataclasses import dataclass, field
from math import inf
from random import Random

from msgspec.structs import replace

from engine.speculation.config import SpeculativeConfig
from kv_cache.layout import KVLayout, StateLayout, group_layers
from kv_cache.manager import blocks_to_serve
from protocol.jobs import Choice, Grammar, Job, Sampling
from protocol.step_cost import StepCost
from proxy.routing import POLICIES
from tests.simulation.model import VOCAB, right_answer

CONTEXT = 40
WINDOWS = ([None], [None] * 2, [None] * 3, [None, 6], [9, None, 9, 9, None], [5, 5], [1, 12])
"""For each layer of a model."""

THEMES = (None, None, None, None, "switches", "splits", "splits", "moves")
"""What the targets, the caches and the traffic of a seed are chosen to bring about."""

SPECULATION = (
    {"speculation": False},
    {"speculation": True},
    {"speculation": True, "speculative_config": SpeculativeConfig(method="mtp")},
)
"""Each node has one of these, so streams pass between nodes that speculate differently."""

EVENTS = (
    *("crash", "host lost", "freeze", "partition", "reset", "hung step", "drain", "switch"),
    *("proxy crash", "proxy freeze", "id taken"),
)
"""Faults that come at a set time."""

HAZARDS = (
    *("message doubled", "message damaged"),
    *(
        "copy refused",
        "copy stalled",
        "copy lost",
        "copy damaged",
        "copy misplaced",
        "copy doubled",
    ),
    *("tier down", "tier entry evicted", "tier entry damaged"),
)
"""Faults that strike each message, copy or tier call with some chance."""


@dataclass
class Shape:
    name: str
    role: str
    blocks: int
    """In each home."""
    inbox: int
    on_device: bool
    options: dict
    slow_from: float = inf
    """From this time on, its steps take twice as long."""


@dataclass
class Order:
    """One client's request."""

    at: float
    job: Job
    right: dict = field(repr=False)
    scores: list | None = field(repr=False)
    proxy: int = 0
    leaves_after: float | None = None
    stops_choice: int | None = None
    lease: str | None = None
    """Another router sends it to the nodes, and the voucher is used, dropped, or used twice."""


@dataclass
class Event:
    at: float
    kind: str
    host: int
    """Its place among the nodes or the proxies."""
    seconds: float


class Scenario:
    def __init__(self, rng, seed):
        self._rng, self._drafts_rng = rng, Random(f"drafts {seed}")
        pick, chance = rng.choice, lambda share: rng.random() < share
        self.layout = KVLayout(
            block_size=pick((2, 4, 4, 4, 8)),
            kv_heads=pick((1, 1, 2)),
            planes=2,
            width=2,
            groups=group_layers(pick(WINDOWS)),
            config="config",
            weights="weights",
        )
        self.step_seconds = pick((0.001, 0.004, 0.01))
        self.latency = pick((0.0005, 0.002, 0.008))
        self.proxies = 1 + chance(0.12)
        self.proxy_options = {
            "transfer": pick(("push", "push", "push", "pull", "pull", "store")),
            "disaggregate": "auto" if chance(0.25) else "always",
            "ttft_target": pick((1, 10_000 * self.step_seconds, 2000)),  # in milliseconds
            "itl_target": pick((1100 * self.step_seconds, 2000 * self.step_seconds, 100)),
            "routing_policy": pick(list(POLICIES)),
            "max_queued_requests": 1 if chance(0.1) else 100,
            "max_retries": pick((1, 3, 3)),
        }
        self.theme = pick(THEMES)
        if self.theme != "splits" and seed % 4 == 2:  # a model with a state of 1, 3 or 5 blocks
            state = StateLayout(1 + 2 * (seed % 3), self.layout.unit_bytes)
            self.layout = replace(self.layout, state=state)
        if seed % 8 == 7:  # MLA, whose cache most nodes then divide among homes
            self.layout = replace(self.layout, kv_heads=1, planes=1, width=4)
        if self.theme:
            self.proxy_options |= {"disaggregate": "auto", "transfer": pick(("push", "pull"))}
        if self.theme == "splits":
            self.proxy_options["ttft_target"] = 1
        step = self.step_seconds
        self.step_cost = StepCost(step=step, stream=step / 8, token=step / 8)
        if self.theme == "moves":  # A few streams crowd a node, and outlast the proxy's ticks.
            self.step_cost = StepCost(step=step, stream=0.015, token=step / 8)
            self.proxy_options |= {"ttft_target": 2000, "itl_target": pick((70, 85))}
        self.policy = "fail" if chance(0.15) else "recompute"
        prefill, decode = pick(((1, 1), (1, 1), (1, 1), (1, 2), (1, 2), (2, 1), (2, 2), (0, 2)))
        if self.theme == "switches":  # A pool never gives up its last node.
            prefill, decode = pick(((1, 2), (2, 1), (1, 3), (3, 1)))
        self.shapes = [self._shape(f"p{index}", "prefill") for index in range(prefill)]
        self.shapes += [self._shape(f"d{index}", "decode") for index in range(decode)]
        if self.theme == "moves":
            self.shapes[-1].slow_from = rng.uniform(0.0, 0.2)

        self.orders, self._texts = [], []
        spread = 0.5 if self.theme == "splits" else pick((0.005, 0.05, 0.2))
        count = rng.randint(4 if self.theme == "moves" else 2, 6)
        if self.theme == "switches":  # The traffic has to outlast several of the nodes' reports.
            spread, count = 2.0, 10 + count
        for _ in range(count):
            self.orders.append(self._order(rng.uniform(0, spread)))
        self.events, self.hazards = [], {}
        if chance(0.75):
            self._add_faults()

    def new_order(self, name, prompt, choices=1, salt=None, at=0.0, **sampling):
        job = Job(
            id=name,
            request_id=name,
            prompt=prompt,
            sampling=Sampling(**{"seed": 0, "max_tokens": 1} | sampling),
            choices=[Choice(index) for index in range(choices)],
            cache_salt=salt,
        )
        return Order(at, job, *right_answer(self.layout, job))

    def _shape(self, name, role):
        rng, pick = self._rng, self._rng.choice
        chunk, groups = pick((4, 8, 16, 16, 64)), len(self.layout.groups)
        least = blocks_to_serve(self.layout, CONTEXT, chunk)
        options = {
            "max_num_batched_tokens": chunk,
            "max_num_seqs": pick((4, 8) if self.theme == "moves" else (1, 2, 4, 8, 8)),
            "tensor_parallel_size": pick((1, 1, 1, 2)),
            "kv_load_failure_policy": self.policy,
            "cpu_cache": rng.random() < 0.15,
            "disk_cache": self.proxy_options["transfer"] == "store" or rng.random() < 0.15,
            **self._drafts_rng.choice(SPECULATION),
        }
        blocks = int(least * pick((1.3, 4, 4, 6) if self.theme else (1, 1, 1.3, 2, 4)))
        if self.layout.planes == 1 and rng.random() < 0.8:
            options |= {"tensor_parallel_size": pick((2, 2, 3)), "enable_expert_parallel": True}
            options["cpu_cache"] = rng.random() < 0.7
        inbox = pick((groups, 4 * groups, least, 2 * least, 2 * least))
        return Shape(name, role, blocks, inbox, rng.random() < 0.25, options)

    def _order(self, at):
        rng, pick = self._rng, self._rng.choice
        most = pick((5, 14, 22, 22) if self.theme == "moves" else (1, 2, 3, 5, 8, 14))
        # Part or all of an earlier prompt and its answer, as in a chat.
        known = pick(self._texts) if self._texts and rng.random() < 0.5 else []
        prompt = known[: pick((len(known), rng.randint(0, len(known))))]
        prompt += [rng.randrange(VOCAB) for _ in range(rng.randint(not prompt, 8 if known else 26))]
        if known and rng.random() < 0.2:  # the same blocks after another beginning
            prompt[rng.randrange(len(prompt))] = 0
        order = self.new_order(
            f"r{len(self.orders)}",
            prompt[: CONTEXT - most],
            choices=pick((1, 1, 1, 1, 2, 3)),
            salt="salt" if rng.random() < 0.1 else None,
            at=at,
            seed=rng.randrange(2**32),
            max_tokens=most,
            top_k=self._drafts_rng.choice((0, 0, 1, 2)),
            prompt_logprobs=0 if rng.random() < 0.08 else None,
            grammar=Grammar("regex", ".*") if rng.random() < 0.1 else None,
        )
        if rng.random() < 0.2:
            sampling = replace(order.job.sampling, stop_token_ids=[pick(order.right[0]).id])
            order.job = replace(order.job, sampling=sampling)
            order.right, _ = right_answer(self.layout, order.job)
        self._texts.append(order.job.prompt + [token.id for token in order.right[0]])
        order.proxy = rng.randrange(self.proxies)
        if rng.random() < 0.15:
            order.leaves_after = self._a_while()
        if rng.random() < 0.1:
            order.stops_choice = pick(order.job.choices).index
        if rng.random() < 0.08:
            order.lease = pick(("used", "used", "used", "used", "dropped", "used twice"))
        return order

    def _add_faults(self):
        rng = self._rng
        for _ in range(rng.choice((0, 1, 1, 1, 2, 2, 3, 5))):
            at = rng.choice(self.orders).at + self._a_while()
            seconds = rng.uniform(1.1, 2.8) if rng.random() < 0.45 else rng.uniform(0.01, 0.4)
            kind = rng.choice(EVENTS)
            host = rng.randrange(self.proxies if "proxy" in kind else len(self.shapes))
            self.events.append(Event(at, kind, host, seconds))
            if rng.random() < 0.5:  # traffic that meets whatever the fault leaves behind
                self.orders.append(self._order(max(at, at + seconds - self._a_while())))
        stored = self.proxy_options["transfer"] == "store"
        hazards = [kind for kind in HAZARDS if not (stored and "copy" in kind)]
        for kind in rng.sample(hazards, rng.choice((0, 1, 2, 3) if self.events else (1, 2, 4))):
            self.hazards[kind] = rng.choice((0.02, 0.08) if "message" in kind else (0.1, 0.4))

    def _a_while(self):
        """Up to about the life of a request."""
        return self._rng.random() * 12 * (self.step_seconds + self.latency)

    def __str__(self):
        parts = (
            self.layout,
            self.theme,
            self.proxy_options,
            *self.shapes,
            *self.orders,
            *self.events,
        )
        return "\n".join(map(str, (*parts, self.hazards)))
