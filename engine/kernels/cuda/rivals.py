"""Other libraries' kernels, which the tuner races against ours. docs/gpu.md says what is left out.

None of them sums in our order, so none runs with batch invariance.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import grouped_mm, scaled_dot_product_attention

from engine.kernels.cuda import rowwise
from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.launch import ceil_div
from engine.kernels.cuda.matmul import Groups
from engine.kernels.cuda.tiles import Rival
from engine.kernels.interface import Attention, Matrix

logger = logging.getLogger(__name__)

_FLASH_ATTENTION_3 = "flash_attn_3", "flash_attn_3.flash_attn_interface"


def prompt_rivals() -> list[Rival]:
    """They take one row's `[tokens, heads, width]`, and its context's keys and values likewise."""
    return [
        *_installed(*_FLASH_ATTENTION_3, _flash_attention),
        *_installed("flashinfer-python", "flashinfer", _flashinfer),
        *_installed("flash-attn", "flash_attn", _flash_attention),
        Rival("torch's flash attention", _torch_attention),
    ]


def decode_rivals() -> list[Rival]:
    """They fill in the batch's rows of one token, from the paged cache, also inside a graph."""
    return _installed(*_FLASH_ATTENTION_3, _paged_flash_attention)


def expert_rivals(gate_up: Matrix, down: Matrix) -> list[Rival]:
    plain = all(matrix.scheme is None and matrix.bias is None for matrix in (gate_up, down))
    return [Rival("torch's grouped_mm", _grouped_experts)] if plain else []


def is_plain(layer: Attention, fp8: bool) -> bool:
    """Whether a rival can take the layer.

    Our fp8 has a scale for each vector, which none of them reads. A window's block table lacks its
    older blocks, which they would follow.
    """
    return not fp8 and layer.window is None and layer.latent is None and layer.sinks is None


@cache
def _installed(package: str, module: str, run: Callable[..., Tensor]) -> list[Rival]:
    """The name has the version, so that another release is raced anew."""
    try:
        name = f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return []
    try:
        return [Rival(name, partial(run, import_module(module)))]
    except Exception as error:  # often a build for another torch or CUDA
        logger.warning("%s is installed, but is not raced, as it fails to load: %s", name, error)
        return []


def _flash_attention(library: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
    return library.flash_attn_func(q[None], k[None], v[None], softmax_scale=scale, causal=True)[0]


def _flashinfer(library: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
    return library.single_prefill_with_kv_cache(q, k, v, causal=True, sm_scale=scale)


def _torch_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right  # it imports torch's compiler

    mask = causal_lower_right(len(q), len(k))
    q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
    # cuDNN's would compile for each new length, and the plain one would hold all the scores.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        result = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return result[0].transpose(0, 1)


def _paged_flash_attention(
    library: Any, out: Tensor, queries: Tensor, layer: Attention, batch: DeviceBatch
) -> Tensor:
    records = batch.records[: batch.singles]
    tokens = records[:, 0].long()
    # It wants tables of one length, and reads only as much of each as the context needs.
    entries = torch.arange(ceil_div(len(layer.rope.cos), batch.cache.shape[4]), device=out.device)
    places = (records[:, 3 + layer.group, None] + entries).clamp_(max=len(batch.blocks) - 1)
    keys, values = batch.cache[:, :, layer.slot].transpose(1, 3).unbind(2)
    result = library.flash_attn_with_kvcache(
        queries[tokens, None],
        keys,
        values,
        cache_seqlens=records[:, 1] + 1,
        page_table=batch.blocks[places],
        softmax_scale=layer.scale,
    )
    return out.index_copy_(0, tokens, result[:, 0])


def _grouped_experts(x: Tensor, gate_up: Matrix, down: Matrix, groups: Groups) -> Tensor:
    """Rows are sorted by expert. Those of absent experts, and one more, go to a spare last row."""
    (members, counts, top_k), activation = groups, gate_up.activation
    assert activation is not None
    spare, ends = len(x) * top_k, counts.cumsum(0, dtype=torch.int32)
    places = torch.arange(spare + 1, dtype=torch.int32, device=x.device)
    experts = torch.searchsorted(ends, places, right=True).clamp_(max=len(counts) - 1)
    listed = members[experts, (places - (ends - counts)[experts]).clamp_(max=len(x) - 1)]
    rows = torch.where(places < ends[-1], listed, spare).long()
    both = grouped_mm(x[(rows // top_k).clamp_(max=len(x) - 1)], gate_up.data.mT, offs=ends)
    products = grouped_mm(rowwise.gate(both, activation, None), down.data.mT, offs=ends)
    return torch.empty_like(products).index_copy_(0, rows, products)
