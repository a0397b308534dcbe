"""How much one request may ask for. Each limit is above what real clients send."""

import re

from api.errors import ApiError, Failure, bad_request

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_VALUES = 1_200_000
MAX_MESSAGES = 10_000
MAX_N = 128
MAX_CHOICES = 1024
"""Prompts times `n`."""
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOKEN_LIST = 1024
"""Entries of `logit_bias` and of `stop_token_ids`."""
MAX_LOGPROBS = 20
MAX_TOOLS = 512
MAX_TOKENIZED = 2**17
"""Tokens of a text that is only counted or truncated, unless the context is longer."""
MAX_GRAMMAR_LENGTH = 2**19

_SLICE = 2**16
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def check_json_shape(body: bytes | bytearray) -> None:
    """Refuse JSON that is small as text but huge as objects, before any object is made.

    It works in slices, so that it never holds the GIL for long.
    """
    depth = containers = values = 0
    in_string = escaped = False
    for start in range(0, len(body), _SLICE):
        text = _ESCAPE.sub(b"", body[start + escaped : start + _SLICE])
        escaped = text.endswith(b"\\")
        runs = text.split(b'"')
        structure = b"".join(runs[in_string::2])
        in_string ^= len(runs) % 2 == 0
        values += structure.count(b",")
        for bracket in structure.translate(None, _NOT_BRACKETS):
            if bracket in b"[{":
                depth += 1
                containers += 1
                if depth > MAX_DEPTH:
                    raise bad_request(f"The body is nested more than {MAX_DEPTH} levels deep.")
            elif (depth := depth - 1) < 0:
                return  # Malformed here, which is as far as the decoder will get.
        if containers > MAX_CONTAINERS:
            raise too_large(f"The body has more than {MAX_CONTAINERS} arrays and objects.")
        if values > MAX_VALUES:
            raise too_large(f"The body has more than {MAX_VALUES} values.")


def too_large(message: str) -> ApiError:
    return ApiError(Failure(413, message, "request_too_large"))
