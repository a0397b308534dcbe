"""Where the cluster secret comes from, and where `serve` leaves it for other commands."""

import logging
from pathlib import Path

from pydantic import SecretStr

from engine.errors import StartupError
from protocol.secret_files import make_if_missing
from protocol.tls import secrets_in

logger = logging.getLogger(__name__)

_SHORTEST_SAFE = 16


def resolve(given: SecretStr | None, file: Path | None, *, create: bool) -> SecretStr | None:
    """The secrets that were given, or else the file's, with a space between each two."""
    if given is not None:
        source, text = "the cluster secret", given.get_secret_value()
    elif file is not None:
        source = f"--cluster-secret-file {file}"
        try:
            if create:
                make_if_missing(file)
            text = file.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise StartupError(f"{source}: {error.strerror}") from error
    else:
        return None
    secrets = text.split()
    if not secrets:
        raise StartupError(f"{source} is empty")
    if not all("!" <= character <= "~" for character in "".join(secrets)):
        raise StartupError(f"{source} must be printable ASCII")
    # Each word of a phrase or a comment would open the cluster by itself.
    if len(secrets) > 2 or (len(secrets) == 2 and max(map(len, secrets)) < _SHORTEST_SAFE):
        raise StartupError(
            f"{source} has {len(secrets)} words. A secret has no spaces. To replace one, give it "
            f"together with a new one of at least {_SHORTEST_SAFE} characters"
        )
    return SecretStr(" ".join(secrets))


def warn_if_weak(secrets: SecretStr | None) -> None:
    if secrets and min(map(len, secrets_in(secrets))) < _SHORTEST_SAFE:
        logger.warning(
            "A cluster secret of under %d characters can be guessed from captured traffic. "
            "Use one such as the output of `openssl rand -hex 32`.",
            _SHORTEST_SAFE,
        )


def saved_for(port: int) -> Path:
    """The file in which `serve` keeps the secret of the cluster on this port."""
    from node.runtime_folder import runtime_folder

    return runtime_folder() / f"{port}.secret"
