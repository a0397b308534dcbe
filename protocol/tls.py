"""Mutual TLS 1.3 between those who hold a cluster secret, with no certificate to manage.

Each secret gives an Ed25519 key and a self-signed certificate, the same for all who hold it. Both
ends of a connection present that certificate and trust no other. The end that dials says which
secret it uses in the server name (SNI), so a listener can accept several while one is replaced.
"""

import hashlib
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

NAME_SUFFIX = ".cluster.kvrelay.invalid"
"""Every cluster's server names end with this. They are never looked up."""

# Valid for all time, so that no clock has to be right.
_VALID_FROM = datetime(1950, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class ClusterTls:
    """Dial with `client` and `server_name`, and listen with `server`. Get it from `cluster_tls`."""

    def __init__(self, secrets: list[str]) -> None:
        keys = [_stretch(secret) for secret in secrets]
        identities = [_Identity(key[:32]) for key in keys]
        self.signing_keys = [key[32:] for key in keys]
        """One for each secret, to sign what passes through other hands. Sign with the first."""
        self.server_name = identities[0].name
        self.client = identities[0].context(ssl.PROTOCOL_TLS_CLIENT)
        self.accepted = {each.name: each.context(ssl.PROTOCOL_TLS_SERVER) for each in identities}
        """By server name."""
        # Whoever names none of our secrets meets a random certificate, which nobody can match. It
        # tells a dialler that the secrets differ, and gives a stranger nothing to guess against.
        self.server = _Identity(os.urandom(32)).context(ssl.PROTOCOL_TLS_SERVER)
        self.server.sni_callback = self._choose

    @property
    def dialling(self) -> dict[str, Any]:
        """The arguments with which asyncio, aiohttp and websockets dial a member."""
        return {"ssl": self.client, "server_hostname": self.server_name}

    def _choose(
        self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object
    ) -> None:
        connection.context = self.accepted.get(name or "", self.server)


def secrets_in(given: SecretStr | None) -> list[str]:
    """The setting may hold several secrets, separated by white space. The first is presented."""
    return given.get_secret_value().split() if given else []


@cache
def cluster_tls(given: SecretStr | None) -> ClusterTls:
    """The first call takes a tenth of a second for each secret, so make it while starting.

    With no secret, it is TLS that anyone can speak. Such a cluster must stay on loopback.
    """
    return ClusterTls(secrets_in(given) or [""])


def address_of(url: str) -> tuple[str, int]:
    """The host and port of an http or https URL. Raises ValueError."""
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def tls_url(url: str) -> str:
    """The URL for a library that speaks TLS only to https. A service's one port takes both."""
    host, port = address_of(url)
    netloc = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return urlsplit(url)._replace(scheme="https", netloc=netloc).geturl()


def explain(error: BaseException) -> str:
    """Why a connection could not be opened, for the end that dialled."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            "it does not hold this cluster secret (KVRELAY_CLUSTER_SECRET or "
            "--cluster-secret-file), or a gateway in between ends TLS"
        )
    if isinstance(error, ssl.SSLError):
        return (
            f"it does not speak the cluster's TLS ({error.reason or error}), so it is of an older "
            "release, or an HTTP gateway is in between"
        )
    return str(error) or type(error).__name__


def _stretch(secret: str) -> bytes:
    """Slow on purpose: who captures a handshake can test guesses at a weak secret against it."""
    salt = b"kvrelay cluster secret"
    return hashlib.scrypt(secret.encode(), salt=salt, n=2**15, r=8, p=1, maxmem=2**26, dklen=64)


class _Identity:
    """A key and its certificate. Peers compare certificates whole, so no field may vary."""

    def __init__(self, seed: bytes) -> None:
        # These are slow to import, and most commands make no connection.
        from cryptography import x509
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
        from cryptography.hazmat.primitives.serialization import (
            Encoding,
            NoEncryption,
            PrivateFormat,
        )

        key = Ed25519PrivateKey.from_private_bytes(seed)
        digest = hashlib.sha256(key.public_key().public_bytes_raw()).hexdigest()
        self.name = digest[:16] + NAME_SUFFIX
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, self.name)])
        certificate = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(subject)
            .public_key(key.public_key())
            .serial_number(1)
            .not_valid_before(_VALID_FROM)
            .not_valid_after(_VALID_UNTIL)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(self.name)]), critical=False)
            .sign(key, algorithm=None)
        )
        self._certificate = certificate.public_bytes(Encoding.PEM)
        self._key = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    def context(self, side: int) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        if side == ssl.PROTOCOL_TLS_SERVER:
            context.num_tickets = 0  # No session is resumed: each connection proves the secret.
        context.load_verify_locations(cadata=self._certificate.decode())
        with _as_file(self._certificate) as certificate, _as_file(self._key) as key:
            context.load_cert_chain(certificate, key)
        return context


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` loads keys only from paths. A pipe has one, and keeps the key off the disk."""
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reader}"
