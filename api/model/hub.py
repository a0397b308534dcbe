"""Reads a model's files from a folder or the Hugging Face hub, and says why when that fails.

The OpenAI layer and the engine each read a part of a model. `fault` is the caller's kind of error.
"""

import io
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


class Repository:
    """A folder, or one commit of a model on the hub. Creating one fetches the files in `names`."""

    def __init__(
        self, model: str, revision: str | None, names: Sequence[str], fault: type[Exception]
    ) -> None:
        self.model = model
        self._revision = revision
        self._fault = fault
        path = os.path.expanduser(model)
        self.is_local = os.path.isdir(path)
        if self.is_local:
            self.folder = Path(path).absolute()
        elif model.startswith(("/", ".", "~")) or os.path.exists(path):
            raise fault(f"{model} is not a folder. A model is a folder or a Hugging Face id.")
        else:
            with self._explaining():
                self.folder = self._first_download(names)
            self._revision = self.folder.name  # the commit, so that a push cannot mix versions

    def has(self, name: str) -> bool:
        """A broken link counts, so that it is reported instead of being taken for no file."""
        return os.path.lexists(self.folder / name)

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads those of the files that exist and are not here yet."""
        if not self.is_local and not all(map(self.has, names)):
            with self._explaining():
                self._download(names)

    def listing(self) -> list[str]:
        """The files' names, to explain a refusal. Without the hub, only those that are here."""
        if not self.is_local:
            from huggingface_hub import HfApi

            with suppress(Exception):  # The hub's or its HTTP client's.
                return HfApi().list_repo_files(self.model, revision=self._revision)
        return [path.name for pattern in ("*", "*/*") for path in self.folder.glob(pattern)]

    def _first_download(self, names: Sequence[str]) -> Path:
        # These are slow to import, and a folder does not need them.
        from huggingface_hub import errors
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            try:
                return self._download(names)
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
                answer = getattr(error, "response", getattr(error.__cause__, "response", None))
                if answer is None or answer.status_code != HTTPStatus.NOT_FOUND:
                    raise
                if not (commit := self._commit_of_files(names)):
                    raise
            message = "The hub lacks the commit that it names for %s; using %s."
            logger.warning(message, self.model, commit)
            self._revision = commit
            return self._download(names)

    def _commit_of_files(self, names: Sequence[str]) -> str | None:
        """A mirror may name a newer commit than the one whose files it serves."""
        from huggingface_hub import errors, hf_hub_download

        for name in names:
            with suppress(errors.EntryNotFoundError):
                return Path(hf_hub_download(self.model, name, revision=self._revision)).parent.name
        return None

    def _download(self, names: Sequence[str]) -> Path:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(self.model, revision=self._revision, allow_patterns=[*names]))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from huggingface_hub import constants, errors

        model, revision, fault = self.model, self._revision, self._fault
        try:
            yield
        except errors.GatedRepoError as error:
            message = f"{model} is gated: accept its terms on the hub and set HF_TOKEN."
            raise fault(message) from error
        except errors.RevisionNotFoundError as error:
            raise fault(f"{model} has no revision {revision or 'main'!r}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise fault(
                f"{model!r} is neither a folder nor a model on Hugging Face. "
                "If it is private, set HF_TOKEN."
            ) from error
        except Exception as error:  # The hub's, its HTTP client's or the file system's.
            cause = " ".join(str(error.__cause__ or error).split())
            if constants.HF_HUB_OFFLINE:
                cause = "HF_HUB_OFFLINE is set"
            raise fault(
                f"{model} is not a folder, and its files could not be fetched from Hugging Face: "
                f"{cause}"
            ) from error


def read_text(path: Path, fault: type[Exception]) -> str:
    """The same text from UTF-8, UTF-16 or UTF-32, with or without a BOM, and any line ends."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise fault(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise fault(f"cannot read {path}, line {line}: {error.reason}. Save it as UTF-8.") from None


def read_json(path: Path, fault: type[Exception]) -> dict[str, Any]:
    text = read_text(path, fault)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise fault(f"cannot read {path}, which is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise fault(f"{path} does not hold a JSON object.")
    return content
