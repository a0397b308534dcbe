"""Shares of traffic: which version a conversation gets, and how an operator's order moves them."""

from collections.abc import Mapping
from hashlib import sha256
from math import log


def pick(shares: Mapping[str, float], conversation: bytes) -> str:
    """Weighted rendezvous hashing, over shares that are all above 0.

    Every proxy picks alike. When one share grows, conversations move only to that version.
    """

    def score(version: str) -> float:
        digest = sha256(version.encode() + conversation).digest()
        return shares[version] / -log((int.from_bytes(digest[:6]) + 0.5) / 2**48)

    return max(shares, key=score)


def shifted(shares: Mapping[str, float], version: str, share: float) -> dict[str, float]:
    """Give `version` its share. The others divide the rest as they did, or else equally."""
    others = {name: each for name, each in shares.items() if name != version}
    if not any(others.values()):
        others = dict.fromkeys(others, 1.0)
    scale = (1 - share) / (sum(others.values()) or 1)
    return {name: share if name == version else others[name] * scale for name in shares}
