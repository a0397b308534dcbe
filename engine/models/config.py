"""A model's settings: as config.json spells them, and in the one form that the engine uses."""

import hashlib
import json
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from engine.errors import StartupError
from engine.kernels.interface import Activation
from engine.models.delta_config import DeltaConfig
from engine.models.indexer_config import IndexerConfig
from engine.models.rope import RopeConfig

Size = Annotated[int, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class ExpertConfig(Struct, frozen=True, kw_only=True):
    """A mixture of experts. The fields from `top_k` on are those of the kernels' `Routing`."""

    layers: tuple[int, ...]
    count: int
    size: int
    shared_size: int = 0
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    biased: bool = False
    groups: int = 1
    top_groups: int = 1
    group_top: Literal[1, 2] = 1
    normalize: bool = False
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.count % self.groups or self.top_groups > self.groups:
            raise StartupError(
                f"n_group = {self.groups} and topk_group = {self.top_groups} "
                f"do not fit {self.count} experts"
            )
        if self.top_k > (eligible := self.count // self.groups * self.top_groups):
            raise StartupError(f"num_experts_per_tok = {self.top_k} exceeds {eligible} experts")


class LatentConfig(Struct, frozen=True, kw_only=True):
    """Multi-head latent attention. The last three sizes are per head."""

    query_rank: int | None
    rank: int
    interleaved: bool
    plain_dim: int
    rope_dim: int
    value_dim: int


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Only the settings that affect the arithmetic, since its digest is in every block's key."""

    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    activation: Activation
    norm_eps: float
    tied: bool
    heads: int
    kv_heads: int
    head_dim: int
    """The width of a head in the cache."""
    scale: float
    windows: tuple[int | None, ...]
    ropes: tuple[RopeConfig, ...]
    """`windows` and `ropes` have one entry per layer."""
    attention_bias: bool = False
    embedding_scale: float = 1.0
    norm_offset: float = 0.0
    """What is added to every stored norm weight."""
    experts: ExpertConfig | None = None
    latent: LatentConfig | None = None
    # An unset field is not in the digest, so the families that need none keep their stored KV.
    rotary: int | UnsetType = UNSET
    """For partial rope: how many of a head's first values are rotated."""
    qk_norm: bool | UnsetType = UNSET
    """Whether query and key heads are normalised, in a family where only some models do that."""
    indexer: IndexerConfig | UnsetType = UNSET
    delta: DeltaConfig | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise StartupError(
                f"num_attention_heads = {self.heads} is no multiple of "
                f"num_key_value_heads = {self.kv_heads}"
            )
        if self.rope_dim % 2 or not self.rope_dim:
            raise StartupError(f"rope cannot rotate a head_dim of {self.rope_dim} in pairs")

    @property
    def rope_dim(self) -> int:
        return self.latent.rope_dim if self.latent else self.rotary or self.head_dim

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(msgspec.to_builtins(self)).encode()).hexdigest()


class ConfigFile(Struct, kw_only=True):
    """The entries that all families share. A family adds its own, and overrides what differs.

    Defaults are those of transformers, since a saved config may leave them out.
    """

    ARCHITECTURE: ClassVar[str]
    ONLY: ClassVar[dict[str, tuple[object, ...]]] = {
        "per_layer_config": ({},),
        "mlp_bias": (False,),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
        "is_causal": (True,),
        "dual_chunk_attention_config": (),
        "rope_interleaved": (False,),
        "use_mrope": (False,),
    }
    """Entries that must be missing, null or one of these values. No other value is supported."""
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    PARTIAL_ROPE: ClassVar[float | None] = None
    """The default `partial_rotary_factor`, in a family that may rotate only part of a head."""
    ROPE_NOTES: ClassVar[tuple[str, ...]] = ()
    """Rope parameters that have no effect on text."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    layer_types: list[str] | None = None
    rope_parameters: dict[str, Any] | None = None
    # The older spelling of rope_parameters.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    partial_rotary_factor: float | None = None

    @classmethod
    def read(cls, entries: dict[str, Any]) -> "ConfigFile":
        for key, allowed in cls.ONLY.items():
            if entries.get(key) not in (None, *allowed):
                raise StartupError(f"{key} = {json.dumps(entries[key])} is not supported")
        for key in (key for key in entries if hasattr(cls, key)):  # the entries that we read
            try:
                json.dumps(entries[key], allow_nan=False)
            except ValueError:
                raise StartupError(f"config.json is not valid: {key} is not finite") from None
        try:
            return msgspec.convert(entries, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json is not valid: {error}") from error

    def normalise(self) -> ModelConfig:
        if self.activation() not in _ACTIVATIONS:
            raise StartupError(f"the activation {self.activation()!r} is not supported")
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return ModelConfig(
            family=self.model_type,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size,
            activation=_ACTIVATIONS[self.activation()],
            norm_eps=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            scale=max(head_dim, 1) ** -0.5,
            windows=self.windows(),
            ropes=tuple(self.rope(window is not None) for window in self.windows()),
            attention_bias=self.attention_bias,
            rotary=self.rotary(head_dim),
        )

    def max_model_len(self) -> int:
        """Models that add YaRN often leave max_position_embeddings as it was in training."""
        rope = self.rope(sliding=False)
        stretched = rope.original_max_position_embeddings * rope.factor
        return max(self.max_position_embeddings, int(stretched) if rope.rope_type == "yarn" else 0)

    def activation(self) -> str:
        return self.hidden_act

    def rope(self, sliding: bool) -> RopeConfig:
        skipped = ("partial_rotary_factor", *self.ROPE_NOTES)
        parameters = {k: v for k, v in self.rope_entries().items() if k not in skipped}
        return RopeConfig.read(parameters, self.rope_theta, self.max_position_embeddings)

    def rope_entries(self) -> dict[str, Any]:
        return self.rope_scaling or self.rope_parameters or {}

    def rotary(self, head_dim: int) -> int | UnsetType:
        """How many of a head's values are rotated, unless all are."""
        nested = self.rope_entries().get("partial_rotary_factor")
        spellings = (nested, self.partial_rotary_factor, self.default_rotary_factor(), 1)
        factor = next(factor for factor in spellings if factor is not None)
        if factor == 1:
            return UNSET
        fits = isinstance(factor, float) and 1 <= head_dim * factor < head_dim
        if self.PARTIAL_ROPE is None or not fits:
            raise StartupError(f"partial_rotary_factor = {factor!r} is not supported")
        return int(head_dim * factor)

    def default_rotary_factor(self) -> float | None:
        return self.PARTIAL_ROPE

    def window(self) -> int | None:
        """The size of the sliding window, for the layers that use one."""
        return None

    def slides(self, layer: int) -> bool:
        """Whether a layer uses the window. It is asked only if `layer_types` is missing."""
        return True

    def windows(self) -> tuple[int | None, ...]:
        window, layers = self.window(), self.num_hidden_layers
        if self.layer_types is None:
            return tuple(window if self.slides(layer) else None for layer in range(layers))
        if len(self.layer_types) != layers:
            raise StartupError(f"layer_types has {len(self.layer_types)} entries, not {layers}")
        for kind in self.layer_types:
            if kind not in self.LAYER_TYPES:
                raise StartupError(f"layer_types has {kind!r}, which this family does not have")
        if window is None and "sliding_attention" in self.layer_types:
            raise StartupError("layer_types has sliding_attention, but no sliding_window applies")
        return tuple(window if kind == "sliding_attention" else None for kind in self.layer_types)
