"""The link between a node and a proxy: one WebSocket, one MessagePack message per frame.

The node dials `LINK_PATH` over the cluster's TLS (`protocol.tls`) and sends `Join`. The proxy
answers `Welcome` or `Refused`. From then on each side sends something at least every
`BEAT_SECONDS`, and a node's jobs end with the link that brought them. Unknown fields are ignored,
so that a fleet can upgrade node by node.
"""

from typing import Any, Literal

from msgspec import Struct

from protocol.errors import Failure
from protocol.jobs import Job, Served, Speculation, Token
from protocol.rollout import Rule
from protocol.step_cost import StepCost

PROTOCOL_VERSION = 2
LINK_PATH = "/cluster/link"
BEAT_SECONDS = 0.5
REFUSED_RETRY_SECONDS = 5.0
MAX_MESSAGE_BYTES = 256 * 2**20
ROLE_DWELL_SECONDS = 10.0
"""A node keeps a role that the load gave it for at least this long."""

Role = Literal["prefill", "decode"]


class NodeInfo(Struct, frozen=True, kw_only=True):
    """What stays the same for the life of a node's process."""

    id: str
    incarnation: str
    """Random, and new with every start."""
    url: str
    """Where peers reach its HTTP app."""
    pid: int
    model: str
    revision: str | None = None
    names: list[str] = []
    """Its --served-model-name, if it has one."""
    tokenizer: str
    """`api.model.files.ModelFiles.digest`."""
    description: str | None = None
    """The digest of its answer to `Describe`. Without one, it relies on the proxy's own files."""
    layout: dict[str, Any]
    """Its `KVLayout` as plain values, which `kv_cache.keys.fingerprint` takes."""
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_blocks: int
    kernels: str
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    expert_parallel: bool = False
    hosts: int = 1
    tiers: list[str] = []
    """Any of "host", "disk" and "remote"."""
    state_tokens: int = 0
    """The tokens whose KV takes as much room as a sequence's recurrent state, if it has one."""
    snapshot_stride: int = 0
    """An answer leaves a snapshot of that state at each multiple of this position."""
    drafter: str | None = None
    """A digest of its draft model or head. Two nodes with the same one hand its KV off too."""
    # A vLLM worker has none of these abilities, and not every model's prompts can be split.
    follows_targets: bool = False
    answers_probes: bool = True
    computes_ranges: bool = False
    reports_holdings: bool = False


class Schedule(Struct, frozen=True, kw_only=True):
    """A node's work, in seconds where that is not said otherwise."""

    cost: StepCost
    streams: int = 0
    """The answers that it writes or is about to. Only a fair share of each request's counts."""
    context: int = 0
    """Their tokens."""
    on_time: float = 0.0
    """What is left of the prompts that can still meet their first-token target."""
    late: float = 0.0
    """What is left of the other prompts."""
    spent_on_prompts: float = 0.0
    spent_on_streams: float = 0.0
    """What their rows have added to its steps since it started."""

    @property
    def prefill_rate(self) -> float:
        """Tokens a second, of a new prompt of 512."""
        return 512 / (self.cost.step + self.cost.of_row(0, 512))

    @property
    def step_seconds(self) -> float:
        """The time of a step of its streams, or of one."""
        streams = max(1, self.streams)
        return self.cost.step + streams * self.cost.of_stream(self.context / streams)


class NodeStatus(Struct, frozen=True, kw_only=True):
    role: Role
    role_pinned: bool = False
    """An operator has set its role, so the load does not change it."""
    role_seconds: float = 0.0
    """For how long it has had its role."""
    role_reason: str | None = None
    """Why the load gave it this role, if it did."""
    draining: bool = False
    """It takes no new jobs, and ends once the proxies have moved or finished what it has."""
    unhealthy: str | None = None
    """Why its health check fails."""
    running: int = 0
    waiting: int = 0
    queued_tokens: int = 0
    """Prompt tokens that it has yet to compute itself."""
    kv_blocks_in_use: int = 0
    kv_blocks_free: int = 0
    inbox_set_aside: int = 0
    prefill_rate: float | None = None
    """Measured prompt tokens a second."""
    step_seconds: float | None = None
    """Measured time of a step that only decodes."""
    schedule: Schedule | None = None
    transfer_rate: float | None = None
    """Measured tokens a second of KV arriving from peers."""
    links: dict[str, str] = {}
    """By peer id, what carries KV: "tls", or the transport that UCX chose."""


class Message(Struct, tag=True, kw_only=True, omit_defaults=True):
    pass


class FromPeer(Message):
    """The decode node asks this prefill node for the KV that it lacks."""

    id: str
    url: str
    transfer: Literal["push", "pull"]
    tiers: list[str] = []
    lease: str | None = None
    """Set if the peer already holds the blocks, as it does behind another router."""
    holds: int | None = None
    """Ask only for this many tokens, which the peer has cached. A stream moves this way."""


class PromptRange(Struct, frozen=True):
    """One node's part of a split prompt. It starts where the range before it ends."""

    id: str
    url: str
    end: int


