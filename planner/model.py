"""A model's shape, from its config.json alone."""

from pathlib import Path

from benchmarks.command import publishable
from benchmarks.errors import BenchError
from engine.errors import StartupError
from engine.models.config import ModelConfig
from engine.models.families import read_config
from engine.models.files import CONFIG, WeightFiles


def read_model(model: str, plain: bool = False) -> tuple[str, ModelConfig, int]:
    """Its name without this machine's paths, its settings, and its context length.

    A `plain` one must be unquantized, and attend densely.
    """
    if Path(model).name == CONFIG:
        model = str(Path(model).parent)
    try:
        entries = WeightFiles(model, None).config()
        spelled, _ = read_config(entries)
        config = spelled.normalise()
    except StartupError as error:
        raise BenchError(f"{error}.") from None
    if config.delta:
        raise BenchError("The planner cannot simulate a model with a recurrent state.")
    is_quantized = any(
        "quantization_config" in e for e in (entries, entries.get("text_config", {}))
    )
    if plain and (is_quantized or config.indexer):
        raise BenchError(
            "A data sheet gives the times of bf16 weights and dense attention only. "
            "Measure this model with `kvrelay plan profile`."
        )
    name = Path(model).resolve().name if Path(model).is_dir() else publishable(model)
    return name, config, spelled.max_model_len()
