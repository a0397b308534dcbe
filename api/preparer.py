"""Turns a decoded request into jobs, one for each prompt. It runs in the sandbox."""

import logging
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from llguidance import LLTokenizer

from api import limits
from api.grammars import check_first_token, enforceable_tools, needs_tool_grammar
from api.model.files import ModelFiles
from api.model.vocabulary import Vocabulary
from api.prompts.conversation import Prompter
from api.prompts.dialect import detect_dialect
from api.replies.generation import Order
from api.replies.grammar import ReplyGrammars
from api.replies.logprobs import check_held, within_held_logprobs
from api.replies.markers import Markers
from api.replies.output import TextRules
from api.replies.parser import THINK_TAGS, ReplyShape, Thinking
from api.requests.bad_words import bad_word_tokens
from api.requests.messages import Message
from api.requests.options import Options, fit_prompt, sampling_of
from api.tenants.tenant import Tenant
from api.tools.offer import ToolOffer
from protocol.errors import ApiError, Failure, bad_request, unsupported
from protocol.jobs import Choice, Grammar, Job
from sandbox.limits import limited
from telemetry.tracing import Trace

logger = logging.getLogger(__name__)

_UNREADABLE = (
    "This model's chat template teaches a format of tool calls that this server cannot read, so "
    "its calls would be lost. Force a call with tool_choice, or start the server with "
    "--tool-call-parser hermes, which teaches the model that format instead."
)
_NO_SWITCH = "this model's chat template has no such switch"


@dataclass(frozen=True)
class RequestContext:
    """What a route knows of a request besides its body."""

    request_id: str
    max_model_len: int
    trace: Trace | None = None
    tenant: Tenant = field(default_factory=Tenant)
    has_store: bool = False
    """Whether responses can be stored here."""
    recalled: str = ""
    """The stored items that the request refers to, as JSON, once they have been looked up."""
    ignored: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """The names that clients may call the model by."""

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            raise no_such_model(asked, self.names[:1])
        return asked or self.names[0]

    def ignore(self, param: str, reason: str) -> None:
        """Say in the response's account that the request does not get what `param` asks for."""
        entry = f"{param[:300]}: {reason[:300]}"
        if len(self.ignored) >= limits.MAX_IGNORED:
            entry = "and more"
        if entry not in self.ignored:
            self.ignored.append(entry)

    @property
    def max_tokenized(self) -> int:
        """The token limit for a text that is only counted, or is truncated afterwards."""
        return max(self.max_model_len, limits.MAX_TOKENIZED)


@dataclass(frozen=True)
class PreparerSettings:
    tool_call_parser: str
    on_node: bool
    foreign_engine: bool = False
    """The back end (vLLM) does not limit a grammar's cost, so each grammar is tried here first."""
    reasoning_parser: str = "auto"
    tokens_as_ids: bool = False
    """The default of `return_tokens_as_token_ids`."""


def no_such_model(asked: str | None, offered: list[str]) -> ApiError:
    message = f"The model {asked[:200]!r} does not exist." if asked else "There is no model to use."
    if offered:
        message += f" This server has {', '.join(map(repr, offered))}."
    return ApiError(Failure(404, message, "model_not_found", "model"))