class FromRanges(Message):
    """These nodes compute a range of the prompt each, at once, and pass KV on layer by layer.

    The decode node computes what lies after the last range, which may be only the last token.
    """

    ranges: list[PromptRange]
    transfer: Literal["push", "pull"] = "push"


class FromStore(Message):
    """This prefill node has confirmed the KV, partial last block included, in a shared tier."""

    id: str
    cached_tokens: int = 0
    seconds: float = 0.0


# Proxy to node.


class Welcome(Message):
    protocol: int


class Refused(Message):
    reason: str
    rules: dict[str, Rule] = {}


class Describe(Message):
    """Before `Welcome`, a proxy that lacks the node's tokenizer or template asks for them."""


class Rules(Message):
    """By model, what an operator has decided. It goes both ways, whenever that changes."""

    rules: dict[str, Rule]


class Beat(Message):
    pass


class Submit(Message):
    """Run a job, whatever the role. The answer is `served` and then tokens, or `failed`."""

    job: Job
    handoff: FromPeer | FromRanges | FromStore | None = None


class StorePrompt(Message):
    """Put the KV of `handoff_tokens(job)` in a shared tier. Answered by `stored` or `failed`."""

    job: Job


class Abort(Message):
    job: str
    choice: int | None = None


class Drain(Message):
    pass


class Switch(Message):
    role: Role
    reason: str | None = None
    """Why the load demands it. None is an operator's order."""


class ProbeLink(Message):
    """Have the node at `url` push random blocks to this one, and pull some. See `Probed`."""

    id: str
    url: str


class ProbeStore(Message):
    """One step in handing random blocks, named after `seed`, through a tier. See `Probed`."""

    id: str
    step: Literal["store", "load", "delete"]
    seed: str


class ResetCache(Message):
    """Forget the cached KV. The answer is a `Probed` without measurements."""

    id: str
    with_tiers: bool


class WatchHoldings(Message):
    """Report the `most` latest marks of each cache and tier, and from then on every change."""

    most: int


ToNode = (
    Welcome
    | Refused
    | Describe
    | Rules
    | Beat
    | Submit
    | StorePrompt
    | Abort
    | Drain
    | Switch
    | ProbeLink
    | ProbeStore
    | ResetCache
    | WatchHoldings
)

# Node to proxy.


class Join(Message):
    protocol: int
    info: NodeInfo
    status: NodeStatus
    rules: dict[str, Rule] = {}
    was_refused: bool = False
    """The last answer that it had from any proxy was `Refused`."""


class Description(Message):
    data: bytes
    """An `api.description.ModelDescription`."""


class Measurement(Struct, frozen=True, kw_only=True):
    """Blocks that were moved, and that arrived with the right checksums."""

    way: Literal["push", "pull", "store", "load"]
    bytes: int
    seconds: float
    transports: list[str]
    """What UCX used between each two ranks, or the tiers."""


class Probed(Struct, kw_only=True):
    measurements: list[Measurement] = []
    cause: str | None = None
    """What went wrong: a cause of load failures, "busy", or "undeleted" for entries in a tier."""
    detail: str = ""
    rdma_devices: dict[str, list[str]] = {}
    """By node id."""


OWN_STORE = ""
"""A node's paged cache and host tier. Any other store is a disk or remote tier, and has the same
name on all nodes that share it."""


class Changes(Struct, omit_defaults=True):
    """The keys of marks (`kv_cache.keys`) in one store."""

    held: list[bytes] = []
    """New, or used again. The most recently used comes last."""
    dropped: list[bytes] = []


class Frame(Message):
    """All that happened since the last frame, by job id. The fields apply in this order."""

    served: list[tuple[str, Served]] = []
    drafts: list[tuple[str, Speculation]] = []
    """The counts of the steps that gave these tokens."""
    tokens: list[tuple[str, Token]] = []
    stored: list[tuple[str, FromStore]] = []
    failed: list[tuple[str, Failure]] = []
    """A status below 500, or the code "kv_load_failed", is final; others may be retried."""
    status: NodeStatus | None = None
    probed: list[tuple[str, Probed]] = []
    holdings: dict[str, Changes] = {}
    """By store. Unless it is empty, it names every store that the node can read now."""


ToProxy = Join | Description | Rules | Frame


def handoff_tokens(job: Job) -> list[int]:
    """The tokens whose KV a hand-off covers: all that the job's choices share, but the last."""
    shared = job.prompt + job.choices[0].output if len(job.choices) == 1 else job.prompt
    return shared[:-1]


def disagreement(ours: NodeInfo, theirs: NodeInfo) -> str | None:
    """Why two nodes cannot exchange KV, with each field and both values; None if they can."""
    mine = {"tokenizer": ours.tokenizer, **ours.layout}
    other = {"tokenizer": theirs.tokenizer, **theirs.layout}
    differences = [
        f"{name} is {other.get(name)} on {theirs.id} but {mine.get(name)} on {ours.id}"
        for name in mine | other
        if mine.get(name) != other.get(name)
    ]
    if differences and ours.model != theirs.model:
        differences.insert(
            0, f"model is {theirs.model} on {theirs.id} but {ours.model} on {ours.id}"
        )
    return "; ".join(differences) or None
