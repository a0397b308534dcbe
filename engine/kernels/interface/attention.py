"""The ops that write and read the paged cache."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface.base import Backend, Norm


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates `2 * pairs` values of each head: its last, or if `leading`, its first."""

    cos: Tensor  # float32 [positions, pairs], contiguous
    sin: Tensor
    interleaved: bool = False
    """Whether pair i is values (2i, 2i + 1) rather than (i, i + pairs)."""
    leading: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Indexer:
    """The constants of the indexer, which chooses the tokens that sparse attention sees."""

    top_k: int
    rope: Rope
    k_norm: Norm
    k_bias: Tensor
    """float32 [width]. A key is centred, normalized and biased, as in LayerNorm, before rope."""

    @property
    def width(self) -> int:
        return len(self.k_norm.weight)


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    """The constants of one layer's attention. Head counts and widths follow from the arguments."""

    group: int
    """The layer's group in the KV layout, which picks its block table."""
    slot: int
    """The layer's index within that group."""
    scale: float
    rope: Rope
    window: int | None = None
    """How many tokens a query sees, itself included."""
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    """Both come before rope, and cover the first `len(weight)` values of each head."""
    latent: int | None = None
    """For MLA: the cache has one plane, and the first `latent` values of a key are its value."""
    sinks: Tensor | None = None
    """float32 [heads]: a logit that joins each head's softmax, and has no value."""
    query_gains: Tensor | None = None
    gain_span: int = 1
    """The query at position p is multiplied by the float32 `query_gains[p // gain_span]`."""
    indexer: Indexer | None = None
    """Without one, `attention` zeroes the room that the layer's rows may have for an index."""


class PagedAttention(Backend):
    @abstractmethod
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        layer: Attention,
        batch: Batch,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Normalize and rotate q and k, write k and v to the cache, and attend causally over it.

        q is `[tokens, heads * width]`; k and v are `[tokens, kv_heads * width]`, and v is None for
        MLA. The result is `[tokens, heads * (latent or width)]`. MLA without a window takes what
        `select` has `chosen`, and then reads only those tokens.
        """

    @abstractmethod
    def write_index(self, k: Tensor, layer: Attention, batch: Batch) -> None:
        """Normalize and rotate the indexer's keys, `[tokens, width]`, and cache them."""

    @abstractmethod
    def select(self, q: Tensor, weights: Tensor, layer: Attention, batch: Batch) -> Tensor:
        """For each token, the `top_k` positions up to its own whose cached keys score highest.

        q is `[tokens, heads * width]`, before rope, and weights is `[tokens, heads]`. A score is
        the sum over the heads of weight * relu(q . k), and ties go to the earlier position. The
        result is `[tokens, top_k]`: the positions in rising order, then -1 if there are too few.
        """
