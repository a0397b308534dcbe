"""How much one request may ask for. Each limit is above what real clients send."""

import re
from typing import Any

from protocol.errors import ApiError, Failure, bad_request
from sandbox.limits import MIB, Limit

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_VALUES = 1_200_000
MAX_STRINGS = 400_000
"""The keys of objects count as strings."""
MAX_MESSAGES = 10_000
MAX_N = 128
MAX_CHOICES = 1024
"""Prompts times `n`."""
MAX_BATCH_TOKENS = 2**20
"""The tokens of all of a request's prompts."""
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOKEN_LIST = 1024
"""Entries of `logit_bias`, `stop_token_ids`, `allowed_token_ids` and `bad_words`."""
MAX_BAD_WORD_TOKENS = 8192
"""Of all `bad_words`, each with and without a leading space."""
MAX_LOGPROBS = 20
MAX_SCORED_IDS = 256
"""Entries of `logprob_token_ids`."""
MAX_HELD_LOGPROBS = 2**20
"""The logprobs, with their alternatives, of the prompts or of an answer that is not streamed."""
MAX_ECHOED_CHARACTERS = 2**26
MAX_ECHOED_IDS = 2**23
"""Both count each prompt `n` times, since every choice of a completion repeats its prompt."""
MAX_TOOLS = 512
MAX_IGNORED = 64
"""Entries of the account's `ignored`. One more says that the list was cut."""
MAX_TOKENIZED = 2**17
"""Tokens of a text that is only counted or truncated, unless the context is longer."""
MAX_GRAMMAR_LENGTH = 2**19
MAX_BATCH_GRAMMAR_LENGTH = 2**24
"""The grammar's length times the prompts, since each job carries its own copy."""

# The sandbox enforces these. Seconds are processor time.
GRAMMAR_SECONDS = 0.75
GRAMMAR_MEMORY = 256 * MIB
MASK_SECONDS = 0.025
"""The average time for one token's mask. Slower masks share an allowance of `GRAMMAR_SECONDS`."""

_SLICE = 2**16
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def rendering(messages: int) -> Limit:
    """The slowest real templates take 0.5 ms for each message."""
    return Limit("Rendering the chat template", round(max(1.5, messages / 1000), 1), 256 * MIB)


def compiling(what: str, characters: int, param: str | None = None) -> Limit:
    """The longest real grammars, of 512 tools, take about 0.7 s and 60 MiB."""
    seconds = GRAMMAR_SECONDS + min(1.0, characters / MAX_GRAMMAR_LENGTH)
    return Limit(f"Compiling {what}", round(seconds, 2), GRAMMAR_MEMORY, param)


def preparing(body_bytes: int) -> Limit:
    """Templates and grammars have their own limits. Tokenizing a MiB takes 1 s and 100 MiB."""
    mebibytes = body_bytes / MIB
    memory = min(2048, 256 + int(256 * mebibytes)) * MIB
    return Limit("Reading and tokenizing the request", round(max(1.5, 6 * mebibytes), 1), memory)


def check_json_shape(body: bytes | bytearray) -> None:
    """Refuse JSON that is small as text but huge as objects, before any object is made.

    It works in slices, so that it needs little memory itself.
    """
    depth = containers = values = quotes = 0
    in_string = escaped = False
    for start in range(0, len(body), _SLICE):
        text = _ESCAPE.sub(b"", body[start + escaped : start + _SLICE])
        escaped = text.endswith(b"\\")
        runs = text.split(b'"')
        structure = b"".join(runs[in_string::2])
        in_string ^= len(runs) % 2 == 0
        quotes += len(runs) - 1
        values += structure.count(b",")
        for bracket in structure.translate(None, _NOT_BRACKETS):
            if bracket in b"[{":
                depth += 1
                containers += 1
                if depth > MAX_DEPTH:
                    raise bad_request(f"The body is nested more than {MAX_DEPTH} levels deep.")
            elif (depth := depth - 1) < 0:
                return  # The JSON is malformed here, so the decoder will stop here too.
        if containers > MAX_CONTAINERS:
            raise too_large(f"The body has more than {MAX_CONTAINERS} arrays and objects.")
        if values > MAX_VALUES:
            raise too_large(f"The body has more than {MAX_VALUES} values.")
        if quotes > 2 * MAX_STRINGS:
            raise too_large(f"The body has more than {MAX_STRINGS} strings.")


def characters_in(value: Any, depth: int = 0) -> int:
    """About how long JSON-like data is as indented text, without writing it out."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(len(key) + depth + characters_in(v, depth + 1) for key, v in value.items())
    if isinstance(value, list):
        return sum(depth + characters_in(item, depth + 1) for item in value)
    return 1


def too_large(message: str) -> ApiError:
    return ApiError(Failure(413, message, "request_too_large"))
