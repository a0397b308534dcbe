"""Writes model folders with seeded random weights, in each family's real on-disk layout.

It needs no network and no transformers. The weights are scaled so that attention is sharp and
every layer matters: a wrong KV block changes the output, and greedy text does not repeat one token.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Config = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_BASE: Config = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "torch_dtype": "bfloat16",
}
_DEEPSEEK: Config = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 8,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
_FAMILIES: dict[str, tuple[str, Config]] = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"sliding_window": 40}),
    "gemma3": (
        "Gemma3",
        {
            "model_type": "gemma3_text",
            "num_hidden_layers": 4,
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "sliding_window": 40,
            "sliding_window_pattern": 2,
            "rope_theta": 1e6,
            "rope_local_base_freq": 10000.0,
            "tie_word_embeddings": True,
        },
    ),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "qwen3_moe": (
        "Qwen3Moe",
        {
            "head_dim": 32,
            "moe_intermediate_size": 128,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
        },
    ),
    "deepseek_v2": (
        "DeepseekV2",
        _DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2, "topk_method": "greedy"},
    ),
    "deepseek_v3": (
        "DeepseekV3",
        _DEEPSEEK
        | {
            "q_lora_rank": 64,
            "n_shared_experts": 1,
            "n_group": 4,
            "topk_group": 2,
            "norm_topk_prob": True,
            "routed_scaling_factor": 1.5,
        },
    ),
}
FAMILIES = tuple(_FAMILIES)


def write_model(
    folder: Path,
    family: str = "llama",
    *,
    seed: int = 0,
    shards: int = 1,
    **overrides: Any,
) -> Path:
    """Write a complete model into `folder`. `overrides` replace entries of a tiny config.json."""
    architecture, own = _FAMILIES[family]
    config: Config = {"architectures": [f"{architecture}ForCausalLM"], "model_type": family}
    config = config | _BASE | own | overrides
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)
    _write_json(
        folder / "generation_config.json",
        {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    )
    _write_tokenizer(folder, config["vocab_size"])
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _draw(name, shape, config, generator) for name, shape in _shapes(config)}
    _write_weights(folder, tensors, shards)
    return folder


def _draw(
    name: str, shape: tuple[int, ...], config: Config, generator: torch.Generator
) -> torch.Tensor:
    noise = torch.randn(shape, generator=generator)
    if name.endswith("e_score_correction_bias"):
        return 0.05 * noise  # fp32 in real checkpoints too
    # Queries are scaled up to make attention sharp. Embeddings stay small beside what the layers
    # add, or a tied head would echo its input: Gemma's own scale for them is undone.
    gemma = config["model_type"] == "gemma3_text"
    undone = config["hidden_size"] ** 0.5 if gemma else 1.0
    gains = {
        "q_proj": 2,
        "q_b_proj": 2,
        "q_norm": 2,
        "embed_tokens": 1 / undone,
        "norm": 2 * undone,
    }
    gain = gains.get(name.split(".")[-2], 1)
    if name.endswith("norm.weight"):
        values = gain * (1 + 0.1 * noise) - float(gemma)
    elif name.endswith(".bias"):
        values = 0.2 * noise
    else:
        values = gain * shape[1] ** -0.5 * noise
    dtype: torch.dtype = getattr(torch, config["torch_dtype"])
    return values.to(dtype)


def _shapes(config: Config) -> Shapes:
    hidden = config["hidden_size"]
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    norms = ["input", "post_attention"]
    if config["model_type"] == "gemma3_text":
        norms += ["pre_feedforward", "post_feedforward"]
    attention = _latent_attention if "kv_lora_rank" in config else _attention
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        yield from ((f"{prefix}.{norm}_layernorm.weight", (hidden,)) for norm in norms)
        yield from attention(f"{prefix}.self_attn", config)
        if _has_experts(layer, config):
            yield from _experts(f"{prefix}.mlp", config)
        else:
            yield from _mlp(f"{prefix}.mlp", config["intermediate_size"], config)
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)


def _linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _attention(prefix: str, config: Config) -> Shapes:
    hidden, heads, family = (
        config[k] for k in ("hidden_size", "num_attention_heads", "model_type")
    )
    width = config.get("head_dim") or hidden // heads
    bias = config.get("attention_bias", False)
    kv_heads = config["num_key_value_heads"]
    for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
        yield from _linear(
            f"{prefix}.{part}_proj", count * width, hidden, bias or family == "qwen2"
        )
    yield from _linear(f"{prefix}.o_proj", hidden, heads * width, bias)
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        yield from ((f"{prefix}.{part}_norm.weight", (width,)) for part in "qk")


def _latent_attention(prefix: str, config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    bias = config.get("attention_bias", False)
    if q_rank is None:
        yield from _linear(f"{prefix}.q_proj", heads * (plain + rope), hidden)
    else:
        yield from _linear(f"{prefix}.q_a_proj", q_rank, hidden, bias)
        yield f"{prefix}.q_a_layernorm.weight", (q_rank,)
        yield from _linear(f"{prefix}.q_b_proj", heads * (plain + rope), q_rank)
    yield from _linear(f"{prefix}.kv_a_proj_with_mqa", kv_rank + rope, hidden, bias)
    yield f"{prefix}.kv_a_layernorm.weight", (kv_rank,)
    yield from _linear(f"{prefix}.kv_b_proj", heads * (plain + value), kv_rank)
    yield from _linear(f"{prefix}.o_proj", hidden, heads * value, bias)


def _mlp(prefix: str, size: int, config: Config) -> Shapes:
    hidden, bias = config["hidden_size"], config.get("mlp_bias", False)
    yield from _linear(f"{prefix}.gate_proj", size, hidden, bias)
    yield from _linear(f"{prefix}.up_proj", size, hidden, bias)
    yield from _linear(f"{prefix}.down_proj", hidden, size, bias)


def _has_experts(layer: int, config: Config) -> bool:
    return (
        "moe_intermediate_size" in config
        and layer >= config.get("first_k_dense_replace", 0)
        and layer not in config.get("mlp_only_layers", [])
        and (layer + 1) % config.get("decoder_sparse_step", 1) == 0
    )


def _experts(prefix: str, config: Config) -> Shapes:
    count = config.get("n_routed_experts") or config["num_experts"]
    size = config["moe_intermediate_size"]
    yield from _linear(f"{prefix}.gate", count, config["hidden_size"])
    if config["model_type"] == "deepseek_v3":
        yield f"{prefix}.gate.e_score_correction_bias", (count,)
    for expert in range(count):
        yield from _mlp(f"{prefix}.experts.{expert}", size, config)
    if shared := config.get("n_shared_experts"):
        yield from _mlp(f"{prefix}.shared_experts", shared * size, config)


def _write_weights(folder: Path, tensors: dict[str, torch.Tensor], shards: int) -> None:
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = {
        name: f"model-{1 + i * shards // len(tensors):05}-of-{shards:05}.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        own = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    _write_json(folder / "model.safetensors.index.json", index)


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Special tokens, the 256 bytes, then words, so that every id of the model decodes."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    if vocab_size < len(tokens):
        raise ValueError(f"vocab_size must be at least {len(tokens)}, to hold every byte")
    merges: list[tuple[str, str]] = []
    stems = ["Ġ"]  # byte-level BPE's spelling of a space
    for i in range(vocab_size - len(tokens)):
        merges.append((stems[i // 26], chr(ord("a") + i % 26)))
        stems.append("".join(merges[-1]))
    vocab = {token: i for i, token in enumerate(tokens + stems[1:])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    pad, bos, eos = SPECIAL_TOKENS
    _write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": CHAT_TEMPLATE,
            "pad_token": pad,
            "bos_token": bos,
            "eos_token": eos,
        },
    )


def _write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
