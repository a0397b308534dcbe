"""Quantizes tiny models without our own writer: by each format's library, or by its definition.

A writer takes a module's name and weight. It gives the tensors to store and the weights that they
stand for, or None to leave the module as it is.
"""

import json
import re
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad


def rewrite(source, folder, writer, config, modules):
    """Writes `folder`, and gives every tensor as the format means it. `modules` is a pattern."""
    shutil.copytree(source, folder)
    stored, meant = {}, load_file(source / "model.safetensors")
    for name, weight in list(meant.items()):
        module = name.removesuffix(".weight")
        if re.search(modules, module) and (written := writer(module, weight)):
            tensors, meant[name] = written
            stored |= {f"{module}.{last}": tensor.contiguous() for last, tensor in tensors.items()}
        else:
            stored[name] = weight
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return meant


def edit_config(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def by_pattern(writers):
    """The first writer whose pattern is in the module's name."""

    def write(module, weight):
        writer = next(own for pattern, own in writers.items() if re.search(pattern, module))
        return writer and writer(module, weight)

    return write


def fp8(block, scale_fmt="float", scales=lambda scales: {"weight_scale_inv": scales}):
    def write(module, weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        size = (1, weight.shape[1]) if block == "channel" else block
        config = SimpleNamespace(weight_block_size=size, scale_fmt=scale_fmt)
        quantizer = SimpleNamespace(quantization_config=config)
        codes, grid = Fp8Quantize(quantizer).convert({"m.weight": weight}).values()
        meant = Fp8Dequantize(quantizer).convert({"weight": codes, "weight_scale_inv": grid})
        return {"weight": codes, **scales(grid)}, meant["weight"]

    return write


def compressed(layout, weights):
    def write(module, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        height, width = {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
            "group": (1, weights.get("group_size")),
            "block": weights.get("block_structure"),
        }[weights["strategy"]]
        padded = pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
        tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        if weights["strategy"] == "tensor":
            low, high = low[0], high[0]
        scales, zeros = calculate_qparams(low, high, scheme.weights)
        compressor = BaseCompressor.get_value_from_registry(layout)
        tensors = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        stored = compressor.compress(tensors, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    return write


def compressed_in_act_order(weights):
    """`actorder: group`, which published checkpoints have and the library no longer writes."""

    def write(module, weight):
        from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

        order = act_order(module, weight.shape[1])
        stored, meant = compressed("pack-quantized", weights)(module, weight[:, order])
        places, codes = order.argsort(), unpack_from_int32(stored["weight_packed"], 4, weight.shape)
        stored["weight_packed"] = pack_to_int32(codes[:, places], 4)
        stored["weight_g_idx"] = (places // weights["group_size"]).int()
        return stored, meant[:, places]

    return write


def act_order(module, inputs):
    """Modules that read the same activations have the same order."""
    reader = re.sub(r"\b([qkv]|gate|up)_proj", "", module)
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(sum(reader.encode())))


def gptq(bits=4, group=32, symmetric=False, version=1, order=None):
    """As GPTQModel stores it. Version 1 subtracts a word of ones from the packed zero points."""

    def write(module, weight):
        inputs = weight.shape[1]
        places = order(module, inputs).argsort() if order else torch.arange(inputs)
        groups = places // (inputs if group == -1 else group)
        codes, zeros, scales, meant = _round(weight, groups, bits, symmetric)
        lanes = range(32 // bits)
        ones = torch.full_like(zeros.T, int(version == 1))
        return {
            "qweight": _words(codes, bits, lanes).T,
            "qzeros": _words(zeros.T, bits, lanes) - _words(ones, bits, lanes),
            "scales": scales.T,
            "g_idx": groups.int(),
        }, meant

    return write


def awq(group=32, symmetric=False):
    """As AutoAWQ's `WQLinear_GEMM` stores it. GPTQModel writes symmetric weights so too."""

    def write(module, weight):
        groups, lanes = torch.arange(weight.shape[1]) // group, [0, 2, 4, 6, 1, 3, 5, 7]
        codes, zeros, scales, meant = _round(weight, groups, 4, symmetric)
        packed = {"qweight": _words(codes.T, 4, lanes), "qzeros": _words(zeros.T, 4, lanes)}
        return packed | {"scales": scales.T}, meant

    return write


def _round(weight, groups, bits, symmetric):
    weight, top = weight.float(), 2**bits - 1
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([member.amin(1) for member in members], 1)
    high = torch.stack([member.amax(1) for member in members], 1)
    low[0, 0] = 0  # a zero point of 0, which in GPTQ's first version borrows from the next
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top).long()
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, top)
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def _words(codes, bits, lanes):
    """The i-th field of a word, from its lowest bits up, holds the code `lanes[i]` of its run."""
    return sum(codes[:, lane :: len(lanes)] << bits * i for i, lane in enumerate(lanes)).int()
