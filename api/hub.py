"""Finds MODEL, in a folder or on the Hugging Face hub, and says why when that fails.

The OpenAI layer and the engine each read a part of a model. `fault` is the caller's kind of error.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def local_folder(model: str, fault: type[Exception]) -> Path | None:
    """None for what can only be a Hugging Face id."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path).absolute()
    if model.startswith(("/", ".", "~")) or os.path.exists(path):
        raise fault(f"{model} is not a folder. MODEL is a folder or a Hugging Face id.")
    return None


@contextmanager
def fetching(what: str, model: str, revision: str | None, fault: type[Exception]) -> Iterator[None]:
    """Turns whatever a download raises into one line that names the cause."""
    from huggingface_hub import constants, errors  # slow to import, and a folder needs neither

    try:
        yield
    except errors.GatedRepoError as error:
        raise fault(f"{model} is gated: accept its terms on the hub and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise fault(f"{model} has no revision {revision!r}.") from error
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
            f"{model} is not a folder, and {what} could not be fetched from Hugging Face: {cause}"
        ) from error


def read_json(path: Path, fault: type[Exception]) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise fault(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise fault(f"cannot read {path}, which is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise fault(f"{path} does not hold a JSON object.")
    return content
