"""The key of --cache-key-file, and the sealed form of an entry. docs/tiers.md fixes the format."""

import codecs
import hmac
import logging
import os
from pathlib import Path
from typing import Self

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kv_cache.checksum import Bytes
from kv_cache.tiers.entry import preamble
from kv_cache.tiers.settings import TierError
from protocol.secret_files import make_if_missing

logger = logging.getLogger(__name__)

SEALED_VERSION = 2
SHORTEST_KEY, LONGEST_KEY = 32, 4096

_PREAMBLE = preamble(SEALED_VERSION)
_NONCE_BYTES, _TAG_BYTES = 12, 16
_CIPHERTEXT_AT = len(_PREAMBLE) + _NONCE_BYTES
SEAL_BYTES = _CIPHERTEXT_AT + _TAG_BYTES
"""How much longer sealing makes an entry."""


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
                logger.info("Made the cache key %s. Nodes that share a tier need this file.", file)
            with file.open("rb") as stream:
                content = stream.read(LONGEST_KEY + 1)
        except OSError as error:
            raise TierError(f"--cache-key-file {file}: {error.strerror}") from None
        secret = content.removeprefix(codecs.BOM_UTF8).strip()
        if len(secret) < SHORTEST_KEY or len(content) > LONGEST_KEY:
            raise TierError(
                f"--cache-key-file {file} must hold {SHORTEST_KEY} to {LONGEST_KEY} random "
                "characters. Name a file that does not exist, and kvrelay makes it."
            )
        return cls(secret)

    def hide(self, keys: bytes) -> bytes:
        """Blocks' keys as the store sees them. With the real ones, it could confirm a prompt."""
        return self._names.encryptor().update(keys)

    def reveal(self, hidden: bytes) -> bytes:
        return self._names.decryptor().update(hidden)

    def seal(self, name: str, entry: Bytes) -> Bytes:
        nonce = os.urandom(_NONCE_BYTES)
        ciphertext = self._cipher(name).encrypt(nonce, entry.data, _PREAMBLE)
        return np.frombuffer(b"".join((_PREAMBLE, nonce, ciphertext)), np.uint8)

    def open(self, name: str, sealed: Bytes) -> Bytes:
        """The entry, if this key sealed it under this name. Otherwise a stub that fails to load."""
        if sealed[: len(_PREAMBLE)].tobytes() != _PREAMBLE:
            return sealed[: len(_PREAMBLE)]  # enough to tell a later format from damage
        if len(sealed) < SEAL_BYTES:
            return sealed[:0]
        nonce, ciphertext = sealed.data[len(_PREAMBLE) : _CIPHERTEXT_AT], sealed[_CIPHERTEXT_AT:]
        try:
            entry = self._cipher(name).decrypt(nonce, ciphertext.data, _PREAMBLE)
        except InvalidTag:
            return sealed[:0]
        return np.frombuffer(entry, np.uint8)

    def _cipher(self, name: str) -> AESGCM:
        """Each name has its own key. One key is safe for only 2^32 random nonces."""
        return AESGCM(hmac.digest(self._entries, name.encode(), "sha256"))
