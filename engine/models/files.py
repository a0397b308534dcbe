"""Finding a model's config.json and weight files, in a folder or on the Hugging Face hub."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from api.model import hub
from api.model.source import CONFIG as CONFIG
from api.model.source import INDEX, ONLY_SAFETENSORS, SINGLE_FILE, ModelSource
from engine.errors import StartupError

_FILES_AT_ONCE = 8
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".safetensors")
_SIDE_FILES = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]


class WeightFiles:
    """Creating one fetches only configs and any adapter, so a refusal costs little download."""

    def __init__(self, model: str, revision: str | None, base_folder: str | None = None) -> None:
        self.source = ModelSource(model, revision, _SIDE_FILES, StartupError, base_folder)
        self.folder = self.source.base.folder
        """Where the weights lie, or will. For an adapter, these are its base's."""

    def config(self) -> dict[str, Any]:
        return self.source.config()

    def side_files(self) -> list[str]:
        """The files beside config.json in which quantization tools keep their settings."""
        return list(filter(self.source.base.has, _SIDE_FILES))

    def weights(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        base, kinds = self.source.base, [SINGLE_FILE, INDEX]
        if not self.are_here():
            base.fetch(kinds)
        if not any(map(base.has, kinds)):
            self._refuse_weights()
        names = self._file_names()
        base.fetch(names)
        for name in names:
            if not base.has(name):
                raise StartupError(f"{self.source.name} lacks {name}, which {INDEX} lists")
        return [self.folder / name for name in names]

    def are_here(self) -> bool:
        return all(map(self.source.base.has, self._file_names()))

    def tensor_names(self) -> list[str]:
        """What the index lists, without downloading a weight. A single file has no index."""
        base = self.source.base
        base.fetch([INDEX])
        if base.has(INDEX):
            return list(self._index())
        names = base.listing()
        if SINGLE_FILE not in names and any(name.endswith(_OTHER_WEIGHTS) for name in names):
            self._refuse_weights()
        return []

    def _refuse_weights(self) -> NoReturn:
        self.source.refuse_other_formats()
        raise StartupError(
            f"{self.source.name} has no {SINGLE_FILE} or {INDEX}. {ONLY_SAFETENSORS}"
        )

    def _file_names(self) -> list[str]:
        """Only these are fetched: a repository may hold its weights in another form too."""
        base = self.source.base
        if base.has(SINGLE_FILE) or not base.has(INDEX):
            return [SINGLE_FILE]
        return sorted(set(self._index().values()))

    def _index(self) -> dict[str, str]:
        files = hub.read_json(self.folder / INDEX, StartupError).get("weight_map")
        if not isinstance(files, dict) or not files:
            raise StartupError(f"{self.folder / INDEX} has no weight_map")
        for name in files.values():
            if not isinstance(name, str) or "/" in name or name in ("", ".", ".."):
                raise StartupError(f"{INDEX} lists {name!r}, which is not a file beside it")
        return files


def content_digest(files: list[Path]) -> str:
    """The same for the same files, wherever they lie."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return hashlib.sha256("".join(pool.map(_sha256, files)).encode()).hexdigest()


def _sha256(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # the hub's cache names large files by this very hash
    with target.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
