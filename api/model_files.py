"""All that the OpenAI layer needs of a model: everything but its weights."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
from tokenizers import Tokenizer

from api import hub
from api.chat_template import ChatTemplate, TemplateError
from api.settings import ServiceSettings

_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
]
# Gemma 3 checkpoints leave out of `text_config` whatever has its default value.
_IMPLIED = {"gemma3_text": {"vocab_size": 262_208, "max_position_embeddings": 131_072}}


class ModelError(Exception):
    """The model cannot be used, for a reason that the user can put right."""


class SamplingDefaults(msgspec.Struct, frozen=True):
    """From `generation_config.json`; where it is silent, OpenAI's."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    folder: Path
    tokenizer: Tokenizer
    tokenizer_path: Path
    digest: str
    vocab_size: int
    max_model_len: int
    end_tokens: list[int]
    chat_template: ChatTemplate | None
    tool_template: ChatTemplate | None
    """The template for conversations with tools. For most models it is the same one."""
    sampling_defaults: SamplingDefaults

    @classmethod
    def load(cls, settings: ServiceSettings) -> Self:
        folder = _locate(settings.model, settings.revision)
        for name in ("config.json", "tokenizer.json"):
            if not (folder / name).is_file():
                raise ModelError(f"{settings.model} has no {name}.")
        outer = _read_json(folder / "config.json")
        config = outer | _section(outer, "text_config")
        config = _IMPLIED.get(config.get("model_type", ""), {}) | config
        generation = _read_json(folder / "generation_config.json")
        tokenizer_config = _read_json(folder / "tokenizer_config.json")
        special = _special_tokens(_read_json(folder / "special_tokens_map.json"))
        special |= _special_tokens(tokenizer_config)

        tokenizer_path = folder / "tokenizer.json"
        tokenizer = _load_tokenizer(tokenizer_path)
        vocab_size = _size(config, "vocab_size")
        named = [source.get("eos_token_id") for source in (generation, outer, config)]
        if "eos_token" in special:
            named.append(tokenizer.token_to_id(special["eos_token"]))
        ends = [token for ids in named for token in (ids if isinstance(ids, list) else [ids])]
        templates = _templates(settings.chat_template, folder, tokenizer_config, special)
        return cls(
            folder=folder,
            tokenizer=tokenizer,
            tokenizer_path=tokenizer_path,
            digest=hashlib.sha256(tokenizer_path.read_bytes()).hexdigest()[:16],
            vocab_size=vocab_size,
            max_model_len=_max_model_len(config, settings.max_model_len),
            end_tokens=list(
                dict.fromkeys(t for t in ends if isinstance(t, int) and 0 <= t < vocab_size)
            ),
            chat_template=templates.get("default"),
            tool_template=templates.get("tool_use", templates.get("default")),
            sampling_defaults=_sampling_defaults(generation),
        )


def _locate(model: str, revision: str | None) -> Path:
    if folder := hub.local_folder(model, ModelError):
        return folder

    # Slow to import, and a folder does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with hub.fetching("its files", model, revision, ModelError), disable_progress_bars():
        return Path(snapshot_download(model, revision=revision, allow_patterns=_FILES))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    """The file's fields that are not null; none if there is no such file."""
    content = hub.read_json(path, ModelError) if path.is_file() else {}
    return {name: value for name, value in content.items() if value is not None}


def _load_tokenizer(path: Path) -> Tokenizer:
    # Prompts are encoded one at a time on our own threads; its pool would only take cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ModelError(f"{path} is not a valid tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name) or {}
    if not isinstance(section, dict):
        raise ModelError(f"config.json is not valid: {name} is not an object.")
    return section


def _size(config: dict[str, Any], name: str) -> int:
    value = config.get(name)
    if not isinstance(value, int) or value < 1:
        architecture = config.get("architectures") or config.get("model_type")
        raise ModelError(
            f"config.json has no usable {name}: its architecture, {architecture}, is not supported."
        )
    return value


def _max_model_len(config: dict[str, Any], wanted: int | None) -> int:
    """The engine's `ConfigFile.max_model_len`, for a proxy, which cannot import that."""
    limit = _size(config, "max_position_embeddings")
    rope = _section(config, "rope_scaling") or _section(config, "rope_parameters")
    if rope.get("rope_type", rope.get("type")) == "yarn":
        trained = rope.get("original_max_position_embeddings") or limit
        limit = max(limit, int(trained * (rope.get("factor") or 1)))
    if wanted is not None and wanted > limit:
        raise ModelError(f"--max-model-len is {wanted}, but the model's context is {limit} tokens.")
    return wanted or limit


def _sampling_defaults(generation: dict[str, Any]) -> SamplingDefaults:
    try:
        return msgspec.convert(generation, SamplingDefaults, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"generation_config.json is not valid: {error}") from error


def _templates(
    override: str | None, folder: Path, tokenizer_config: dict[str, Any], special: dict[str, str]
) -> dict[str, ChatTemplate]:
    if override is None:
        sources = _template_sources(folder, tokenizer_config)
    elif os.path.isfile(override):
        sources = {"default": _read_text(Path(override))}
    elif "{{" in override or "{%" in override:
        sources = {"default": override}
    else:
        raise ModelError(f"--chat-template {override} is neither a file nor a Jinja template.")
    try:
        return {name: ChatTemplate(source, special) for name, source in sources.items()}
    except TemplateError as error:
        raise ModelError(f"The chat template is not valid Jinja: {error}") from error


def _template_sources(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if files["default"].is_file():
        return {name: _read_text(path) for name, path in files.items() if path.is_file()}
    inline = (_read_json(folder / "chat_template.json") | tokenizer_config).get("chat_template", [])
    if isinstance(inline, str):
        return {"default": inline}
    return {entry["name"]: entry["template"] for entry in inline if entry["name"] in files}
