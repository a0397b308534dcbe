"""Writes model folders with seeded random weights, in each family's real on-disk layout.

It needs no network and no transformers. The weights are scaled so that attention is sharp and
every layer matters: a wrong KV block changes the output, and greedy text does not repeat one token.
"""

from pathlib import Path
from typing import Any

import torch

from benchmarks.random_model import (
    deepseek,
    gemma3,
    glm4_moe,
    gpt_oss,
    llama,
    mistral,
    qwen,
    qwen3_next,
    sparse,
)
from benchmarks.random_model.files import write_json, write_tokenizer, write_weights

FAMILIES: dict[str, type[llama.Llama]] = {
    "llama": llama.Llama,
    "mistral": mistral.Mistral,
    "ministral": mistral.Ministral,
    "mistral3": mistral.Mistral3,
    "mixtral": mistral.Mixtral,
    "minimax_m2": mistral.MiniMaxM2,
    "gemma3": gemma3.Gemma3,
    "gpt_oss": gpt_oss.GptOss,
    "glm4_moe": glm4_moe.Glm4Moe,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen3_next.Qwen3Next,
    "qwen3_5": qwen3_next.Qwen35,
    "qwen3_5_moe": qwen3_next.Qwen35Moe,
    "deepseek_v2": deepseek.DeepseekV2,
    "deepseek_v3": deepseek.DeepseekV3,
    "deepseek_v32": sparse.DeepseekV32,
    "glm_moe_dsa": sparse.GlmMoeDsa,
    "kimi_k2": deepseek.KimiK2,
    "kimi_k25": deepseek.KimiK25,
}


def write_model(
    folder: Path,
    family: str = "llama",
    *,
    seed: int = 0,
    shards: int = 1,
    head: bool = False,
    device: torch.device | str = "cpu",
    **overrides: Any,
) -> Path:
    """Write a complete model into `folder`. `overrides` replace entries of a tiny config.json.

    With `head`, it has its family's multi-token head. The values depend on the `device` that
    draws them.
    """
    model = FAMILIES[family](overrides)
    config = model.config
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", model.stored_config())
    write_json(
        folder / "generation_config.json",
        {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    )
    write_tokenizer(folder, config["vocab_size"])
    write_weights(folder, model.tensors(torch.Generator(device).manual_seed(seed), head), shards)
    return folder
