"""Where MODEL's files are: in one repository, or in a PEFT adapter's and its base model's."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from api.model import hub
from api.model.adapter_config import AdapterConfig

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ONLY_SAFETENSORS = (
    "Only safetensors weights are loaded: .bin and .pt files are pickles, which can run code"
)
_NO_GGUF = "GGUF is not supported. Serve the model's safetensors, which may be quantized."
# A file, or llama.cpp's way to name one of a repository's files: owner/name:Q4_K_M.
_GGUF_NAME = re.compile(r".*(\.gguf|:(UD-)?([IT]?Q|B?F|MXFP)\d\w*)", re.IGNORECASE)


class ModelSource:
    """Fetches config.json, the files in `names` and any adapter, but not the base's weights.

    `own` is the repository that MODEL names, and `base` the one with config.json and the weights.
    They differ only for an adapter that does not lie beside its base.
    """

    def __init__(
        self,
        model: str,
        revision: str | None,
        names: Sequence[str],
        fault: type[Exception],
        base_folder: str | None = None,
    ) -> None:
        """`base_folder` is where an earlier ModelSource found the adapter's base."""
        self._fault = fault
        if _GGUF_NAME.fullmatch(model) and not os.path.isdir(os.path.expanduser(model)):
            raise fault(f"{model} names a GGUF file. {_NO_GGUF}")
        names = [CONFIG, ADAPTER_CONFIG, *names]
        self.own = self.base = hub.Repository(model, revision, names, fault)
        self.adapter = self._read_adapter()
        if self.adapter and not self._holds_base(self.adapter):
            self.base = self._named_base(self.adapter, names, base_folder)
        # Some GGUF repositories have a config.json too, but they lack the tokenizer's files.
        if not self.base.has(CONFIG) or "gguf" in Path(self.base.model).name.lower():
            self.refuse_other_formats()
        if not self.base.has(CONFIG):
            raise fault(f"{self.name} has no {CONFIG}.")

    @property
    def name(self) -> str:
        """For messages about config.json and the weights."""
        if self.base is self.own:
            return self.own.model
        return f"{self.base.model} (base_model_name_or_path in {self.own.model}/{ADAPTER_CONFIG})"

    @property
    def repositories(self) -> list[hub.Repository]:
        """Where tokenizer files and templates are looked for. The first that has one wins."""
        return [self.own] if self.base is self.own else [self.own, self.base]

    @property
    def adapter_weights(self) -> Path:
        return self.own.folder / ADAPTER_WEIGHTS

    def refuse_other_formats(self) -> None:
        """Names the form that the weights have, if that is the only one and we do not read it."""
        names = self.base.listing()
        if SINGLE_FILE in names or INDEX in names:
            return
        if any(name.lower().endswith(".gguf") for name in names):
            raise self._fault(f"{self.name} has only GGUF weights. {_NO_GGUF}")
        if any(name.startswith("consolidated") for name in names):
            raise self._fault(
                f"{self.name} has only `consolidated` weights, which are not supported. "
                "Serve a repository that has them in Hugging Face's format."
            )

    def base_config(self) -> dict[str, Any]:
        return hub.read_json(self.base.folder / CONFIG, self._fault)

    def config(self) -> dict[str, Any]:
        """The base's config.json, with what the adapter's tensors change in the model's shape."""
        entries = self.base_config()
        if self.adapter is None:
            return entries
        changes: dict[str, Any] = {}
        for name, shape in self._adapter_shapes().items():
            if not {"embed_tokens", "lm_head"} & set(name.split(".")):
                continue
            # An adapter can change the embedding and the head differently, so each is held apart.
            changes["tie_word_embeddings"] = False
            # A fine-tune that added tokens saves the resized matrices, but no config.json.
            if name.endswith(".weight") and ".lora_" not in name and len(shape) == 2:
                changes["vocab_size"] = shape[0]
        if isinstance(text := entries.get("text_config"), dict):
            return entries | {"text_config": text | changes}
        return entries | changes

    def _read_adapter(self) -> AdapterConfig | None:
        own = self.own
        if not own.has(ADAPTER_CONFIG):
            for name in filter(own.has, (ADAPTER_WEIGHTS, "adapter_model.bin")):
                raise self._fault(
                    f"{own.model} has {name}, but no {ADAPTER_CONFIG} to say how it is merged."
                )
            return None
        adapter = AdapterConfig.read(own.folder / ADAPTER_CONFIG, self._fault)
        own.fetch([ADAPTER_WEIGHTS])
        if not own.has(ADAPTER_WEIGHTS):
            raise self._fault(
                f"{own.model} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. {ONLY_SAFETENSORS}"
            )
        return adapter

    def _holds_base(self, adapter: AdapterConfig) -> bool:
        own = self.own
        if own.folder.match("models--*/snapshots/*"):
            # On the hub, weights beside an adapter often have it merged in already, so we take the
            # named base, as transformers does. We test the path, as ranks open the hub's cache.
            return own.has(CONFIG) and not adapter.base_model_name_or_path
        # Trainers save a config.json beside an adapter, so that file alone does not make a base.
        weights = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
        return any(map(own.has, weights))

    def _named_base(
        self, adapter: AdapterConfig, names: Sequence[str], folder: str | None
    ) -> hub.Repository:
        model, name = self.own.model, adapter.base_model_name_or_path
        if not name:
            raise self._fault(
                f"{model} is an adapter without base weights. Name its base model as "
                f"base_model_name_or_path in {ADAPTER_CONFIG}."
            )
        where = f"{model}/{ADAPTER_CONFIG} names {name} as base_model_name_or_path"
        try:
            base = hub.Repository(folder or name, adapter.revision, names, self._fault)
        except self._fault as error:
            raise self._fault(f"{where}, but {error}") from error
        if base.has(ADAPTER_CONFIG):
            raise self._fault(f"{where}, which is an adapter too. Only one adapter is merged.")
        return base

    def _adapter_shapes(self) -> dict[str, list[int]]:
        path = self.adapter_weights
        try:
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                return {name: file.get_slice(name).get_shape() for name in names}
        except (SafetensorError, OSError) as error:
            raise self._fault(f"{path} is truncated, damaged or unreadable: {error}") from error
