"""The weight formats, by config.json's `quant_method`."""

from typing import Any

import msgspec

from engine.errors import StartupError
from engine.weights.awq import Awq
from engine.weights.compressed_tensors import CompressedTensors
from engine.weights.format import Format, require
from engine.weights.fp8 import Fp8
from engine.weights.gptq import Gptq
from engine.weights.mxfp4 import Mxfp4

FORMATS: dict[str, type[Format]] = {
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
    "awq": Awq,
    "gptq": Gptq,
}


def read_format(entries: dict[str, Any], side_files: list[str]) -> Format | None:
    """`side_files` are the files beside config.json in which other tools describe a format."""
    text = entries.get("text_config")
    found = _without_nulls(text if isinstance(text, dict) else {}) | _without_nulls(entries)
    if "hf_quant_config.json" in side_files:
        raise _refusal("NVIDIA ModelOpt, such as NVFP4 (hf_quant_config.json)")
    if "quantization" in found:
        raise _refusal("MLX (`quantization` in config.json)")
    config = found.get("quantization_config", found.get("compression_config"))
    if config is None:
        if side_files:
            raise StartupError(
                f"its weights are quantized by {side_files[0]}, but config.json has no "
                "quantization_config. Copy the settings there, with their quant_method"
            )
        return None
    if not isinstance(config, dict):
        raise StartupError("config.json is not valid: quantization_config is not an object")
    method = _method(config)
    if method not in FORMATS:
        raise _refusal(method + (f" {config['quant_algo']}" if "quant_algo" in config else ""))
    try:
        for key, allowed in FORMATS[method].ONLY.items():
            if key in config:
                require(key, config[key], allowed)
        return msgspec.convert(config | {"quant_method": method}, FORMATS[method])
    except (StartupError, msgspec.ValidationError) as error:
        raise StartupError(f"in the quantization_config of {method}, {error}") from error


def _method(config: dict[str, Any]) -> str:
    if "quant_method" in config:
        return str(config["quant_method"]).lower()
    if {"load_in_4bit", "load_in_8bit"} & set(config):
        return "bitsandbytes"
    raise StartupError("config.json is not valid: quantization_config has no quant_method")


def _without_nulls(entries: dict[str, Any], depth: int = 4) -> dict[str, Any]:
    """Null means the default. No format reads entries that lie deeper than `depth`."""
    return {
        key: _without_nulls(value, depth - 1) if depth and isinstance(value, dict) else value
        for key, value in entries.items()
        if value is not None
    }


def _refusal(name: str) -> StartupError:
    return StartupError(
        f"the weight format {name[:100]!r} is not supported. These are: {', '.join(FORMATS)}"
    )
