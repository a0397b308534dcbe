"""The groups of a service's --help. To place a new option, add its name or a pattern to one."""

from fnmatch import fnmatch

TOPICS = {
    "Model": "model other-models revision served-model-name max-model-len quantization "
    "download-dir hf-token",
    "Chats and tools": "chat-template *-parser response-store* return-tokens-*",
    "Clients": "host port ssl-* api-key tenants allowed-* max-body-size sse-keep-alive "
    "slow-client-timeout max-unread-tokens",
    "Cluster": "prefill decode rollout transfer cluster-secret* node-id proxy advertise-url "
    "expect-nodes nixl-* require-rdma lease-seconds inbox-tokens",
    "Hardware": "device gpus gpu-* *parallel* threads pin-cores memory-budget kernels "
    "batch-invariant",
    "A node across machines": "nnodes node-rank master-*",
    "Scheduling": "disaggregate *-target auto-switch routing-policy prefix-entries max-num-* "
    "max-queued-* specul*",
    "KV cache and tiers": "block-size kv-cache-* cpu-cache disk-cache* remote-cache* cache-*",
    "Failures": "*-timeout drain-delay max-retries max-failovers kv-load-failure-policy",
    "vLLM workers": "vllm-*",
    "Logs and traces": "log-* enable-log-requests otlp-*",
}
GENERAL = "General"


def topic_of(name: str) -> str:
    """The first topic that has the option."""
    for topic, patterns in TOPICS.items():
        if any(fnmatch(name, pattern) for pattern in patterns.split()):
            return topic
    return GENERAL
