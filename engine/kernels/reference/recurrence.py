"""Layers with a recurrent state, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from engine.kernels.batch import Batch
from engine.kernels.interface import Delta, Kernels
from engine.kernels.interface.recurrence import L2_EPS, STRIP, strips
from engine.kernels.reference.products import normalize


class TorchRecurrence(Kernels):
    def gate(self, x: Tensor, gates: Tensor, residual: Tensor | None = None) -> Tensor:
        y = x * gates.sigmoid()
        return y if residual is None else residual + y

    def delta(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: Delta, batch: Batch
    ) -> Tensor:
        units, head = batch.units.view(torch.float32), layer.head
        per_unit = units.shape[2] // STRIP
        lines = torch.unflatten(units[:, :, : per_unit * STRIP], 2, (per_unit, STRIP))
        share = layer.key_heads // units.shape[1] * head.lines
        line = torch.arange(layer.slot * share, (layer.slot + 1) * share)
        decays, betas = (-layer.rate * softplus(a + layer.step_bias)).exp(), b.sigmoid()
        outputs = []
        for (first, start, count), ids in zip(batch.rows, batch.states, strict=True):
            blocks, own = torch.tensor(ids).long(), slice(first, first + count)
            if start == 0 and layer.slot == 0:
                units[blocks] = 0
            place = blocks[line // per_unit], torch.arange(units.shape[1])[:, None], line % per_unit
            state = lines[place]  # a copy: [KV heads, share, STRIP]
            by_head = state.view(layer.key_heads, head.lines, STRIP)
            outputs.append(_advance(by_head, qkv[own], decays[own], betas[own], layer))
            lines[place] = state
        return normalize(torch.cat(outputs), layer.norm).flatten(1) * silu(z)


def _advance(state: Tensor, qkv: Tensor, decays: Tensor, betas: Tensor, layer: Delta) -> Tensor:
    """One row's outputs, `[tokens, key heads, values, value_dim]`. `state` changes in place."""
    head, tokens, heads = layer.head, len(qkv), (layer.key_heads, layer.head.values)
    q_tail, k_tail, rest = state.tensor_split([head.key_tail, 2 * head.key_tail], 1)
    v_tail, matrix = rest.view(*heads, -1, STRIP).tensor_split([head.value_tail], 2)
    inputs, weights = (torch.split(x, list(layer.widths), 1) for x in (qkv, layer.convolution))
    q, k, v = map(_convolve, inputs, weights, (q_tail, k_tail, v_tail))
    q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
    q, k = (x[:, :, None, None, : head.key_dim, None] for x in (q * head.key_dim**-0.5, k))
    v = torch.unflatten(v, -1, (-1, 1, STRIP))
    matrix = torch.unflatten(matrix, 2, (-1, head.key_dim))  # [*heads, strips, key_dim, STRIP]
    decays, betas = (x.reshape(tokens, *heads, 1, 1, 1) for x in (decays, betas))
    outputs = []
    for t in range(tokens):
        matrix *= decays[t]
        matrix += k[t] * (betas[t] * (v[t] - (k[t] * matrix).sum(-2, keepdim=True)))
        outputs.append((q[t] * matrix).sum(-2).flatten(-2))
    return torch.stack(outputs)[..., : head.value_dim]


def _convolve(x: Tensor, weights: Tensor, tail: Tensor) -> Tensor:
    """`[tokens, *heads, whole strips]`. `tail` is `[*heads, lines, STRIP]`, and moves on."""
    heads, tokens = tail.shape[:-2], len(x)
    x, weights = (torch.unflatten(part, 1, (*heads, -1)) for part in (x, weights))
    width = strips(x.shape[-1]) * STRIP
    x, weights = (torch.nn.functional.pad(p, (0, width - p.shape[-1])) for p in (x, weights))
    kept = tail.view(*heads, len(weights) - 1, width).movedim(-2, 0)
    inputs = torch.cat([kept, x])
    kept.copy_(inputs[tokens:])
    products = [weight * inputs[tap : tap + tokens] for tap, weight in enumerate(weights)]
    return silu(torch.stack(products).sum(0))