class Preparer:
    def __init__(self, settings: PreparerSettings, files: ModelFiles) -> None:
        self.files = files
        self.vocabulary = Vocabulary(files.tokenizer, files.vocab_size)
        self.tokens_as_ids = settings.tokens_as_ids
        self._on_node = settings.on_node
        self._foreign_engine = settings.foreign_engine
        self._dialect = dialect = detect_dialect(
            files, settings.tool_call_parser, settings.reasoning_parser
        )
        self._grammars = ReplyGrammars(self.vocabulary, dialect.markers)
        self._markers = frozenset(self.vocabulary.added_in(dialect.markers).values())
        self._think_markers = frozenset(self.vocabulary.added_in(dialect.think or ()).values())
        self._trial_tokenizer = None
        if settings.foreign_engine:
            ends = files.end_tokens or None
            try:
                self._trial_tokenizer = LLTokenizer(files.tokenizer.to_str(), eos_token=ends)
            except ValueError as error:
                logger.warning("Grammars are tried on single bytes, not on tokens: %s", error)
                self._trial_tokenizer = LLTokenizer("byte")
        reserved = [*files.end_tokens, *files.control_tokens]
        self._prompters = {
            template: Prompter(template, dialect, self.vocabulary, reserved, files.tool_template)
            for template in {files.chat_template, files.tool_template}
            if template
        }

    def prompter(self, with_tools: bool) -> Prompter:
        template = self.files.tool_template if with_tools else self.files.chat_template
        if template is None:
            raise bad_request(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        return self._prompters[template]

    def encode(
        self, text: str, options: Options, context: RequestContext, param: str, bos: bool
    ) -> list[int]:
        """`bos` is the route's default for `add_special_tokens`."""
        add = bos if options.add_special_tokens is None else options.add_special_tokens
        limit = _token_limit(options, context)
        return self.vocabulary.encode(text, add_special_tokens=add, limit=limit, param=param)

    def chat(
        self,
        options: Options,
        context: RequestContext,
        messages: list[Message],
        *,
        param: str,
        offer: ToolOffer | None,
        content: Grammar | None,
        variables: dict[str, Any],
        effort: str | None,
        max_tokens: int | None,
        logprobs: int | None,
        verbosity: str | None = None,
        effort_param: str = "reasoning_effort",
        verbosity_param: str = "verbosity",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> Order:
        prompter = self.prompter(offer is not None)
        if offer and not offer.required and self._dialect.is_unreadable:
            raise bad_request(_UNREADABLE, "tools", "unsupported_tool_format")
        switches = prompter.effort_variables(effort)
        if (nearest := switches.get("reasoning_effort", effort)) != effort:
            context.ignore(effort_param, f"this model has no such level, and gets {nearest}")
        if effort and not switches and (effort != "none" or prompter.thinks):
            context.ignore(effort_param, _NO_SWITCH)
        if verbosity and prompter.reads("verbosity"):
            switches["verbosity"] = verbosity
        elif verbosity not in (None, "medium"):
            context.ignore(verbosity_param, _NO_SWITCH)
        with limited(limits.rendering(len(messages))):
            text = prompter.render(
                messages,
                offer.shown if offer else [],
                switches | variables,
                limit=_token_limit(options, context),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
        thinking = prompter.thinking_after(text, messages[-1] if continue_final_message else None)
        if thinking != "no":
            options.refuse_thinking_budget()
        enforced = offer is not None and needs_tool_grammar(content, offer)
        if offer and enforced:
            offer = enforceable_tools(offer, context.ignore)
        shape = self._shape(thinking, offer, enforced)
        return self.generation(
            options,
            context,
            [self.encode(text, options, context, param, bos=False)],
            param=param,
            max_tokens=max_tokens,
            logprobs=logprobs,
            prompt_logprobs=options.prompt_logprobs,
            grammar=self._grammars.combine(shape, content, offer, context.ignore),
            shape=shape if offer or thinking != "no" else None,
            opens_text=not continue_final_message,
        )

    def _shape(self, thinking: Thinking, offer: ToolOffer | None, enforced: bool) -> ReplyShape:
        dialect = self._dialect
        return ReplyShape(
            thinking=thinking,
            format=dialect.name,
            tools={
                function.name: dialect.format.signature(function.parameters or {}, enforced)
                for function in (offer.callable if offer else ())
            },
            parallel=not offer or offer.parallel,
            think=dialect.think or THINK_TAGS,
            spacing=dialect.spacing,
        )

    def generation(
        self,
        options: Options,
        context: RequestContext,
        prompts: Iterable[list[int]],
        *,
        param: str,
        max_tokens: int | None,
        logprobs: int | None,
        prompt_logprobs: int | None,
        grammar: Grammar | None,
        shape: ReplyShape | None = None,
        opens_text: bool = False,
        kept_start: int = 0,
    ) -> Order:
        self.vocabulary.check(options.biases(), "logit_bias")
        self.vocabulary.check(options.stop_token_ids or (), "stop_token_ids")
        self.vocabulary.check(options.allowed_token_ids or (), "allowed_token_ids")
        self.vocabulary.check(options.logprob_token_ids or (), "logprob_token_ids")
        for name in ("bad_words", "logprob_token_ids") if self._foreign_engine else ():
            if getattr(options, name):
                raise unsupported(name, f"In front of vLLM workers, {name}")
        bad_words = bad_word_tokens(options.bad_words or [], self.vocabulary)
        if grammar and self._trial_tokenizer:
            check_first_token(grammar, self._trial_tokenizer)
        handoff = self._handoff(options)
        if handoff and handoff.get("do_remote_decode"):
            # A router asks the prefill node for one token, but may pass on the client's min_tokens.
            options = msgspec.structs.replace(options, min_tokens=0)
        jobs: list[Job] = []
        tokens = 0
        for whole in prompts:  # Prompts are tokenized lazily, so too many are refused early.
            prompt = fit_prompt(
                whole,
                options,
                self.vocabulary,
                context.max_model_len,
                max_tokens,
                param,
                kept_start,
            )
            tokens += len(prompt)
            if jobs and handoff is not None:
                raise unsupported("kv_transfer_params", "kv_transfer_params with several prompts")
            if jobs and tokens > limits.MAX_BATCH_TOKENS:
                message = f"The prompts have more than {limits.MAX_BATCH_TOKENS} tokens together."
                raise bad_request(message, param)
            if grammar and (len(jobs) + 1) * len(grammar.text) > limits.MAX_BATCH_GRAMMAR_LENGTH:
                most = limits.MAX_BATCH_GRAMMAR_LENGTH
                message = f"Prompts times the grammar's characters must be at most {most}."
                raise bad_request(message, param)
            if prompt_logprobs is not None:
                check_held(tokens * (options.n or 1), prompt_logprobs, "Score fewer at a time.")
            sampling = sampling_of(
                options,
                self.files,
                room=context.max_model_len - len(prompt),
                max_tokens=max_tokens,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                grammar=grammar,
                bad_words=bad_words,
            )
            jobs.append(
                Job(
                    id=secrets.token_hex(12),
                    prompt=prompt,
                    sampling=sampling,
                    choices=[Choice(index) for index in range(options.n or 1)],
                    cache_salt=context.tenant.salt(options.cache_salt),
                    tenant=context.tenant.name,
                    share=context.tenant.share,
                    priority=options.priority or 0,
                    request_id=context.request_id,
                    trace=context.trace,
                    kv_transfer_params=handoff,
                )
            )
        if logprobs is not None and not options.stream:
            jobs = within_held_logprobs(jobs, by_default=max_tokens is None)
        if len(jobs) > 1:
            jobs = [msgspec.structs.replace(job, group=jobs[0].id) for job in jobs]
        return Order(jobs, self._text_rules(options, shape, opens_text), context.ignored)

    def _handoff(self, options: Options) -> dict[str, Any] | None:
        params = options.kv_transfer_params
        if not self._on_node or params is None:
            return None
        if not isinstance(params, dict):
            raise bad_request("kv_transfer_params must be an object.", "kv_transfer_params")
        return params

    def _text_rules(self, options: Options, shape: ReplyShape | None, opens: bool) -> TextRules:
        hidden = frozenset() if options.skip_special_tokens is False else self.vocabulary.special
        if shape:  # The parser must see its markers, even those that are special tokens.
            sees_all = shape.tools or self._dialect.format.channels
            hidden -= self._markers if sees_all else self._think_markers
        listed = [options.stop] if isinstance(options.stop, str) else options.stop or []
        stops = [stop for stop in listed if stop]
        return TextRules(
            vocabulary=self.vocabulary,
            hidden=hidden,
            stop=Markers(stops) if stops else None,
            keep_stop=bool(options.include_stop_str_in_output),
            min_tokens=options.min_tokens or 0,
            opens_text=opens,
            hides_reasoning=options.include_reasoning is False,
            shape=shape,
        )


def _token_limit(options: Options, context: RequestContext) -> int:
    return context.max_tokenized if options.truncate_prompt_tokens else context.max_model_len
