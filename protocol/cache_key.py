"""The key of --cache-key-file, and what it seals. docs/tiers.md fixes the format."""

import codecs
import hmac
import logging
import os
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from protocol.secret_files import make_if_missing

logger = logging.getLogger(__name__)

CACHE_KEY_HELP = (
    "A key that seals the disk and remote tiers and --response-store, so that their stores can "
    "neither read nor forge what they hold. A missing file is made."
)
SHORTEST_KEY, LONGEST_KEY = 32, 4096

PREAMBLE = b"KVRE\x02\x00\xfd\xff"
"""That of a KV entry of format 2."""
_NONCE_BYTES, _TAG_BYTES = 12, 16
_CIPHERTEXT_AT = len(PREAMBLE) + _NONCE_BYTES
SEAL_BYTES = _CIPHERTEXT_AT + _TAG_BYTES
"""How much longer sealing makes an entry."""


class CacheKeyError(ValueError):
    """The file cannot be used."""


class CacheKey:
    def __init__(self, secret: bytes) -> None:
        derived = HKDF(SHA256(), 72, None, b"kvrelay sealed entries 2").derive(secret)
        # A block's key is a hash, and exactly one AES block long. So this mode is plain AES.
        self._names = Cipher(algorithms.AES(derived[:32]), modes.ECB())
        self._entries = derived[32:64]
        self.id = derived[64:].hex()
        """Tells this key from others, and nothing about it."""

    @classmethod
    def from_file(cls, file: Path) -> Self:
        try:
            if make_if_missing(file := file.expanduser()):
                logger.info("Made the cache key %s. All that share a store need this file.", file)
            with file.open("rb") as stream:
                content = stream.read(LONGEST_KEY + 1)
        except OSError as error:
            raise CacheKeyError(f"--cache-key-file {file}: {error.strerror}") from None
        secret = content.removeprefix(codecs.BOM_UTF8).strip()
        if len(secret) < SHORTEST_KEY or len(content) > LONGEST_KEY:
            raise CacheKeyError(
                f"--cache-key-file {file} must hold {SHORTEST_KEY} to {LONGEST_KEY} random "
                "characters. Name a file that does not exist, and kvrelay makes it."
            )
        return cls(secret)

    def hide(self, keys: bytes) -> bytes:
        """Blocks' keys as the store sees them. With the real ones, it could confirm a prompt."""
        return self._names.encryptor().update(keys)

    def reveal(self, hidden: bytes) -> bytes:
        return self._names.decryptor().update(hidden)

    def seal(self, name: str, data: bytes | memoryview) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return b"".join((PREAMBLE, nonce, self._cipher(name).encrypt(nonce, data, PREAMBLE)))

    def open(self, name: str, sealed: bytes | memoryview) -> bytes | None:
        """None unless this key sealed it under this name."""
        if len(sealed) < SEAL_BYTES or sealed[: len(PREAMBLE)] != PREAMBLE:
            return None
        nonce, ciphertext = sealed[len(PREAMBLE) : _CIPHERTEXT_AT], sealed[_CIPHERTEXT_AT:]
        try:
            return self._cipher(name).decrypt(nonce, ciphertext, PREAMBLE)
        except InvalidTag:
            return None

    def _cipher(self, name: str) -> AESGCM:
        """Each name has its own key. One key is safe for only 2^32 random nonces."""
        return AESGCM(hmac.digest(self._entries, name.encode(), "sha256"))
