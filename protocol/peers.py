"""The link between two nodes. The node that wants KV dials the one that computes it.

    receiver                       sender
    Hello            <-->          Hello or Refused    once per link
    Claim             -->                              only for a lease that already exists
    Begin             -->
                     <--           Chunk ...           as the prompt is computed
    End               -->                              however the hand-off went
                     <--           Closed              nothing more will be written

The sender says Closed early if it cannot go on. If one of its writes can still land, it says Failed
first, and Closed when that write has ended. Both sides derive the list of blocks, and their keys,
from the tokens; messages only count along that list. For a split prompt it is a list of parcels
(`engine.parcels`), layer after layer. A drafter's bundles (`kv_cache.shadows`) come last on the
list, and the sender says Failed after the last one that it has. If either node has stages, a chunk
is whole families of blocks (`kv_cache.shares`).

If the link is lost before Closed, the receiver dials again, for one question:

    Revoke            -->                              in place of Hello
                     <--           Revoked
"""

from itertools import pairwise, product
from typing import Annotated, Final

from msgspec import Meta, Struct

from protocol.jobs import ORDINARY, Precedence, Salt, Targets
from protocol.wire import Beat, Message, NodeInfo, PromptRange, Refused
from telemetry.tracing import Trace

PEER_PATH = "/cluster/peer"
ENCRYPTED: Final = "tls"
"""The name of the encrypted link among the transports."""

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Layer = Annotated[int, Meta(ge=0, lt=2**12)]
Address = Annotated[int, Meta(ge=0, lt=2**62)]
Seconds = Annotated[float, Meta(ge=0, lt=2**24)]


class Region(Struct, frozen=True):
    """Registered memory, as a row of blocks."""

    address: Address
    blocks: Count


class RankEndpoint(Struct, frozen=True):
    """One rank that moves blocks: its NIXL agent, its share of the cache and its memory."""

    agent: str
    metadata: bytes
    first_head: Count
    heads: Count
    cache: Region
    inbox: Region
    gpu: Count | None = None
    """The GPU on which both regions lie, as that rank numbers them. None is host memory."""
    networks: tuple[str, ...] = ()
    """What its NIXL may use, of "loopback", "rdma" and "named" (by --nixl-devices)."""
    tls_address: tuple[str, Annotated[int, Meta(ge=1, le=65535)]] | None = None
    """The host and port of its encrypted link. Under --require-rdma it has none."""
    stage: tuple[Layer, Layer, Layer] | None = None
    """Its first layer, the one after its last, and the model's layers. None if it has them all."""
    home: Count = 0
    homes: Annotated[int, Meta(ge=1, lt=2**16)] = 1
    """It holds the node's blocks whose number leaves `home` when it is divided by this."""


class Hello(Message):
    protocol: int
    info: NodeInfo
    endpoints: list[RankEndpoint]
    permit: str = ""
    """From a sender: the name under which it writes for this link."""


class Revoke(Message):
    """The sender is to start no more writes for the link that had this permit."""

    permit: str


class Revoked(Message):
    writing: bool = False
    """An earlier write can still land, so the receiver has to ask again."""


class Claim(Message):
    """Tie a lease to this link. The lease then lasts until End, or until the link falls silent."""

    id: str


class Begin(Message):
    id: str
    tokens: list[Count]
    have: Count
    """How many of the tokens the receiver already has KV for."""
    state_at: Count | None = None
    """With a recurrent state, how many of those the receiver's state covers."""
    cache_salt: Salt = None
    slots: list[Count] | None = None
    """For a push, the inbox slot of each block. None asks for a pull."""
    home: Count = 0
    """Which of the receiver's homes takes the blocks, and so has those slots."""
    leased: bool = False
    cached_only: bool = False
    """The sender is to give what its paged cache holds, at once, and compute nothing."""
    targets: Targets | None = None
    precedence: Precedence = ORDINARY
    earlier_ranges: list[PromptRange] | None = None
    """If set, the sender computes a split prompt's range after these, and sends parcels."""
    bundles_from: Count | None = None
    """If set, the drafter's KV from this position on follows the blocks, a bundle to a chunk."""
    following: Count | None = None
    """With bundles, the token after `tokens`."""
    request_id: str = ""
    trace: Trace | None = None


class Chunk(Message):
    """The next blocks have been written to their slots, or can now be read."""

    id: str
    count: Count
    checksums: list[list[int]]
    """Indexed by head, then by block."""
    blocks: list[Count] | None = None
    """For a pull, where they lie in the sender's paged cache."""
    cached_tokens: Count = 0
    queue_seconds: Seconds = 0.0
    prefill_seconds: Seconds = 0.0
    write_seconds: Seconds = 0.0


class End(Message):
    id: str


class Failed(Message):
    """No more chunks will come, but the slots are not safe to use until Closed."""

    id: str
    error: str
    missing: bool = False
    """The error is only that it lacks the rest of the drafter's KV."""


class Closed(Message):
    id: str
    error: str | None = None
    full: bool = False
    """The error is that it has no spare blocks."""


ToSender = Hello | Revoke | Beat | Claim | Begin | End
ToReceiver = Hello | Refused | Beat | Chunk | Failed | Closed


def check_endpoints(endpoints: list[RankEndpoint], kv_heads: int) -> None:
    """Raise ValueError unless each of a peer's homes holds each layer of each head exactly once."""
    homes = endpoints[0].homes if endpoints else 1
    stages = sorted({endpoint.stage or () for endpoint in endpoints})
    if stages != [()]:
        ends = [0, *(stage[1] for stage in stages if stage)]
        if stages != [(first, stop, ends[-1]) for first, stop in pairwise(ends) if first < stop]:
            raise ValueError("its stages skip or repeat a layer")
    covered = dict.fromkeys(product(range(min(homes, len(endpoints) + 1)), stages or [()]), 0)
    for endpoint in endpoints:
        place = endpoint.home, endpoint.stage or ()
        if endpoint.homes != homes or place not in covered:
            raise ValueError("its ranks disagree on which of them holds a block")
        if endpoint.first_head != covered[place] or endpoint.heads == 0:
            raise ValueError(f"its ranks skip or repeat KV head {covered[place]}")
        covered[place] += endpoint.heads
    for heads in covered.values():
        if heads != kv_heads:
            raise ValueError(f"its ranks hold {heads} KV heads, not {kv_heads}")
