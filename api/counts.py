"""Counts of tokens as vLLM lets them be written: 32k is 32,000, and 32K is 32,768."""

import re
from decimal import Decimal

_COUNT = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)([kmgKMG])")


def parse_count(given: object) -> object:
    """Whatever has no such suffix is left to pydantic."""
    if not (isinstance(given, str) and (match := _COUNT.fullmatch(given.strip()))):
        return given
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    count = Decimal(number) * base ** (1 + "kmg".index(suffix.lower()))
    if count % 1:
        raise ValueError(f"that is {count}, not a whole number")
    return int(count)
