"""Tiny models whose drafts are right, as long as the drafter's KV is."""

import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_model import write_model
from engine import draft_planner
from engine.speculation import speculator
from engine.speculation.depth import Depths
from engine.speculation.lookup import LookUp
from tests.support.checkpoints import tiny_model

_OUTPUTS = ("o_proj", "out_proj", "down_proj")


def always_draft(monkeypatch):
    """Every stream asks the ranks for drafts, whatever this machine's speed makes of them."""

    def choose(offers, *_):
        return Depths([len(offer.chances) for offer in offers], rate=0.0)

    monkeypatch.setattr(speculator, "MARGIN", 1e-9)
    monkeypatch.setattr(speculator, "choose_depths", choose)
    monkeypatch.setattr(speculator.Speculator, "wants_next_tokens", lambda *_, **__: True)
    monkeypatch.setattr(draft_planner, "SAVING", 1e9)
    monkeypatch.setattr(LookUp, "propose", lambda *_: None)


def twin(folder, kv_heads):
    """`tiny_model()` with each of its two KV heads repeated. It has the same logits."""
    write_model(folder, num_key_value_heads=kv_heads)
    tensors = load_file(tiny_model() / "model.safetensors")
    for name, weight in tensors.items():
        if "k_proj" in name or "v_proj" in name:
            heads = weight.view(2, -1, weight.shape[1])
            tensors[name] = heads.repeat_interleave(kv_heads // 2, 0).flatten(0, 1)
    save_file(tensors, folder / "model.safetensors")
    return folder


def with_a_head_that_predicts(folder, **options):
    """A Qwen3.5 in which only the last layer counts, and whose head is a copy of that layer.

    The head passes each embedding on as it is. So it differs from the model only in that it never
    sees a sequence's first token.
    """
    write_model(folder, "qwen3_5", head=True, **options)
    tensors = load_file(folder / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    size = embedding.shape[1]
    embedding /= embedding.float().square().mean(1, keepdim=True).sqrt()
    for name, tensor in list(tensors.items()):
        if name.startswith("model.layers.3."):
            tensors[name.replace("model.layers.3", "mtp.layers.0")] = tensor.clone()
        elif name.startswith("model.layers.") and name.split(".")[-2] in _OUTPUTS:
            tensor.zero_()
    tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()
    tensors["mtp.pre_fc_norm_embedding.weight"].zero_()  # The family adds 1.
    tensors["mtp.fc.weight"] = torch.eye(size, 2 * size, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    return folder


def with_a_latent_head_that_predicts(folder):
    """The same for DeepSeek-V3, whose head is stored as one more layer."""
    write_model(folder, "deepseek_v3", head=True, num_hidden_layers=2)
    tensors = load_file(folder / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    size = embedding.shape[1]
    embedding /= embedding.float().square().mean(1, keepdim=True).sqrt()
    for name, tensor in list(tensors.items()):
        if name.startswith("model.layers.1."):
            tensors[name.replace("layers.1.", "layers.2.")] = tensor.clone()
        elif name.startswith("model.layers.0.") and name.split(".")[-2] in _OUTPUTS:
            tensor.zero_()
    tensors["model.layers.2.shared_head.norm.weight"] = tensors["model.norm.weight"].clone()
    tensors["model.layers.2.enorm.weight"].fill_(1)
    tensors["model.layers.2.eh_proj.weight"] = torch.eye(size, 2 * size, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    return folder
