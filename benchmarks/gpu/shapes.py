"""Models of real shapes whose weights are drawn as they are loaded, so that no file is needed."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.checkpoint import Checkpoint
from engine.models.families import read_config
from engine.models.tensors import Slice, Tensors

CONTEXT = 4608
"""Of the bare runner and the servers alike, so that they share their tuned kernels."""

LLAMA_3_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
}
QWEN3_MOE: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 1_000_000.0,
}
"""Qwen3-30B-A3B with a quarter of its layers, so that two nodes fit on one card."""
TINY_LLAMA = LLAMA_3_8B | {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def random_checkpoint(entries: dict[str, Any], device: torch.device) -> Checkpoint:
    """For these entries of a config.json. The values depend on the device that draws them."""
    spelled, build_layer = read_config(entries)
    config = spelled.normalise()
    tensors = _RandomTensors(device, config.norm_offset)
    return Checkpoint(Path(), Path(), config, spelled.max_model_len(), tensors, build_layer)


class _RandomTensors(Tensors):
    def __init__(self, device: torch.device, norm_offset: float) -> None:
        super().__init__([])
        self._device = device
        self._norm_offset = norm_offset

    @contextmanager
    def mapped(self) -> Iterator[Callable[[Slice], Tensor]]:
        yield self._draw

    def _draw(self, part: Slice) -> Tensor:
        if self._device.type == "meta":
            return torch.empty(part.size, device="meta")
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(part.name.encode()))
        values = torch.randn(part.shape, generator=generator, device=self._device)
        values *= part.shape[1] ** -0.5 if len(part.shape) == 2 else 0.1
        if part.name.endswith("norm.weight"):
            values += 1 - self._norm_offset
        for dimension, cut in enumerate((part.rows, part.columns)):
            if cut is not None:
                values = values.narrow(dimension, cut.start, len(cut))
        return values.T if part.transposed else values
