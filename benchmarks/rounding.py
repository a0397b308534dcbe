"""Rounds one matrix to the nearest codes of a weight format, and lays them out as it stores them.

Each function gives a module's tensors by their last names. engine/weights/ describes the layouts.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

Stored = dict[str, Tensor]

BLOCK = 128
_FP8_MAX = 448.0


def fp8_blocks(weight: Tensor, group: int) -> Stored:
    def round_rows(rows: Tensor) -> tuple[Tensor, ...]:
        blocks = torch.unflatten(pad(rows, (0, -rows.shape[1] % BLOCK)), 1, (-1, BLOCK))
        scales = _scales(blocks.abs().amax(2).amax(0) / _FP8_MAX, torch.float32)
        return _fp8(blocks / scales[:, None]).flatten(1)[:, : rows.shape[1]], scales[None]

    codes, scales = _by_rows(round_rows, weight)
    return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}


def fp8_channels(weight: Tensor, group: int) -> Stored:
    def round_rows(rows: Tensor) -> tuple[Tensor, ...]:
        scales = _scales(rows.abs().amax(1, keepdim=True) / _FP8_MAX, torch.bfloat16)
        return _fp8(rows / scales.float()), scales

    codes, scales = _by_rows(round_rows, weight)
    return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": scales}


def mxfp4(weight: Tensor, group: int) -> Stored:
    def round_rows(rows: Tensor) -> tuple[Tensor, ...]:
        groups = torch.unflatten(rows, 1, (-1, 32))
        # The largest code is 6. Letting values reach 7 clips a few, but halves many scales.
        exponents = (groups.abs().amax(2, keepdim=True) / 7).log2_().ceil_().clamp_(min=-126)
        values = (groups * (-exponents).exp2()).flatten(1)
        # The codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6: three straight lines.
        size = values.abs()
        codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round_()
        codes = _bytes(codes.clamp_(max=7)) | values.signbit().view(torch.uint8) << 3
        return _pack(codes, 4), _bytes(exponents[..., 0] + 127)

    codes, scales = _by_rows(round_rows, weight)
    return {"weight_packed": codes, "weight_scale": scales}


def packed_integers(weight: Tensor, group: int, bits: int) -> Stored:
    words, scales = _symmetric(weight, group, bits, torch.bfloat16)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": shape}


def gptq(weight: Tensor, group: int) -> Stored:
    words, scales = _symmetric(weight, group, 4, torch.float16)
    zeros = torch.full(scales.T.shape, 8 - 1, dtype=torch.uint8)
    return {
        "qweight": words.T,
        "qzeros": _pack(zeros, 4).view(torch.int32),
        "scales": scales.T,
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // group,
    }


def awq(weight: Tensor, group: int) -> Stored:
    def across_outputs(codes: Tensor) -> Tensor:
        """int32 [outputs / 8, columns], with the even outputs in the low half of each word."""
        outputs = torch.unflatten(codes, 0, (-1, 8))
        words = torch.zeros(outputs[:, 0].shape, dtype=torch.int32)
        for place, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
            words |= outputs[:, output].int() << 4 * place
        return words

    def round_rows(rows: Tensor) -> tuple[Tensor, ...]:
        groups = torch.unflatten(rows, 1, (-1, group))
        low, high = groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
        scales = _scales((high - low) / 15, torch.float16)
        zeros = (-low / scales).round_().clamp_(0, 15)
        codes = (groups / scales.float()[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
        return across_outputs(codes.flatten(1)), across_outputs(zeros), scales

    words, zeros, scales = _by_rows(round_rows, weight)
    return {"qweight": words.T, "qzeros": zeros.T, "scales": scales.T}


def _symmetric(weight: Tensor, group: int, bits: int, dtype: torch.dtype) -> list[Tensor]:
    """int32 words that are packed along the inputs, and the scales."""
    middle = 2 ** (bits - 1)

    def round_rows(rows: Tensor) -> tuple[Tensor, ...]:
        groups = torch.unflatten(rows, 1, (-1, group))
        scales = _scales(groups.abs().amax(2) / (middle - 0.5), dtype)
        codes = (groups / scales.float()[..., None]).round_().clamp_(-middle, middle - 1) + middle
        return _pack(_bytes(codes).flatten(1), bits).view(torch.int32), scales

    return _by_rows(round_rows, weight)


def _by_rows(round_rows: Callable[[Tensor], tuple[Tensor, ...]], weight: Tensor) -> list[Tensor]:
    """A block of rows stays in the processor's cache through all the passes over it."""
    pieces = [round_rows(rows.contiguous().float()) for rows in torch.split(weight, BLOCK)]
    return [torch.cat(results) for results in zip(*pieces, strict=True)]


def _scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Never zero, so that a group of zeros divides."""
    return scales.clamp(min=2**-24).to(dtype)


def _fp8(values: Tensor) -> Tensor:
    return values.clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def _bytes(whole_numbers: Tensor) -> Tensor:
    return whole_numbers.int().byte()  # two steps are faster than one


def _pack(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    pairs = codes.view(torch.int16)
    return (pairs | pairs >> 4).byte()
