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
class Attention:
    """The constants of one layer's attention. Head counts and widths follow from the cache."""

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


class PagedAttention(Backend):
    @abstractmethod
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor | None, layer: Attention, batch: Batch
    ) -> Tensor:
        """Normalize and rotate q and k, write k and v to the cache, and attend causally over it.

        q is `[tokens, heads * width]`; k and v are `[tokens, kv_heads * width]`, and v is None for
        MLA. The result is `[tokens, heads * (latent or width)]`.
        """
