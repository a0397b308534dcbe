"""Gated DeltaNet: a layer that mixes tokens through a recurrent state of a fixed size.

A rank holds the key heads that its KV heads carry. So ranks that share a KV head compute the same
heads, and split only the output projection.
"""

from abc import ABC, abstractmethod

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Delta, Norm
from engine.models.attention import values_of
from engine.models.loader import Loader
from engine.models.tensors import Slice


class DeltaNet(ABC):
    """A family says how its input projections are stored."""

    def __init__(self, loader: Loader, layer: int) -> None:
        config = loader.config
        assert config.delta
        self.kernels = loader.kernels
        self.parallel = loader.parallel
        self.prefix = f"model.layers.{layer}.linear_attn"
        self.hidden_size = config.hidden_size
        self.head = head = config.delta.head
        self.all_key_heads = config.delta.key_heads
        self.all_value_heads = self.all_key_heads * head.values
        self.all_values = self.all_value_heads * head.value_dim
        self.channels = 2 * self.all_key_heads * head.key_dim + self.all_values
        self.key_heads = values_of(loader.kv_heads, self.all_key_heads // config.kv_heads)
        self.value_heads = values_of(self.key_heads, head.values)
        self.values = values_of(self.value_heads, head.value_dim)

        self.norm = loader.norm(f"model.layers.{layer}.input_layernorm")
        self.qkvz = loader.matrix(*self.qkvz_slices())
        # Quantized checkpoints leave these few rows in bf16, so they are a matrix of their own.
        self.ba = loader.matrix(*self.ba_slices(), quantize=False)
        in_stage = [each for each in config.delta.layers if each in loader.layers]
        self.delta = self._constants(loader, in_stage.index(layer))
        own = loader.share(self.all_values)
        shape = (config.hidden_size, self.all_values)
        self.output = loader.matrix(Slice(f"{self.prefix}.out_proj.weight", shape, columns=own))
        self.projected = slice(own.start - self.values.start, own.stop - self.values.start)

    @abstractmethod
    def qkvz_slices(self) -> list[Slice]:
        """The rows for this rank's heads of q, then of k, v and z."""

    @abstractmethod
    def ba_slices(self) -> list[Slice]:
        """The rows for this rank's heads of b, then of a."""

    def __call__(self, hidden: Tensor, batch: Batch, residual: Tensor | None) -> Tensor:
        heads = self._mix(hidden, batch)[:, self.projected]
        part = self.kernels.linear(heads, self.output, residual=self.parallel.once(residual))
        return self.parallel.sum(part)

    def write_kv(self, hidden: Tensor, batch: Batch) -> None:
        """Only advance the state. Unlike KV, it must not be written twice for one token."""
        self._mix(hidden, batch)

    def projection(self, name: str, outputs: int, rows: range) -> Slice:
        return Slice(f"{self.prefix}.{name}.weight", (outputs, self.hidden_size), rows)

    def own_channels(self) -> list[range]:
        """Where this rank's q, k and v lie among all heads of q, then of k, then of v."""
        keys = values_of(self.key_heads, self.head.key_dim)
        all_keys = self.all_key_heads * self.head.key_dim
        places = ((keys, 0), (keys, all_keys), (self.values, 2 * all_keys))
        return [range(first + own.start, first + own.stop) for own, first in places]

    def _mix(self, hidden: Tensor, batch: Batch) -> Tensor:
        kernels, z, a = self.kernels, -len(self.values), len(self.value_heads)
        x = kernels.rms_norm(hidden, self.norm)
        qkvz, ba = kernels.linear(x, self.qkvz), kernels.linear(x, self.ba)
        return kernels.delta(qkvz[:, :z], qkvz[:, z:], ba[:, :a], ba[:, a:], self.delta, batch)

    def _constants(self, loader: Loader, slot: int) -> Delta:
        def tensor(name: str, shape: tuple[int, ...], *rows: range) -> Tensor:
            return loader.vector(*(Slice(f"{self.prefix}.{name}", shape, own) for own in rows))

        taps, width, heads = self.head.taps, self.head.value_dim, (self.all_value_heads,)
        convolution = tensor("conv1d.weight", (self.channels, 1, taps), *self.own_channels())
        return Delta(
            slot=slot,
            head=self.head,
            key_heads=len(self.key_heads),
            convolution=convolution.view(-1, taps).T.contiguous(),
            # In float64, so that machines whose exp differs in the last bit still agree.
            rate=tensor("A_log", heads, self.value_heads).double().exp().float(),
            step_bias=tensor("dt_bias", heads, self.value_heads),
            # Unlike the model's other norms, this one is stored as it is applied.
            norm=Norm(tensor("norm.weight", (width,), range(width)), loader.config.norm_eps),
        )
