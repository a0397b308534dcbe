"""The ops that read weights: embeddings, matrices, norms and experts."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface.base import Backend, Norm
from engine.kernels.weights import Part, Scheme

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
"""The last is gpt-oss's: g * sigmoid(1.702 g) * (u + 1), with g at most 7 and u within 7."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights in the form that one back end multiplies fastest. Only that back end reads `data`."""

    outputs: int
    """The width of a product: per head or expert, and after the gate of a gated matrix."""
    inputs: int
    data: Tensor
    count: int = 1
    """How many heads' or experts' matrices are stacked."""
    scales: Tensor | None = None
    bias: Tensor | None = None
    """float32 [count, outputs], or for a gated matrix the gate's and then the up's."""
    activation: Activation | None = None
    """Set for a gated matrix."""
    scheme: Scheme | None = None
    """Set if `data` holds codes. Their scales and zero points are in it too, or beside it."""
    zeros: Tensor | None = None
    order: Tensor | None = None
    """int32 [count, columns], as in `Quantized`."""
    starts: Tensor | None = None
    """Set if the back end's pieces of `data` differ in size: int64 offsets of each, and the end."""

    @property
    def columns(self) -> int:
        return self.inputs if self.order is None else self.order.shape[1]

    @property
    def nbytes(self) -> int:
        held = self.data, self.scales, self.zeros, self.order, self.starts, self.bias
        return sum(tensor.nbytes for tensor in held if tensor is not None)


@dataclass(frozen=True, eq=False, kw_only=True)
class Routing:
    """How a token's router logits choose and weigh its experts. Ties go to the lower index."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None
    """float32 [experts], added to the scores for choosing but not for weighing."""
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only from this many of the best groups."""
    group_top: Literal[1, 2] = 1
    """A group's score is the sum of this many of its best scores."""
    normalize: bool = False
    """Whether the chosen weights are divided by their sum, before `scale`."""
    scale: float = 1.0
    first: int = 0
    """The expert that comes first in the stacks, which may hold only some of them."""


class Products(Backend):
    @abstractmethod
    def pack_stack(
        self,
        weights: Iterable[Sequence[Part]],
        count: int,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        quantization: str | None = None,
    ) -> Matrix:
        """Pack `count` matrices of one shape: one per head or expert. They are read one by one.

        Each is given as `[outputs, inputs]` parts, which are joined along the outputs, or with an
        `activation` are (gate, up). `bias` is `[count, outputs of all the parts]`. Tensors of any
        float type and strides are rounded to bf16, or to int8 if that is the `quantization`.
        Quantized parts stay as they are. No reference to a part is kept.
        """

    def pack(
        self,
        *parts: Part,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        quantization: str | None = None,
    ) -> Matrix:
        """One matrix: `pack(w)`, `pack(q, k, v, bias=b)` or `pack(gate, up, activation="silu")`."""
        return self.pack_stack(
            [parts], 1, bias=bias, activation=activation, quantization=quantization
        )

    @abstractmethod
    def embed(self, batch: Batch, matrix: Matrix, scale: float = 1.0) -> Tensor:
        """The matrix's rows for the batch's tokens, so that tied weights are held once."""

    def embed_share(self, batch: Batch, matrix: Matrix, scale: float, first: int) -> Tensor:
        """`embed`, where the matrix holds only some tokens, from `first` on. Others get zeros."""
        rows = batch.tokens - first
        held = rows.clip(0, matrix.outputs - 1)
        part = self.embed(replace(batch, tokens=held), matrix, scale)
        return part.masked_fill(torch.from_numpy(held != rows)[:, None], 0.0)

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """residual + norm(x) W^T + bias. A gated matrix gives activation(gate) * up."""

    @abstractmethod
    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiply each of `matrix.count` heads by its own matrix.

        A head's values past `matrix.inputs` are carried over after its product, so
        `[tokens, heads * (inputs + rest)]` gives `[tokens, heads * (outputs + rest)]`.
        """

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        """residual + norm(x)."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        gate_up: Matrix,
        down: Matrix,
        *,
        residual: Tensor | None = None,
    ) -> Tensor:
        """residual + the weighted sum of down(gate_up(x)) over the experts that `logits` choose.

        A chosen expert that the stacks do not hold adds nothing.
        """
