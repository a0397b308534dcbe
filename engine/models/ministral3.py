"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from typing import Any

from engine.models import mistral
from engine.models.config import Positive, Size

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Config(mistral.Config, kw_only=True):
    ARCHITECTURE = "Ministral3ForCausalLM"
    ROPE_NOTES = ("max_position_embeddings",)

    head_dim: Size | None = 128
    max_position_embeddings: Size = 262_144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None

    def rope_entries(self) -> dict[str, Any]:
        return super().rope_entries() or _ROPE


build_layer = mistral.build_layer
