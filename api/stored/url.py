"""Checks --response-store, without loading the store's client."""

import re
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

TLS_SCHEMES = ("valkeys", "rediss")
_HINT = "percent-encode any of / ? # @ in a password"


def check_store_url(given: str) -> None:
    """Raises ValueError. It quotes no part of the URL, where a password may be anywhere."""
    try:
        url = urlsplit(given)
        has_address = url.path and not url.hostname if url.scheme == "unix" else url.hostname
        has_address = has_address and url.port != 0
    except ValueError:
        raise ValueError(f"has a bad host or port; {_HINT}") from None
    if (
        given.partition("://")[0] not in ("valkey", "redis", "unix", *TLS_SCHEMES)
        or not has_address
    ):
        raise ValueError("must be like valkey://HOST:PORT, redis://HOST:PORT or unix:///PATH")
    if url.fragment or not (url.scheme == "unix" or re.fullmatch(r"/?[0-9]{0,9}", url.path)):
        raise ValueError(f"takes only a database number as its path; {_HINT}")
    for name, value in parse_qsl(url.query, keep_blank_values=True):
        if name != "ssl_ca_certs" or url.scheme not in TLS_SCHEMES:
            raise ValueError(f"takes no query but ssl_ca_certs=FILE, with TLS; {_HINT}")
        if not Path(value).is_file():
            raise ValueError("has an ssl_ca_certs that is not a file")
    if not find_spec("valkey"):
        raise ValueError("needs the valkey extra: in a clone, pip install '.[valkey]'")
