"""--api-key's value: one key, or several as a JSON list. So a key may hold any character."""

import json
from contextlib import suppress

from pydantic import SecretStr


def listed_keys(given: SecretStr | None) -> list[str]:
    text = given.get_secret_value() if given else ""
    with suppress(ValueError, RecursionError):
        keys = json.loads(text)
        if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
            return keys
    return [text] if text else []


def first_key(given: SecretStr | None) -> SecretStr | None:
    """The key that a command sends, where it shares KVRELAY_API_KEY with the service."""
    return next(map(SecretStr, listed_keys(given)), None)
