"""The request fields that the generating routes share, and how they become jobs."""

import re
import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from api import limits
from api.model.files import ModelFiles
from api.model.sampling_defaults import RepetitionPenalty, Share, Temperature, TopK
from api.model.vocabulary import Vocabulary, prompt_too_long
from api.refusals import Refused, refuse_unsupported
from protocol.errors import bad_request, unsupported
from protocol.jobs import Grammar, Sampling

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Positive = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=limits.MAX_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
BadWord = Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
TokenIds = Annotated[list[int], Meta(max_length=limits.MAX_TOKEN_LIST)]
ScoredIds = Annotated[list[int], Meta(max_length=limits.MAX_SCORED_IDS)]
Bias = dict[str, Annotated[float, Meta(ge=-100, le=100)]]
Schema = dict[str, Any]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(Struct):
    """One constraint on the answer. `grammar` is Lark or GBNF."""

    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Refused = None
    whitespace_pattern: Refused = None
    disable_additional_properties: Refused = None


class PromptCacheOptions(Struct):
    prewarm: Refused = None


class Options(Struct, kw_only=True):
    """A field that is not listed here or in a subclass cannot change the answer, and is ignored."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] | None = None
    seed: int | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: Annotated[Bias, Meta(max_length=limits.MAX_TOKEN_LIST)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    ignore_eos: bool | None = None
    stop: (
        StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] | None
    ) = None
    stop_token_ids: TokenIds | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Annotated[list[BadWord], Meta(max_length=limits.MAX_TOKEN_LIST)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Annotated[
        Literal["left", "right"] | None,
        Meta(description="The end that truncate_prompt_tokens cuts off. By default the left."),
    ] = None
    include_reasoning: Annotated[
        bool | None,
        Meta(description="If false, the model still reasons, but the response leaves that out."),
    ] = None
    thinking_token_budget: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        Meta(description="Refused where the model may reason, unless it is -1: no limit."),
    ] = None
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    kv_transfer_params: Annotated[
        Any, Meta(description="vLLM's hand-off object. A node reads it; the proxy ignores it.")
    ] = None
    prompt_cache_options: Annotated[
        PromptCacheOptions | None, Meta(description="Ignored, except that prewarm is refused.")
    ] = None
    repetition_detection: Annotated[
        dict[str, int] | None, Meta(description="Refused unless max_pattern_size is 0.")
    ] = None
    vllm_xargs: Annotated[dict[str, Any] | None, Meta(description="Refused unless empty.")] = None
    guided_whitespace_pattern: Refused = None
    logits_processors: Refused = None
    logprob_token_ids: Refused = None
    moderation: Refused = None
    prompt_embeds: Refused = None
    return_tokens_as_token_ids: Refused = None
    return_weight_versions: Refused = None
    structural_tag: Refused = None
    use_beam_search: Refused = None
    watermarking: Refused = None

    def refuse_unsupported(self) -> None:
        refuse_unsupported(self)
        if self.prompt_cache_options:
            refuse_unsupported(self.prompt_cache_options, "prompt_cache_options")
        if self.repetition_detection and self.repetition_detection.get("max_pattern_size"):
            raise unsupported("repetition_detection")
        if self.vllm_xargs:
            raise unsupported("vllm_xargs")

    def biases(self) -> dict[int, float]:
        given = self.logit_bias or {}
        if wrong := [repr(key[:40]) for key in given if not re.fullmatch(r"-?[0-9]{1,20}", key)]:
            message = f"The keys of logit_bias must be token ids, not {', '.join(wrong[:8])}."
            raise bad_request(message, "logit_bias")
        return {int(key): bias for key, bias in given.items()}

    def refuse_thinking_budget(self) -> None:
        """Call this if the answer may hold reasoning. Otherwise a budget has no effect."""
        if self.thinking_token_budget not in (None, -1):
            raise unsupported("thinking_token_budget")


def fit_prompt(
    prompt: list[int],
    options: Options,
    vocabulary: Vocabulary,
    limit: int,
    max_tokens: int | None,
    param: str,
    kept_start: int = 0,
) -> list[int]:
    """Unless a side is named, truncation spares the first `kept_start` tokens, as tokenizers do."""
    if keep := options.truncate_prompt_tokens:
        answer = max_tokens if max_tokens and max_tokens < limit else 1
        keep = limit - answer if keep == -1 else keep
        start = {None: min(keep, kept_start), "left": 0, "right": keep}[options.truncation_side]
        prompt = prompt[:start] + prompt[start + max(0, len(prompt) - keep) :]
    if not prompt:
        raise bad_request("The prompt is empty.", param)
    if len(prompt) >= limit:
        raise prompt_too_long(f"{len(prompt)} tokens", limit, param)
    vocabulary.check((min(prompt), max(prompt)), param)
    return prompt


def sampling_of(
    options: Options,
    files: ModelFiles,
    *,
    room: int,
    max_tokens: int | None,
    logprobs: int | None,
    prompt_logprobs: int | None,
    grammar: Grammar | None,
    bad_words: list[list[int]],
) -> Sampling:
    """`room` is what the prompt leaves of the context. `max_tokens` is cut down to it."""
    defaults = files.sampling_defaults

    def given(name: str) -> Any:
        value = getattr(options, name)
        return getattr(defaults, name) if value is None else value

    min_tokens = options.min_tokens or 0
    if max_tokens is not None and min_tokens > max_tokens:
        raise bad_request(
            f"min_tokens is {min_tokens}, above max_tokens, which is {max_tokens}.", "min_tokens"
        )
    if min_tokens > room:
        raise bad_request(
            f"min_tokens is {min_tokens}, but the prompt leaves room for {room} tokens.",
            "min_tokens",
            "context_length_exceeded",
        )
    top_p, top_k = given("top_p"), given("top_k")
    if top_p == 0:  # A top_p of 0 keeps only the likeliest token.
        top_p, top_k = 1.0, 1
    ends = [] if options.ignore_eos else files.end_tokens
    scored = list(dict.fromkeys(options.logprob_token_ids or ()))
    if scored and logprobs is None:
        raise bad_request("logprob_token_ids needs logprobs.", "logprob_token_ids")
    return Sampling(
        seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
        max_tokens=min(room, max(min_tokens, max_tokens or defaults.max_new_tokens or room)),
        min_tokens=min_tokens,
        temperature=given("temperature"),
        top_p=top_p,
        top_k=top_k if 0 < top_k < files.vocab_size else 0,
        min_p=given("min_p"),
        presence_penalty=options.presence_penalty or 0.0,
        frequency_penalty=options.frequency_penalty or 0.0,
        repetition_penalty=given("repetition_penalty"),
        logit_bias=options.biases(),
        allowed_token_ids=options.allowed_token_ids or [],
        bad_words=bad_words,
        stop_token_ids=list(dict.fromkeys([*(options.stop_token_ids or []), *ends])),
        logprobs=len(scored) + 1 if scored else logprobs,
        logprob_token_ids=scored,
        prompt_logprobs=prompt_logprobs,
        grammar=grammar,
    )
