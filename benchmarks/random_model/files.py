"""The files of a model folder."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_weights(folder: Path, tensors: dict[str, torch.Tensor], shards: int) -> None:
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
    write_json(folder / "model.safetensors.index.json", index)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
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
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": CHAT_TEMPLATE,
            "pad_token": pad,
            "bos_token": bos,
            "eos_token": eos,
        },
    )


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
