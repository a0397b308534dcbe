"""Finding a model's config.json and weight files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download

from engine.errors import StartupError

CONFIG = "config.json"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FILES_AT_ONCE = 8


class ModelFiles:
    """Creating one fetches only config.json, so that a refusal costs no download."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._model = model
        self._revision = revision
        self._local = Path(model).expanduser().is_dir()
        if self._local:
            self.folder = Path(model).expanduser().absolute()
        elif model.startswith(("/", ".", "~")) or Path(model).exists():
            raise StartupError(f"{model} is not a folder")
        elif config := self._download(CONFIG):
            self.folder = config.parent
            self._revision = self.folder.name  # the commit, so that a push cannot mix versions
        else:
            raise StartupError(f"{model} has no {CONFIG}")

    def config(self) -> dict[str, Any]:
        if not self._has(CONFIG):
            raise StartupError(f"{self._model} has no {CONFIG}")
        return _read_json(self.folder / CONFIG)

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
        files = _read_json(self.folder / _INDEX).get("weight_map")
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
        model = self._model
        try:
            return Path(hf_hub_download(model, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            cause = "HF_HUB_OFFLINE is set"
            if not constants.HF_HUB_OFFLINE:
                cause = f"the hub did not supply it ({_one_line(error.__cause__ or error)})"
            raise StartupError(f"{name} of {model} is not downloaded, and {cause}") from error
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise StartupError(f"{model} has no revision {self._revision!r}") from error
        except errors.GatedRepoError as error:
            raise StartupError(
                f"{model} is gated: accept its terms on the hub, and set HF_TOKEN"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise StartupError(
                f"{model} is neither a folder nor a model on the hub (if private, set HF_TOKEN)"
            ) from error
        except Exception as error:  # the hub's client passes on its transports' many errors
            raise StartupError(f"cannot download {name} of {model}: {_one_line(error)}") from error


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


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
