"""vLLM's `kv_transfer_params`, by which another router arranges a pull between our nodes.

The object passes through the router and may come from any client, so it is signed with a key
from the cluster secret: a node dials only the peers that the cluster vouches for.
"""

import hmac
import json
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import msgspec
from pydantic import SecretStr

from protocol.errors import bad_request
from protocol.tls import cluster_tls
from protocol.wire import FromPeer

_PARAM = "kv_transfer_params"


class _Flags(msgspec.Struct):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None


class _Voucher(msgspec.Struct):
    remote_engine_id: str
    remote_request_id: str
    kvrelay_url: str
    kvrelay_signature: str


def issue(source: FromPeer, ranks: int, secret: SecretStr | None) -> dict[str, Any]:
    address = urlsplit(source.url)
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": source.id,
        "remote_request_id": source.lease,
        "remote_host": address.hostname,
        "remote_port": address.port,
        "remote_block_ids": [],  # our nodes name blocks by their content
        "tp_size": ranks,
        "kvrelay_url": source.url,
        "kvrelay_signature": _signature(source, cluster_tls(secret).signing_keys[0]),
    }


def asks_for_lease(params: dict[str, Any]) -> bool:
    return bool(_flags(params).do_remote_decode)


def redeem(params: dict[str, Any], secret: SecretStr | None) -> FromPeer | None:
    """The lease that the parameters name, if they ask for a pull. Raises ApiError."""
    if not _flags(params).do_remote_prefill:
        return None
    try:
        voucher = msgspec.convert(params, _Voucher)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise bad_request(f"{_PARAM} is not from a kvrelay node: {error}.", _PARAM) from error
    source = FromPeer(
        id=voucher.remote_engine_id,
        url=voucher.kvrelay_url,
        transfer="pull",
        lease=voucher.remote_request_id,
    )
    given = voucher.kvrelay_signature.encode(errors="replace")
    keys = cluster_tls(secret).signing_keys
    signed = any(hmac.compare_digest(given, _signature(source, key).encode()) for key in keys)
    # Without a secret anyone can sign, but the whole cluster is then on this machine.
    if not signed or (secret is None and not _is_loopback(source.url)):
        raise bad_request(f"{_PARAM} was not issued by a node of this cluster.", _PARAM)
    return source


def _flags(params: dict[str, Any]) -> _Flags:
    try:
        flags = msgspec.convert(params, _Flags)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise bad_request(f"{_PARAM} is malformed: {error}.", _PARAM) from error
    if flags.do_remote_decode and flags.do_remote_prefill:
        raise bad_request(f"{_PARAM} asks for both a remote prefill and a remote decode.", _PARAM)
    return flags


def _signature(source: FromPeer, key: bytes) -> str:
    message = json.dumps(["lease", source.id, source.url, source.lease])
    return hmac.digest(key, message.encode(), "sha256").hex()


def _is_loopback(url: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    return False
