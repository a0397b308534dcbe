"""What a stock vLLM server is sent and what it answers: token ids in, token ids out. No I/O."""

import json
import math
import re
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from kv_cache.keys import root_key
from protocol.errors import Failure
from protocol.jobs import Choice, Grammar, Job, Logprob, Salt

_MAX_ERROR_CHARS = 1000
_SAMPLE = re.compile(r"^(?:vllm:)?(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_CACHE = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)

_HASHED_SALT = "kvrelay-"


class Model(Struct):
    id: str
    max_model_len: int | None = None
    root: str | None = None


class Models(Struct):
    data: list[Model]


class Prefilled(Struct):
    kv_transfer_params: dict[str, Any] | None = None


class WasReset(Struct):
    success: bool = True


class Logprobs(Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    tokens: list[str] = []

    def each(self, top: int, part: slice) -> list[Logprob]:
        """vLLM lists the chosen token among the alternatives, however unlikely it was."""
        found = []
        for value, others in zip(self.token_logprobs[part], self.top_logprobs[part], strict=True):
            if value is None or others is None:
                raise ValueError("a token has no logprob")
            pairs = [(_id_of(name), v) for name, v in others.items()]
            found.append(Logprob(value, sorted(pairs, key=lambda p: (-p[1], p[0]))[:top]))
        return found


def _id_of(name: str) -> int:
    return int(name.removeprefix("token_id:"))


class Delta(Struct):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None

    def new_ids(self, echoed: int) -> list[int]:
        """With `echo`, only the logprobs name the tokens, after the `echoed` ones of the prompt."""
        if self.token_ids is not None:
            return self.token_ids
        if self.logprobs is None:
            raise ValueError("an event has no token_ids")
        return list(map(_id_of, self.logprobs.tokens[echoed:]))


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens_details: PromptDetails | None = None


class Error(Struct):
    message: str
    code: int = 500


class Event(Struct):
    """One event of a stream. The body of an error response has this shape too."""

    choices: list[Delta] = []
    usage: Usage | None = None
    error: Error | None = None


class Readings:
    """One scrape of /metrics. A figure is summed over the server's engines."""

    def __init__(self, text: str) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        for name, _, value in _SAMPLE.findall(text):
            if math.isfinite(number := float(value)):
                self._sums[name] += number
        caches = [dict(re.findall(r'(\w+)="(\d+)"', labels)) for labels in _CACHE.findall(text)]
        if not caches or not all({"block_size", "num_gpu_blocks"} <= c.keys() for c in caches):
            raise ValueError("/metrics lacks vllm:cache_config_info; drop --disable-log-stats")
        self.block_size = max(1, int(caches[0]["block_size"]))
        self.blocks = sum(int(cache["num_gpu_blocks"]) for cache in caches)
        self.blocks_in_use = round(self["kv_cache_usage_perc"] / len(caches) * self.blocks)

    def __getitem__(self, name: str) -> float:
        return self._sums[name]


def replays(job: Job) -> bool:
    """Whether a resumed choice starts over, as it must since vLLM cannot resume a grammar."""
    return job.sampling.grammar is not None


def worker_salt(salt: Salt) -> str | None:
    """vLLM takes only a short string, so a tenant's salt becomes a digest.

    A client's salt that looks like such a digest is hashed too, so it cannot name another's cache.
    """
    if salt is None or (isinstance(salt, str) and not salt.startswith(_HASHED_SALT)):
        return salt
    return _HASHED_SALT + root_key(b"", salt).hex()


def prefill_body(job: Job, choice: Choice, model: str) -> dict[str, Any]:
    """The prefill worker's request. It has no sampling option that could lengthen or fail it."""
    return {
        "model": model,
        "prompt": job.prompt if replays(job) else job.prompt + choice.output,
        "cache_salt": worker_salt(job.cache_salt),
        "max_tokens": 1,
        "stream": False,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }


def decode_body(job: Job, choice: Choice, model: str, *, echo: bool) -> dict[str, Any]:
    """The decode worker's request. It gives every option, so no default of the worker applies.

    With `echo`, the first event's logprobs begin with the prompt's, which no other option streams.
    """
    sampling, done = job.sampling, [] if replays(job) else choice.output
    logprobs = sampling.logprobs
    if echo:
        logprobs = max(logprobs or 0, sampling.prompt_logprobs or 0)
    return {
        "model": model,
        "prompt": job.prompt + done,
        "cache_salt": worker_salt(job.cache_salt),
        "max_tokens": sampling.max_tokens - len(done),
        "min_tokens": max(0, sampling.min_tokens - len(done)),
        # Adding the index is vLLM's own rule. A resumed choice must not repeat its first draws.
        "seed": (sampling.seed + choice.index + (len(done) << 32)) % 2**63,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": sampling.logit_bias or None,
        "allowed_token_ids": sampling.allowed_token_ids or None,
        # The job lists all its stop tokens. Only a completed grammar needs the worker's own.
        "stop_token_ids": sampling.stop_token_ids,
        "ignore_eos": sampling.grammar is None,
        "structured_outputs": _structured(sampling.grammar) if sampling.grammar else None,
        "echo": echo,
        "logprobs": logprobs,
        "return_token_ids": not echo,  # With both, newer releases leave the prompt's logprobs out.
        "return_tokens_as_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _structured(grammar: Grammar) -> dict[str, Any]:
    if grammar.kind == "choice":
        return {"choice": json.loads(grammar.text)}
    field = {"json_schema": "json", "regex": "regex", "lark": "grammar"}[grammar.kind]
    return {field: grammar.text}


def error_message(body: bytes) -> str:
    try:
        error = msgspec.json.decode(body, type=Event).error
    except msgspec.DecodeError:
        error = None
    return error.message if error else body.decode(errors="replace")


def failure(worker: str, status: int, message: str) -> Failure:
    """An error that the request caused is final. Others, such as a full worker, are retried."""
    message = f"vLLM worker {worker} answered {status}: {message[:_MAX_ERROR_CHARS]}"
    if status in (400, 413, 422):
        return Failure(400, message)
    return Failure(503 if status in (429, 503) else 502, message, "worker_error")
