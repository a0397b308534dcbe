"""How a command calls a running cluster's proxy.

With the cluster secret it speaks the cluster's TLS, whatever the URL's scheme, so the secret is
proved and never sent. Without it, it is a client like any other, which may have an API key.
"""

import asyncio
import json
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from api.keys import first_key
from kvrelay import secret
from kvrelay.output import CommandError
from kvrelay.settings import ControlSettings
from protocol.tls import address_of, cluster_tls, explain, tls_url


class NoProxy(CommandError):
    """Nothing listens at the proxy's URL."""


class Refusal(CommandError):
    def __init__(self, message: str, code: object) -> None:
        super().__init__(message)
        self.code = code


class ProxyClient:
    def __init__(self, settings: ControlSettings) -> None:
        try:
            url, address = urlsplit(settings.url), address_of(settings.url)
        except ValueError as error:
            raise CommandError(f"--url is not valid: {error}") from error
        without_password = url._replace(netloc=url.netloc.rpartition("@")[2])
        self.url = without_password.geturl().rstrip("/").removesuffix("/v1")
        given = secret.resolve(settings.cluster_secret, settings.cluster_secret_file, create=False)
        self._saved = None if given else _saved_secret(*address)
        self._secret = given or self._saved
        self._key = first_key(settings.api_key)

    def cluster(self) -> dict[str, Any]:
        answer = self.call("GET", "/cluster")
        if "nodes" not in answer:
            raise CommandError(f"{self.url} is no kvrelay proxy")
        return answer

    def call(
        self, method: str, path: str, body: object = None, seconds: float = 30
    ) -> dict[str, Any]:
        status, content = asyncio.run(self._request(method, path, body, seconds))
        if status == 401:
            refuses = "does not take this --api-key here, and " if self._key else ""
            raise CommandError(
                f"{self.url} {refuses}wants its cluster secret: "
                "set KVRELAY_CLUSTER_SECRET, or give --cluster-secret-file"
            )
        with suppress(ValueError, KeyError, TypeError):
            answer = dict(json.loads(content))
            if 200 <= status < 300:
                return answer
            raise Refusal(f"{self.url}: {answer['error']['message']}", answer["error"].get("code"))
        raise CommandError(f"{self.url} is no kvrelay proxy: it answered {status}")

    async def _request(
        self, method: str, path: str, body: object, seconds: float
    ) -> tuple[int, bytes]:
        import aiohttp  # It is slow to import, and most commands do not need it.

        url = self.url + path
        options: dict[str, Any] = {"timeout": aiohttp.ClientTimeout(seconds)}
        if self._secret:
            url, options = tls_url(url), options | cluster_tls(self._secret).dialling
        elif self._key:
            options["headers"] = {"Authorization": f"Bearer {self._key.get_secret_value()}"}
        try:
            request = aiohttp.request(method, url, json=body, allow_redirects=False, **options)
            async with request as answer:
                return answer.status, await answer.read()
        except aiohttp.ClientSSLError as error:
            raise CommandError(self._distrust(error.__cause__ or error)) from error
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            is_absent = isinstance(error, aiohttp.ClientConnectorError)
            cause = (explain(error.__cause__ or error) if is_absent else str(error)) or "timed out"
            raise (NoProxy if is_absent else CommandError)(
                f"no proxy answers at {self.url} ({cause}): start one, or give its --url"
            ) from error

    def _distrust(self, error: BaseException) -> str:
        if not self._secret:
            return (
                f"no HTTPS connection to {self.url} ({error}): give the cluster secret, "
                "or name the certificate's authority in SSL_CERT_FILE"
            )
        message = f"{self.url} cannot be called with the cluster secret: {explain(error)}"
        if self._saved:
            file = secret.saved_for(address_of(self.url)[1])
            message += f". If a `serve` that was killed has left {file}, delete that"
        return message


def _saved_secret(host: str, port: int) -> SecretStr | None:
    """The secret that `serve` saved for this port, if the host is this machine."""
    with suppress(OSError, UnicodeError, OverflowError):
        for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with socket.socket(family) as probe:
                probe.bind(address)  # This fails unless the address is this machine's.
        return SecretStr(secret.saved_for(port).read_text().strip())
    return None
