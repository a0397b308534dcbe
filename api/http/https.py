"""HTTPS for a service's clients, from --ssl-certfile and --ssl-keyfile."""

import ssl
from pathlib import Path

from api.settings import ServiceSettings


class CertificateError(Exception):
    """The files cannot be used. The message is for the operator."""


def https_context(settings: ServiceSettings) -> ssl.SSLContext | None:
    """None if the service speaks plain HTTP to its clients."""
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if certificate is None:
        if key:
            raise CertificateError("--ssl-keyfile needs --ssl-certfile")
        return None
    of_certificate = f"--ssl-certfile {certificate}"
    of_key = f"--ssl-keyfile {key}" if key else of_certificate
    if b"BEGIN CERTIFICATE" not in _read(certificate, of_certificate):
        raise CertificateError(f"{of_certificate} holds no certificate in PEM format")
    if b"PRIVATE KEY" not in _read(key or certificate, of_key):
        advice = "" if key else ": give --ssl-keyfile"
        raise CertificateError(f"{of_key} holds no private key in PEM format{advice}")

    def refuse_passphrase() -> str:  # OpenSSL would wait for it at the terminal.
        raise CertificateError(f"{of_key} has a passphrase: remove it with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise CertificateError(
                f"the key in {of_key} is not that of the first certificate in {of_certificate}"
            ) from error
        files = f"{of_certificate} with {of_key}" if key else of_certificate
        cause = error.reason or "the PEM text is damaged"
        raise CertificateError(f"cannot use {files}: {cause}") from error
    return context


def _read(file: Path, option: str) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(2**20)
    except OSError as error:
        raise CertificateError(f"{option}: {error.strerror}") from error
