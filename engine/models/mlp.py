"""The feed-forward half of a layer: one gated MLP, or a mixture of them.

A rank holds a share of the inner width of every MLP, experts included, so that ranks are
equally busy wherever tokens are routed.
"""

from torch import Tensor

from engine.kernels.interface import Routing
from engine.models.config import ExpertConfig
from engine.models.loader import Loader
from engine.models.tensors import Slice


def _gate_up(loader: Loader, prefix: str, size: int) -> list[Slice]:
    shape, own = (size, loader.config.hidden_size), loader.share(size)
    return [Slice(f"{prefix}.{name}_proj.weight", shape, own) for name in ("gate", "up")]


def _down(loader: Loader, prefix: str, size: int) -> Slice:
    shape = (loader.config.hidden_size, size)
    return Slice(f"{prefix}.down_proj.weight", shape, columns=loader.share(size))


class Mlp:
    def __init__(self, loader: Loader, layer: int, norm: str = "post_attention_layernorm") -> None:
        config, prefix = loader.config, f"model.layers.{layer}.mlp"
        self.kernels = loader.kernels
        self.parallel = loader.parallel
        self.norm = loader.norm(f"model.layers.{layer}.{norm}")
        gate_up = _gate_up(loader, prefix, config.mlp_size)
        self.gate_up = loader.matrix(*gate_up, activation=config.activation)
        self.down = loader.matrix(_down(loader, prefix, config.mlp_size))

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        inner = self.kernels.linear(hidden, self.gate_up, norm=self.norm)
        part = self.kernels.linear(inner, self.down, residual=self.parallel.once(residual))
        return self.parallel.sum(part)


class Experts:
    """Routed experts, and perhaps shared ones that every token passes through."""

    def __init__(self, loader: Loader, layer: int, experts: ExpertConfig) -> None:
        config, prefix = loader.config, f"model.layers.{layer}.mlp"
        self.kernels = loader.kernels
        self.parallel = loader.parallel
        self.norm = loader.norm(f"model.layers.{layer}.post_attention_layernorm")
        router = Slice(f"{prefix}.gate.weight", (experts.count, config.hidden_size))
        self.router = loader.matrix(router, quantize=False)  # a small error picks another expert
        bias = Slice(f"{prefix}.gate.e_score_correction_bias", (experts.count,))
        self.routing = Routing(
            top_k=experts.top_k,
            scoring=experts.scoring,
            bias=loader.vector(bias) if experts.biased else None,
            groups=experts.groups,
            top_groups=experts.top_groups,
            group_top=experts.group_top,
            normalize=experts.normalize,
            scale=experts.scale,
        )
        names = [f"{prefix}.experts.{expert}" for expert in range(experts.count)]
        gate_ups = [_gate_up(loader, name, experts.size) for name in names]
        self.gate_up = loader.stack(gate_ups, config.activation)
        self.down = loader.stack([[_down(loader, name, experts.size)] for name in names])
        self.shared = None
        if size := experts.shared_size:
            name = f"{prefix}.shared_experts"
            self.shared = (
                loader.matrix(*_gate_up(loader, name, size), activation=config.activation),
                loader.matrix(_down(loader, name, size)),
            )

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        kernels = self.kernels
        x = kernels.rms_norm(hidden, self.norm)
        part = self.parallel.once(residual)
        if self.shared is not None:
            gate_up, down = self.shared
            part = kernels.linear(kernels.linear(x, gate_up), down, residual=part)
        logits = kernels.linear(x, self.router)
        part = kernels.experts(x, logits, self.routing, self.gate_up, self.down, residual=part)
        return self.parallel.sum(part)


def feed_forward(loader: Loader, layer: int) -> Mlp | Experts:
    experts = loader.config.experts
    if experts is not None and layer in experts.layers:
        return Experts(loader, layer, experts)
    return Mlp(loader, layer)
