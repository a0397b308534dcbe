"""The few S3 requests that the remote tier makes.

boto3 finds the credentials, the region and the bucket's address, and signs. The requests go
straight to urllib3, since a call through a boto3 client holds the GIL several times as long,
and there is one for every entry.
"""

import logging
import os
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

import boto3
import urllib3
from botocore import UNSIGNED
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from botocore.utils import get_environ_proxies

from kv_cache.tiers.settings import TierError, TierSettings

logger = logging.getLogger(__name__)


class Listed(NamedTuple):
    key: str
    size: int
    modified: float


class Bucket:
    def __init__(self, settings: TierSettings, connections: int) -> None:
        url = settings.remote_url
        try:
            secret = url.password.get_secret_value() if url.password else None
            session = boto3.Session(url.username, secret)
            self._credentials = session.get_credentials()
            config = Config(signature_version=UNSIGNED)
            client = session.client(
                "s3", endpoint_url=settings.remote_cache_endpoint, config=config
            )
            address = client.generate_presigned_url("get_object", {"Bucket": url.host, "Key": "k"})
        except (BotoCoreError, ValueError) as error:
            raise TierError(f"--remote-cache: {' '.join(str(error).split())}") from None
        if self._credentials is None:
            logger.warning("No AWS credentials were found, so requests to %s are unsigned.", url)
        region = client.meta.region_name
        self._region = "us-east-1" if region == "aws-global" else region
        self._address = address.removesuffix("k")
        authorities = settings.remote_cache_ca or os.environ.get("AWS_CA_BUNDLE")
        options: dict[str, Any] = {
            "maxsize": connections,
            "timeout": settings.cache_timeout,
            "ca_certs": str(authorities) if authorities else None,
            # Once more covers an idle connection that was closed, and S3's "slow down".
            "retries": urllib3.Retry(1, status_forcelist=(500, 503), raise_on_status=False),
        }
        proxy = get_environ_proxies(address).get(address.partition(":")[0])
        self._http = (
            urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)
        )

    def has(self, key: str) -> bool:
        return self._request("HEAD", key).status != 404

    def get(self, key: str, limit: int | None = None) -> bytes | None:
        """At most `limit` bytes of an object, if it exists."""
        response = self._request("GET", key, stream=True)
        data = response.read(limit)
        if response.length_remaining:
            response.close()
        response.release_conn()
        return None if response.status == 404 else data

    def put(self, key: str, data: bytes | memoryview) -> None:
        _refuse_not_found(self._request("PUT", key, data))

    def delete(self, key: str) -> None:
        self._request("DELETE", key)

    def list(self, prefix: str) -> Iterator[Listed]:
        query = {"list-type": "2", "prefix": prefix}
        while True:
            response = self._request("GET", "", query=urlencode(query, quote_via=quote))
            page = ElementTree.fromstring(_refuse_not_found(response).data)
            for item in page.iterfind("{*}Contents"):
                fields = {field.tag.rpartition("}")[2]: field.text or "" for field in item}
                modified = datetime.fromisoformat(fields["LastModified"]).timestamp()
                yield Listed(fields["Key"], int(fields["Size"]), modified)
            if not (token := page.findtext("{*}NextContinuationToken")):
                return
            query["continuation-token"] = token

    def close(self) -> None:
        self._http.clear()

    def _request(
        self,
        method: str,
        key: str,
        body: bytes | memoryview | None = None,
        query: str = "",
        stream: bool = False,
    ) -> urllib3.BaseHTTPResponse:
        url = self._address + quote(key) + (query and f"?{query}")
        # An entry carries its own checksum, so hashing it again would only cost time.
        request = AWSRequest(method, url, {"X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD"})
        if self._credentials is not None:
            credentials = self._credentials.get_frozen_credentials()
            SigV4Auth(credentials, "s3", self._region).add_auth(request)
        headers = dict(request.headers.items())
        response = self._http.urlopen(
            method, url, body=body, headers=headers, redirect=False, preload_content=not stream
        )
        if response.status >= 300 and response.status != 404:
            raise _error(response)
        return response


def _refuse_not_found(response: urllib3.BaseHTTPResponse) -> urllib3.BaseHTTPResponse:
    if response.status == 404:
        raise _error(response)
    return response


def _error(response: urllib3.BaseHTTPResponse) -> OSError:
    """Only the code is passed on: the rest of the body may quote the request's credentials."""
    code = response.data.partition(b"<Code>")[2].partition(b"<")[0].decode(errors="replace")
    return OSError(f"S3 answered {response.status} {code or response.reason}")
