"""Finding a model's config.json and weight files, in a folder or on the Hugging Face hub."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from api import hub
from engine.errors import StartupError

CONFIG = "config.json"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FILES_AT_ONCE = 8


class WeightFiles:
    """Creating one fetches only config.json, so that a refusal costs no download."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._model = model
        self._revision = revision
        folder = hub.local_folder(model, StartupError)
        self._local = folder is not None
        if folder:
            self.folder = folder
        elif config := self._download(CONFIG):
            self.folder = config.parent
            self._revision = self.folder.name  # the commit, so that a push cannot mix versions
        else:
            raise StartupError(f"{model} has no {CONFIG}")

    def config(self) -> dict[str, Any]:
        if not self._has(CONFIG):
            raise StartupError(f"{self._model} has no {CONFIG}")
        return hub.read_json(self.folder / CONFIG, StartupError)

    def weights(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        # What is already here decides first: asking the hub for the other kind fails offline.
        kinds = sorted((_SINGLE, _INDEX), key=lambda name: not (self.folder / name).is_file())
        kind = next(filter(self._has, kinds), None)
        if kind is None:
            raise StartupError(
                f"{self._model} has no {_SINGLE} or {_INDEX}. Only safetensors weights are "
                "loaded: .bin and .pt files are pickles, which can run code"
            )
        names = [_SINGLE] if kind == _SINGLE else self._shards()
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for name, found in zip(names, pool.map(self._has, names), strict=True):
                if not found:
                    raise StartupError(f"{self._model} lacks {name}, which {_INDEX} lists")
        return [self.folder / name for name in names]

    def _shards(self) -> list[str]:
        files = hub.read_json(self.folder / _INDEX, StartupError).get("weight_map")
        if not isinstance(files, dict) or not files:
            raise StartupError(f"{self.folder / _INDEX} has no weight_map")
        for name in files.values():
            if not isinstance(name, str) or Path(name).name != name:
                raise StartupError(f"{_INDEX} lists {name!r}, which is not a file beside it")
        return sorted(set(files.values()))

    def _has(self, name: str) -> bool:
        if (self.folder / name).is_file():
            return True
        return not self._local and self._download(name) is not None

    def _download(self, name: str) -> Path | None:
        """None if the repository has no such file."""
        with hub.fetching(name, self._model, self._revision, StartupError):
            try:
                return Path(hf_hub_download(self._model, name, revision=self._revision))
            except errors.LocalEntryNotFoundError:
                raise  # a kind of the next, but the hub was never reached
            except errors.EntryNotFoundError:
                return None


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
