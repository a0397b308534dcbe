"""All that the OpenAI layer needs of a model: everything but its weights."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import msgspec
from tokenizers import Tokenizer

from api.model import deepseek_chat, hub
from api.model.chat_template import ChatTemplate, TemplateError
from api.model.sampling_defaults import SamplingDefaults, read_generation_config
from api.model.source import ModelSource
from api.model.tokenizer_file import TOKENIZER, TokenizerFile

logger = logging.getLogger(__name__)

_FILES = [
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
]
# Gemma 3 checkpoints leave out of `text_config` whatever has its default value.
_IMPLIED = {"gemma3_text": {"vocab_size": 262_208, "max_position_embeddings": 131_072}}
# The first gpt-oss checkpoints do not list the token that ends a tool call.
_MORE_ENDS = {"gpt_oss": ("<|return|>", "<|call|>")}


class ModelError(Exception):
    """The model cannot be used, for a reason that the user can put right."""


class ModelOptions(Protocol):
    """The settings that say which model is meant, and how it is used."""

    model: str
    revision: str | None
    max_model_len: int | None
    chat_template: str | None


class _TemplateText(NamedTuple):
    """A chat template's text, and the file or option that it came from."""

    text: str
    origin: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    tokenizer: Tokenizer
    digest: str
    """A hash of the tokenizer."""
    vocab_size: int
    max_model_len: int
    end_tokens: list[int]
    control_tokens: list[int]
    """Tokens that a message's text never becomes, whether or not the chat template writes them."""
    chat_template: ChatTemplate | None
    tool_template: ChatTemplate | None
    """The template for conversations with tools. For most models it is the same one."""
    sampling_defaults: SamplingDefaults

    @classmethod
    def load(cls, settings: ModelOptions) -> Self:
        source = ModelSource(settings.model, settings.revision, _FILES, ModelError)
        outer = source.config()
        config = outer | _section(outer, "text_config")
        config = {name: value for name, value in config.items() if value is not None}
        config = _IMPLIED.get(str(config.get("model_type")), {}) | config
        vocab_size = _size(config, "vocab_size")

        shipped = TokenizerFile.load(source, ModelError)
        tokenizer = shipped.tokenizer
        if shipped.path.parent != source.own.folder:
            source.own.fetch(["added_tokens.json"])
            _check_added_tokens(source.own.folder, tokenizer)
        folders = [repository.folder for repository in source.repositories]
        special = dict(shipped.special_tokens)
        for folder in reversed(folders):
            for name in ("special_tokens_map.json", "tokenizer_config.json"):
                special |= _special_tokens(_read_json(folder / name))

        generation = _find(source, "generation_config.json")
        defaults, generation_ends = read_generation_config(
            _read_json(generation), generation, vocab_size, ModelError
        )
        named = [generation_ends, outer.get("eos_token_id"), config.get("eos_token_id")]
        if "eos_token" in special:
            named.append(tokenizer.token_to_id(special["eos_token"]))
        family = str(config.get("model_type"))
        named += map(tokenizer.token_to_id, _MORE_ENDS.get(family, ()))
        if family == "deepseek_v32" and tokenizer.token_to_id(deepseek_chat.DSML_TOKEN) is not None:
            shipped = replace(shipped, chat_template=deepseek_chat.TEMPLATE)
        ends = [token for ids in named for token in (ids if isinstance(ids, list) else [ids])]
        templates = _templates(settings.chat_template, folders, shipped, special)
        if source.adapter:
            logger.info("%s is a LoRA adapter, merged into %s.", settings.model, source.base.model)
        return cls(
            tokenizer=tokenizer,
            digest=shipped.digest,
            vocab_size=vocab_size,
            max_model_len=_max_model_len(config, settings.max_model_len),
            end_tokens=list(
                dict.fromkeys(t for t in ends if isinstance(t, int) and 0 <= t < vocab_size)
            ),
            control_tokens=shipped.control_tokens,
            chat_template=templates.get("default"),
            tool_template=templates.get("tool_use", templates.get("default")),
            sampling_defaults=defaults,
        )


def _find(source: ModelSource, name: str) -> Path:
    """An adapter's file wins over its base's. The base may lack it too."""
    return (source.own if source.own.has(name) else source.base).folder / name


