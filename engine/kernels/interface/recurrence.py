"""The ops of layers that keep a recurrent state in place of KV, and where that state lies."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface.base import Backend, Norm

STRIP = 32
"""How many columns a line of the state holds, as float32. A narrower strip is padded with zeros."""
LINE_BYTES = 4 * STRIP
L2_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class DeltaHead:
    """One key head of a gated delta layer, with the value heads that share it.

    Its state is these lines, the same on every back end:

        the tail of q, then of k     [taps - 1, key strips]
        for each value head:
            the tail of v            [taps - 1, value strips]
            the matrix S             [value strips, key_dim]

    A tail is the convolution's last inputs, oldest first. A KV head carries an equal share of the
    key heads, layer after layer.
    """

    key_dim: int
    value_dim: int
    values: int
    """How many value heads share the key head."""
    taps: int

    @property
    def key_tail(self) -> int:
        return (self.taps - 1) * strips(self.key_dim)

    @property
    def value_tail(self) -> int:
        return (self.taps - 1) * strips(self.value_dim)

    @property
    def value_lines(self) -> int:
        return self.value_tail + strips(self.value_dim) * self.key_dim

    @property
    def lines(self) -> int:
        return 2 * self.key_tail + self.values * self.value_lines


def strips(width: int) -> int:
    return -(-width // STRIP)


@dataclass(frozen=True, eq=False, kw_only=True)
class Delta:
    """The constants of one gated delta layer, for the key heads that the cache's KV heads carry."""

    slot: int
    """The layer's index among the recurrent layers."""
    head: DeltaHead
    key_heads: int
    convolution: Tensor  # float32 [taps, the width of qkv], contiguous; the newest input last
    rate: Tensor  # float32 [value heads]
    step_bias: Tensor  # float32 [value heads]
    norm: Norm

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.head.values

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        keys = self.key_heads * self.head.key_dim
        return keys, keys, self.value_heads * self.head.value_dim


class Recurrence(Backend):
    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, residual: Tensor | None = None) -> Tensor:
        """residual + x * sigmoid(gates). `gates` is as wide as x, or one wide."""

    @abstractmethod
    def delta(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: Delta, batch: Batch
    ) -> Tensor:
        """The gated delta rule, which advances each row's state in place. For each token and head:

            q, k, v = silu(causal convolution of qkv), with q and k scaled to length 1
            S = S * exp(-rate * softplus(a + step_bias))
            S = S + k (sigmoid(b) * (v - k S))
            y = norm(q S / sqrt(key_dim)) * silu(z)

        qkv is all heads of q, then of k, then of v. z and the result are as wide as v, and b and a
        have a column for each value head.

        For a row that starts at position 0, slot 0 first zeroes the state's blocks. That covers all
        layers, and the bytes that no line uses, which are checksummed too.
        """
