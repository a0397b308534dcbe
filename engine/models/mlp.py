"""The feed-forward half of a layer: one gated MLP, or a mixture of them.

A rank holds a share of the inner width of every MLP, so that ranks are equally busy wherever tokens
are routed. With expert parallelism it holds some of the routed experts instead, each one whole.
Every rank routes all tokens, and adds its experts in the order in which a token chose them. The
ranks' parts are then added in rank order.
"""

from typing import NamedTuple

from torch import Tensor

from engine.errors import StartupError
from engine.kernels.interface import Routing
from engine.models.config import ExpertConfig
from engine.models.loader import Loader
from engine.models.tensors import Slice


class MlpNames(NamedTuple):
    """Which tensors a family's mixture of experts has, and what it calls them."""

    block: str = "mlp"
    router: str = "gate"
    choice_bias: str = "gate.e_score_correction_bias"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared: str = "shared_experts"
    shared_gate: str | None = None
    """A projection to one value, whose sigmoid weighs the shared expert."""
    biases: bool = False
    """Whether the router and the routed experts' projections have biases."""


_USUAL = MlpNames()


def _slices(
    loader: Loader, prefix: str, size: int, names: MlpNames = _USUAL, whole: bool = False
) -> tuple[list[Slice], Slice]:
    """This rank's share of one MLP: its gate and up projections, and its down projection."""
    gate, up, down = (f"{prefix}.{name}.weight" for name in names.projections)
    hidden, own = loader.config.hidden_size, range(size) if whole else loader.inner_share(size)
    gate_up = [Slice(name, (size, hidden), own) for name in (gate, up)]
    return gate_up, Slice(down, (hidden, size), columns=own)


class Mlp:
    def __init__(self, loader: Loader, layer: int, norm: str = "post_attention_layernorm") -> None:
        config = loader.config
        self.kernels = loader.kernels
        self.parallel = loader.parallel
        self.norm = loader.norm(f"model.layers.{layer}.{norm}")
        gate_up, down = _slices(loader, f"model.layers.{layer}.mlp", config.mlp_size)
        self.gate_up = loader.matrix(*gate_up, activation=config.activation)
        self.down = loader.matrix(down)

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        inner = self.kernels.linear(hidden, self.gate_up, norm=self.norm)
        part = self.kernels.linear(inner, self.down, residual=self.parallel.once(residual))
        return self.parallel.sum(part)


class SharedExpert:
    """An MLP that every token passes through. A call gives this rank's part of the sum."""

    def __init__(self, loader: Loader, prefix: str, size: int, names: MlpNames) -> None:
        config = loader.config
        self.kernels = loader.kernels
        gate_up, down = _slices(loader, f"{prefix}.{names.shared}", size, names)
        self.gate_up = loader.matrix(*gate_up, activation=config.activation)
        self.down = loader.matrix(down)
        self.gate = None
        if names.shared_gate:
            gate = Slice(f"{prefix}.{names.shared_gate}.weight", (1, config.hidden_size))
            self.gate = loader.matrix(gate, quantize=False)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = self.kernels
        inner = kernels.linear(x, self.gate_up)
        if self.gate is None:
            return kernels.linear(inner, self.down, residual=residual)
        part, gates = kernels.linear(inner, self.down), kernels.linear(x, self.gate)
        return kernels.gate(part, gates, residual=residual)


def _held_experts(loader: Loader, count: int) -> range:
    if not loader.parallel.whole_experts:
        return range(count)
    if (ranks := loader.parallel.ranks) > count:
        raise StartupError(
            f"--enable-expert-parallel cannot share {count} experts among {ranks} ranks. "
            "Lower --tensor-parallel-size, or leave the option out"
        )
    return loader.share(count)


class Experts:
    """Routed experts, and perhaps a shared one."""

    def __init__(self, loader: Loader, layer: int, experts: ExpertConfig, names: MlpNames) -> None:
        config, prefix = loader.config, f"model.layers.{layer}.{names.block}"
        self.kernels = loader.kernels
        self.parallel = loader.parallel
        self.norm = loader.norm(f"model.layers.{layer}.post_attention_layernorm")
        router = Slice(f"{prefix}.{names.router}.weight", (experts.count, config.hidden_size))
        # The router is not quantized, because a small error picks another expert.
        self.router = loader.matrix(router, bias=names.biases, quantize=False)
        choice_bias = Slice(f"{prefix}.{names.choice_bias}", (experts.count,))
        whole, held = self.parallel.whole_experts, _held_experts(loader, experts.count)
        self.routing = Routing(
            top_k=experts.top_k,
            scoring=experts.scoring,
            bias=loader.vector(choice_bias) if experts.biased else None,
            groups=experts.groups,
            top_groups=experts.top_groups,
            group_top=experts.group_top,
            normalize=experts.normalize,
            scale=experts.scale,
            first=held.start,
        )
        mlps = [
            _slices(loader, f"{prefix}.experts.{expert}", experts.size, names, whole)
            for expert in held
        ]
        gate_ups, downs = [gate_up for gate_up, _ in mlps], [[down] for _, down in mlps]
        self.gate_up = loader.stack(gate_ups, config.activation, bias=names.biases)
        # The ranks' results are summed, so only one of them adds an expert's output bias.
        self.down = loader.stack(downs, bias=names.biases and (whole or self.parallel.rank == 0))
        self.shared = None
        if experts.shared_size:
            self.shared = SharedExpert(loader, prefix, experts.shared_size, names)

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        kernels = self.kernels
        x = kernels.rms_norm(hidden, self.norm)
        part = self.parallel.once(residual)
        if self.shared is not None:
            part = self.shared(x, residual=part)
        logits = kernels.linear(x, self.router)
        part = kernels.experts(x, logits, self.routing, self.gate_up, self.down, residual=part)
        return self.parallel.sum(part)


def feed_forward(loader: Loader, layer: int, names: MlpNames = _USUAL) -> Mlp | Experts:
    experts = loader.config.experts
    if experts is not None and layer in experts.layers:
        return Experts(loader, layer, experts, names)
    return Mlp(loader, layer)