def _read_json(path: Path) -> dict[str, Any]:
    """The file's fields that are not null; none if there is no such file."""
    content = hub.read_json(path, ModelError) if os.path.lexists(path) else {}
    return {name: value for name, value in content.items() if value is not None}


def _check_added_tokens(adapter: Path, tokenizer: Tokenizer) -> None:
    """Refuse a fine-tune that added tokens but saved no tokenizer: the base's would split them."""
    listed = _read_json(adapter / "tokenizer_config.json").get("added_tokens_decoder")
    entries = listed.values() if isinstance(listed, dict) else ()
    texts = [str(entry.get("content")) for entry in entries if isinstance(entry, dict)]
    for text in (*texts, *_read_json(adapter / "added_tokens.json")):
        if tokenizer.token_to_id(text) is None:
            raise ModelError(
                f"{adapter} adds the token {text!r}, but has no tokenizer.json, and its base's "
                "lacks that token. Save the fine-tune's tokenizer.json beside the adapter."
            )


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
    """Must agree with the engine's `ConfigFile.max_model_len`, which the proxy cannot import."""
    limit = _size(config, "max_position_embeddings")
    rope = _section(config, "rope_scaling") or _section(config, "rope_parameters")
    if rope.get("rope_type", rope.get("type")) == "yarn":
        trained = rope.get("original_max_position_embeddings") or limit
        try:
            limit = max(limit, int(float(trained) * float(rope.get("factor") or 1)))
        except (TypeError, ValueError, OverflowError):
            raise ModelError(
                "config.json is not valid: YaRN's factor and original_max_position_embeddings "
                "must be finite numbers."
            ) from None
    if wanted is not None and wanted > limit:
        raise ModelError(f"--max-model-len is {wanted}, but the model's context is {limit} tokens.")
    return wanted or limit


def _templates(
    override: str | None, folders: list[Path], shipped: TokenizerFile, special: dict[str, str]
) -> dict[str, ChatTemplate]:
    if override is None:
        # All come from one folder, so an adapter's template is never paired with its base's.
        sources = next(filter(None, map(_template_sources, folders)), {})
        if not sources and shipped.chat_template:
            sources = {"default": _TemplateText(shipped.chat_template, str(shipped.path))}
    elif os.path.isfile(path := Path(os.path.expanduser(override))):
        if path.suffix.lower() != ".json":
            sources = {"default": _TemplateText(hub.read_text(path, ModelError), str(path))}
        elif not (sources := _inline_templates(path)):
            raise ModelError(f"--chat-template {override} has no chat_template entry.")
    elif "{{" in override or "{%" in override or not override.strip():
        sources = {"default": _TemplateText(override, "--chat-template")}
    else:
        raise ModelError(f"--chat-template {override} is neither a file nor a Jinja template.")
    templates = {}
    for name, (text, origin) in sources.items():
        if not text.strip():
            raise ModelError(f"The chat template in {origin} is empty.")
        try:
            templates[name] = ChatTemplate(text, special)
        except TemplateError as error:
            message = f"The chat template in {origin} is not valid Jinja: {error}"
            raise ModelError(message) from error
    return templates


def _template_sources(folder: Path) -> dict[str, _TemplateText]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if os.path.lexists(files["default"]):
        return {
            name: _TemplateText(hub.read_text(path, ModelError), str(path))
            for name, path in files.items()
            if os.path.lexists(path)
        }
    inline = (folder / "tokenizer_config.json", folder / "chat_template.json")
    return next(filter(None, map(_inline_templates, inline)), {})


def _inline_templates(path: Path) -> dict[str, _TemplateText]:
    entry = _read_json(path).get("chat_template", [])
    try:
        inline: str | list[_NamedTemplate] = msgspec.convert(entry, str | list[_NamedTemplate])
    except msgspec.ValidationError as error:
        raise ModelError(f"chat_template in {path} is not valid: {error}") from error
    named = [_NamedTemplate("default", inline)] if isinstance(inline, str) else inline
    used = ("default", "tool_use")
    return {one.name: _TemplateText(one.template, str(path)) for one in named if one.name in used}
