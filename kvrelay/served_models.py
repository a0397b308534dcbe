"""The models of `kvrelay serve`: what each is called, and getting its files onto the disk."""

import asyncio
import logging
import os
from typing import NamedTuple

from api.model.files import ModelFiles
from engine.errors import StartupError
from engine.models.files import WeightFiles
from kvrelay.child import Child
from kvrelay.options import environment, flag
from node.settings import NodeSettings
from proxy.settings import ProxySettings

log = logging.getLogger(__name__)

_FOR_ONE_MODEL = ("revision", "chat_template", "tool_call_parser", "reasoning_parser")


class Fetched(NamedTuple):
    can_chat: bool
    weight_bytes: int
    """On the disk."""


def settings_by_model(proxy: ProxySettings, node: NodeSettings) -> list[NodeSettings]:
    """For each model, the options of its nodes."""
    if not (others := proxy.other_model_names):
        return [node]
    models = [node.model, *others]
    defaults = NodeSettings.model_fields
    given = [flag(name) for name in _FOR_ONE_MODEL if getattr(node, name) != defaults[name].default]
    if node.rank_drafter:
        given.append("a draft model or head")
    if given:
        raise StartupError(
            f"{', '.join(given)} would apply to all {len(models)} models. Serve one, and add the "
            "others' nodes with their own options (see docs/rollouts.md)"
        )
    names = node.model_names if node.served_model_name else models
    if len(names) != len(models):
        raise StartupError(
            f"with {len(models)} models, --served-model-name takes one name for each, "
            f"but it has {len(names)}"
        )
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise StartupError(f"two models are named {twice}: use --served-model-name")
    return [
        node.model_copy(update={"model": model, "served_model_name": name})
        for model, name in zip(models, names, strict=True)
    ]


def fetch(settings: NodeSettings) -> Fetched:
    """Download a model once for all services."""
    log.info("Checking %s", settings.model)
    files = ModelFiles.load(settings)
    weights = WeightFiles(settings.model, settings.revision)
    if not any(weights.folder.glob("*.safetensors")):
        # A child refuses an unknown architecture before the download; that check needs torch.
        log.info("Fetching its weights")
        end = asyncio.run(Child("fetch", "fetch", os.environ | environment(settings)).run())
        if end.status != 0:
            raise StartupError(end.report or f"the download {end}")
    paths = weights.weights()  # completes a download that was cut short
    # A node reports a broken link, with its cause.
    size = sum(path.stat().st_size for path in paths if path.exists())
    return Fetched(files.chat_template is not None, size)
