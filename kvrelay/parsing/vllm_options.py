"""What becomes of each option of `vllm serve` (0.36, and some that older releases had).

An option that kvrelay has under the same name needs no entry. To support one that is refused here,
add its setting and delete its name below.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any, NamedTuple

ON, OFF = "true", "false"
"""The values of a switch."""

SHORT = {
    "-h": "help",
    "-q": "quantization",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-ep": "enable-expert-parallel",
    "-dcp": "decode-context-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpl": "data-parallel-size-local",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-n": "nnodes",
    "-r": "node-rank",
    "-asc": "api-server-count",
    "-ac": "attention-config",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-O": "optimization-level",
}

LISTS = {
    "served-model-name",
    "other-models",
    "allowed-origins",
    "allowed-hosts",
    "gpus",
    "proxy",
    "expect-nodes",
}
LISTS |= {"vllm-prefill", "vllm-decode"}
"""Our comma-separated options, which a file may give as lists."""


def _from_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


# Options that we have under another name, or whose values we spell differently.


class Renamed(NamedTuple):
    name: str
    convert: Callable[[str], str] = str


def _joined(text: str) -> str:
    items = _from_json(text)
    return ",".join(map(str, items)) if isinstance(items, list) else text


RENAMED = {
    "gpu-memory-utilization": Renamed("gpu-memory-share"),
    "device-memory-utilization": Renamed("gpu-memory-share"),
    "device-ids": Renamed("gpus"),
    "kv-offloading-size": Renamed("cpu-cache", "{}GiB".format),
    "shutdown-timeout": Renamed("drain-timeout"),
    "sse-keep-alive-interval": Renamed("sse-keep-alive"),
    "spec-method": Renamed("speculative-config.method"),
    "spec-model": Renamed("speculative-config.model", json.dumps),
    "spec-tokens": Renamed("speculative-config.num_speculative_tokens"),
    "structured-outputs-config.reasoning_parser": Renamed("reasoning-parser"),
    "allowed-origins": Renamed("allowed-origins", _joined),
    "kv-cache-dtype": Renamed("kv-cache-dtype", lambda text: text.replace("bfloat16", "auto")),
    "log-level": Renamed("log-level", lambda text: text.lower().replace("critical", "error")),
}


# The others. Each is accepted with the values that ask for what we do anyway.


class Rule(NamedTuple):
    advice: str
    """For a value that is refused."""
    accepts: Callable[[str], bool] = OFF.__eq__
    takes: int = 0
    """How many words follow it: 0 or 1."""
    ours: tuple[str, ...] = ()
    """The values that go to our own option of this name."""


def _always(what: str) -> Rule:
    return Rule(f"kvrelay always {what}.", ON.__eq__, 0)


def _only(values: str, advice: str = "Leave it out.", ours: tuple[str, ...] = ()) -> Rule:
    return Rule(advice, values.split().__contains__, 1, ours)


def _json_within(advice: str, **allowed: tuple[object, ...] | None) -> Rule:
    """An object with some of these keys. None allows a key any value."""

    def accepts(text: str) -> bool:
        given = _from_json(text)
        return isinstance(given, dict) and all(
            key in allowed and value in (allowed[key] or [value]) for key, value in given.items()
        )

    return Rule(advice, accepts, 1)


_EITHER_WAY = Rule("It takes true or false.", (ON, OFF).__contains__, 0)
_ANY_VALUE = Rule("", lambda _: True, 1)
_TEXT_ONLY = "kvrelay reads and writes only text: no images, audio, embeddings or scores."
_FILES = "kvrelay reads MODEL's own files, as safetensors. To change one, serve an edited copy."
_RANKS = "Split a model with --tensor-parallel-size and --pipeline-parallel-size, over --nnodes."
_MORE_NODES = "Use more nodes: --prefill N and --decode N, or more services that join one --proxy."
_TUNING = "It tunes vLLM's own engine. Leave it out."
_GRAMMARS = "llguidance enforces every constraint. Leave it out."
_BROWSERS = "Only --allowed-origins can be set. Any header is allowed, but no cookie."
_PACKED = "awq awq_marlin gptq gptq_marlin auto_awq auto_gptq compressed-tensors mxfp4 moe_wna16"

RULES = {
    "enable-prefix-caching": Rule(
        "kvrelay always caches prefixes. A request with a new cache_salt gets no hit.", ON.__eq__, 0
    ),
    "enable-chunked-prefill": _always("computes prompts in chunks"),
    "scheduling-policy": _only("fcfs priority", "A request's priority always counts."),
    "async-scheduling": _always("plans a step while the last one runs"),
    "scheduler-reserve-full-isl": _always("admits a prompt only when all of it fits"),
    **dict.fromkeys(
        (
            *("trust-remote-code", "enable-auto-tool-choice", "enable-reasoning"),
            *("exclude-tools-when-tool-choice-none", "enable-prompt-tokens-details"),
            *("enable-request-id-headers", "enable-offline-docs", "language-model-only"),
            *("skip-mm-profiling", "disable-custom-all-reduce", "use-tqdm-on-load"),
            *("disable-log-stats", "disable-log-requests", "disable-uvicorn-access-log"),
        ),
        _EITHER_WAY,
    ),
    "uvicorn-log-level": _ANY_VALUE,
    "disable-access-log-for-endpoints": _ANY_VALUE,
    "dtype": _only("auto bfloat16", "kvrelay computes with bfloat16 weights. Leave it out."),
    "quantization": _only(
        _PACKED,
        "A quantized checkpoint needs no option. Others can be held as --quantization int8.",
        ours=("int8",),
    ),
    "runner": _only("auto generate", _TEXT_ONLY),
    "task": _only("auto generate", _TEXT_ONLY),
    "convert": _only("auto none", _TEXT_ONLY),
    "limit-mm-per-prompt": _json_within(_TEXT_ONLY, image=(0,), video=(0,), audio=(0,)),
    "load-format": _only("auto hf safetensors", _FILES),
    "config-format": _only("auto hf", _FILES),
    "tokenizer-mode": _only("auto hf", _FILES),
    "model-impl": _only("auto vllm", "docs/models.md lists the families that are served."),
    "generation-config": _only("auto", "Send the sampling fields with each request."),
    "seed": _only("0", "Send a seed with each request."),
    "max-logprobs": _only("20", "A request may ask for up to 20. Leave it out."),
    "logprobs-mode": _only("raw_logprobs", "Logprobs are always the model's own."),
    "chat-template-content-format": _only("auto string", "A template gets content as a string."),
    "response-role": _only("assistant"),
    "allowed-headers": Rule(_BROWSERS, lambda text: _joined(text) == "*", 1),
    "allowed-methods": Rule(_BROWSERS, lambda text: _joined(text) == "*", 1),
    "guided-decoding-backend": _only("auto guidance", _GRAMMARS),
    "structured-outputs-config": _json_within(_GRAMMARS, backend=("auto", "guidance")),
    "kv-transfer-config": _json_within(
        "Nodes hand off over NIXL with no option. For a store, use --disk-cache or --remote-cache; "
        "see also --kv-load-failure-policy.",
        kv_connector=("NixlConnector",),
        kv_load_failure_policy=("recompute",),
        kv_role=None,
        kv_buffer_device=None,
        engine_id=None,
    ),
    "kv-offloading-backend": _only("native", "Use --cpu-cache, --disk-cache or --remote-cache."),
    "distributed-executor-backend": _only("mp uni", _RANKS),
    "decode-context-parallel-size": _only("1", _RANKS),
    "prefill-context-parallel-size": _only("1", "Idle nodes share a long prompt with no option."),
    "data-parallel-size": _only("1", _MORE_NODES),
    "api-server-count": _only("1", "Run several of `kvrelay proxy`."),
    "cpu-offload-gb": _only("0", "Weights are not offloaded. Use a quantized checkpoint, or -tp."),
    "stream-interval": _only("1", "Each step's tokens are sent at once. Leave it out."),
}

_REFUSED = {
    _TEXT_ONLY: """mm-* *-mm-* *media* video-pruning-* encoder-cache-size ec-*-config pooler-config
        io-processor-plugin enable-prompt-embeds enable-flash-late-interaction diffusion-config""",
    "Serve one adapter as MODEL, which merges it. Several at once are not served.": "*lora*",
    _FILES: """tokenizer tokenizer-revision code-revision hf-config-path hf-overrides rope-*
        skip-tokenizer-init disable-sliding-window ignore-patterns model-loader-extra-config
        quantization-config allow-deprecated-quantization""",
    _MORE_NODES: "data-parallel-* dp-* aggregate-engine-logging",
    "A host with a --node-rank above 0 serves no API by itself. Leave it out.": "headless*",
    _RANKS: "*distributed-timeout-seconds pp-* dcp-* cp-* ray-*",
    "--enable-expert-parallel places experts evenly, and for good.": """*eplb* *elastic-ep*
        enable-ep-* all2all-* expert-placement-strategy""",
    "Of TLS, kvrelay takes --ssl-certfile and --ssl-keyfile. For more, use a gateway.": """
        ssl-ca-certs ssl-cert-reqs ssl-ciphers enable-ssl-refresh""",
    "kvrelay has no path prefix. Put a reverse proxy before it.": "root-path",
    "Use --host and --port.": "uds grpc*",
    _BROWSERS: "allow-credentials",
    "Use --kv-cache-tokens.": "kv-cache-memory-bytes num-gpu-blocks-override",
    "Use --cpu-cache, such as --cpu-cache 4GiB.": "swap-space",
    "Use --max-queued-requests and --max-queued-tokens.": "max-num-queued-*",
    "Use --max-num-seqs and --max-num-batched-tokens.": """max-num-active-seqs
        max-num-scheduled-tokens""",
    "Steps and the order of requests follow --ttft-target and --itl-target.": """
        long-prefill-* *partial-prefills *prefill-hold* prefill-schedule-interval performance-mode
        cache-aware-admission-*""",
    "`serve` gives each node its cores: see --pin-cores and --threads.": "numa-*",
    "Streams fail over with no option. See --max-retries and --stall-timeout.": """*fault-tolerance*
        watchdog-config""",
    "Send chat_template_kwargs or reasoning_effort with each request.": """reasoning-effort-map
        default-chat-template-kwargs reasoning-config anthropic-disabled-thinking-effort""",
    "Send the sampling fields with each request.": "override-generation-config masked-token-ids",
    "Send stream_options with each request.": "enable-force-include-usage",
    "Mark the tools as strict in each request.": "tool-strict-level",
    "Use --chat-template.": "trust-request-chat-template",
    "The `kvrelay` field of each response says how it was served.": "*per-request-*",
    "Use --log-level, --log-format and --enable-log-requests. No text is logged.": """logging-config
        log-config-file log-error-stack max-log-len enable-log-outputs enable-log-deltas
        enable-logging-*""",
    "See docs/metrics.md, and --otlp-traces-endpoint.": """*-metrics *-metrics-* *histogram-buckets
        collect-detailed-traces enable-server-load-tracking profiler-config *nvtx* jit-monitor-*""",
    "Nodes report their caches to kvrelay's own proxy, and to no other.": "kv-events-config",
    "kvrelay runs no code of others.": """*-plugin *-plugin-* *-cls model-class-overrides
        logits-processors middleware tool-server""",
    "kvrelay has no such feature.": """*sleep* weight-transfer-config model-share-config
        checkpoint-prepare-on-startup enable-nccl-comm-suspend enable-return-routed-experts
        return-sampling-mask aux-output-config enable-trace-replay watermark-config engram-config
        cohere-* tokens-only enable-scale-out enable-prompt-token-ids fingerprint-* offload-*
        cpu-offload-params enable-tokenizer-info-endpoint disable-fastapi-docs""",
    "Its limits are fixed: see docs/limits.md and --max-body-size.": "max-tokenize-tokens h11-*",
    _TUNING: """enforce-eager optimization-level compilation-config *cudagraph* *-backend
        max-seq-len-to-capture attention-config kernel-config additional-config ir-op-priority
        monokernel enable-flashinfer-autotune *mamba* *replayssm* *dbo* ubatch-size enable-hc-sp
        enable-batch-sharded-sampling enable-shm-tensor-arena disable-nccl-* enable-cumem-allocator
        safetensors-* shuffle-safetensors-files release-weight-page-cache pt-load-map-location
        max-parallel-loading-workers renderer-num-workers use-fp64-gumbel prefix-cach*
        prefix-match-unit enable-extensible-kv-cache kv-cache-dtype-skip-layers calculate-kv-scales
        kv-sharing-fast-prefill swa-bounded-replay disable-hybrid-kv-cache-manager watermark
        *-kv-loads* async-scheduling-depth num-scheduler-steps fail-on-environ-validation
        disable-cascade-attn disable-frontend-multiprocessing use-v2-block-manager""",
}
"""Names and patterns, under their advice. The first that fits applies."""


def refusing_rule(name: str) -> Rule | None:
    """For an option that is neither ours nor in RULES. Switching it off is accepted."""
    for advice, patterns in _REFUSED.items():
        if any(fnmatch(name, pattern) for pattern in patterns.split()):
            return Rule(advice)
    return None
