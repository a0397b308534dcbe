"""Copies a model folder with its weights rounded into a quantized format.

    python -m benchmarks.quantize MODEL FORMAT FOLDER

It rounds to the nearest code, with no calibration. So the folder has a format's layout, size and
speed, but is less accurate than what GPTQ or AWQ proper would make.
"""

import argparse
import json
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from math import gcd
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from api.model.source import CONFIG, INDEX
from benchmarks import rounding
from benchmarks.errors import BenchError
from engine.errors import StartupError
from engine.models.files import WeightFiles
from engine.weights.stored import Header, read_headers

Config = dict[str, Any]

# Publishers leave the embedding, the head, routers, small gates and vision towers as they are.
_LEFT_OUT = re.compile(r".*(vis(ion|ual)|\.(\w*gate|router|in_proj_(a|b|ba)|weights_proj)\.weight)")
_FUSED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?")


class _Writer(NamedTuple):
    round: Callable[[Tensor, int], rounding.Stored]
    config: Callable[[int, list[str]], Config]
    """The quantization_config, for a group size and the modules that were left out."""


def _compressed(layout: str, **weights: Any) -> Callable[[int, list[str]], Config]:
    def config(group: int, left_out: list[str]) -> Config:
        grouped = {"strategy": "group", "group_size": group, "symmetric": True}
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": grouped | weights}},
            "ignore": left_out,
        }

    return config


def _plain(method: str, **entries: Any) -> Callable[[int, list[str]], Config]:
    def config(group: int, left_out: list[str]) -> Config:
        grouped = {"group_size": group} if "bits" in entries else {}
        return {"quant_method": method, **entries, **grouped, "modules_to_not_convert": left_out}

    return config


_WRITERS = {
    "fp8": _Writer(
        rounding.fp8_blocks,
        _plain("fp8", activation_scheme="dynamic", weight_block_size=[rounding.BLOCK] * 2),
    ),
    "fp8-channel": _Writer(
        rounding.fp8_channels,
        _compressed("float-quantized", type="float", strategy="channel", group_size=None),
    ),
    "mxfp4": _Writer(
        rounding.mxfp4,
        _compressed(
            "mxfp4-pack-quantized",
            type="float",
            num_bits=4,
            group_size=32,
            scale_dtype="torch.uint8",
        ),
    ),
    "int4": _Writer(
        partial(rounding.packed_integers, bits=4), _compressed("pack-quantized", num_bits=4)
    ),
    "int8": _Writer(
        partial(rounding.packed_integers, bits=8), _compressed("pack-quantized", num_bits=8)
    ),
    "awq": _Writer(rounding.awq, _plain("awq", bits=4, version="gemm", zero_point=True)),
    "gptq": _Writer(rounding.gptq, _plain("gptq", bits=4, sym=True, desc_act=False)),
}
FORMATS = tuple(_WRITERS)


def write_quantized(source: Path, folder: Path, format: str, group: int = 128) -> Path:
    """Integer groups are the largest that divide both `group` and every matrix's inputs."""
    files = WeightFiles(str(source), None)
    config, writer = files.config(), _WRITERS[format]
    if config.get("quantization_config"):
        raise BenchError(f"{source} is quantized already.")
    if folder.is_dir() and any(folder.iterdir()):
        raise BenchError(f"{folder} is not empty.")
    shards = {path.name: read_headers(path) for path in files.weights()}
    headers = [header for shard in shards.values() for header in shard]
    gpt_oss = config.get("model_type") == "gpt_oss"
    experts_only = gpt_oss and format == "mxfp4"
    shapes = {
        name: tensor.shape
        for header in headers
        for name, tensor in _unfused(header, torch.empty(header.shape, device="meta"), gpt_oss)
        if name.endswith(".weight") and tensor.dim() == 2
    }
    chosen = {
        name
        for name in shapes
        if (".experts." if experts_only else ".layers.") in name and not _LEFT_OUT.match(name)
    }
    group = gcd(group, *(shapes[name][1] for name in chosen))
    if group % 32 and not format.startswith("fp8"):
        raise BenchError(f"{format} needs matrices whose inputs are a multiple of 32.")

    def convert(header: Header) -> Iterator[tuple[str, Tensor]]:
        if experts_only:
            yield from _gpt_oss_mxfp4(header)
            return
        for name, tensor in _unfused(header, header.map(), gpt_oss):
            if name not in chosen:
                yield name, tensor
                continue
            for last, stored in writer.round(tensor, group).items():
                yield name.removesuffix("weight") + last, stored

    folder.mkdir(parents=True, exist_ok=True)
    for path in files.folder.iterdir():
        if path.is_file() and path.suffix in (".json", ".jinja", ".model", ".txt"):
            shutil.copyfile(path, folder / path.name)
    weight_map: dict[str, str] = {}
    for file, shard in shards.items():
        tensors = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for header in shard
            for name, tensor in convert(header)
        }
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    if (folder / INDEX).exists():
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    left_out = sorted({name.removesuffix(".weight") for name in set(shapes) - chosen} | {"lm_head"})
    settings = (_plain("mxfp4") if experts_only else writer.config)(group, left_out)
    (folder / CONFIG).write_text(json.dumps(config | {"quantization_config": settings}, indent=2))
    return folder


def _unfused(header: Header, tensor: Tensor, gpt_oss: bool) -> Iterator[tuple[str, Tensor]]:
    """Quantization tools store experts one by one, even those that were fused."""
    if not (match := _FUSED.fullmatch(header.name)):
        yield header.name, tensor
        return
    for expert, values in enumerate(tensor.mT if gpt_oss and not match[3] else tensor):
        halves = (values[::2], values[1::2]) if gpt_oss else values.chunk(2)
        parts = (
            [("down", values)] if match[2] == "down" else zip(("gate", "up"), halves, strict=True)
        )
        for projection, part in parts:
            yield f"{match[1]}.{expert}.{projection}_proj.{'bias' if match[3] else 'weight'}", part


def _gpt_oss_mxfp4(header: Header) -> Iterator[tuple[str, Tensor]]:
    tensor = header.map()
    if tensor.dim() < 3:
        yield header.name, tensor
        return
    experts = [rounding.mxfp4(weight, 32) for weight in tensor.mT]
    blocks = torch.stack([expert["weight_packed"] for expert in experts])
    yield f"{header.name}_blocks", torch.unflatten(blocks, 2, (-1, 16))
    yield f"{header.name}_scales", torch.stack([expert["weight_scale"] for expert in experts])


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a model's weights in a quantized format.")
    parser.add_argument("model", type=Path, help="a folder or a Hugging Face id, not quantized")
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("folder", type=Path, help="where to write it")
    parser.add_argument("--group-size", type=int, default=128, choices=(32, 64, 128))
    arguments = parser.parse_args()
    try:
        write_quantized(arguments.model, arguments.folder, arguments.format, arguments.group_size)
    except (BenchError, StartupError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
