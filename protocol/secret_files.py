"""Files that hold a random secret, and that the first service to start makes."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import SecretStr


def fresh() -> SecretStr:
    return SecretStr(secrets.token_urlsafe(32))


def write(file: Path, secret: SecretStr) -> None:
    """Make a file that only its owner can read, and that is never seen half written."""
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
        draft.write(secret.get_secret_value() + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, file)


def make_if_missing(file: Path) -> bool:
    """Say whether this call made it. Of services that start together, only one does."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            write(file, fresh())
            return True
    return False
