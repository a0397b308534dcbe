"""The least arithmetic and memory traffic of a step, in a model with full attention."""

from engine.models.config import ModelConfig

BF16_BYTES = 2


def needs(
    config: ModelConfig, tokens: int, streams: int, steps: int, layer_bytes: int = BF16_BYTES
) -> tuple[float, float]:
    """The operations and the bytes read that a prefill, or one decode step, cannot do without.

    `layer_bytes` is the size of a weight in the layers. With experts, the bytes are one token's.
    """
    layers, query = len(config.windows), config.heads * config.head_dim
    kv, mlp = 2 * config.kv_heads * config.head_dim, 3.0 * config.mlp_size
    if experts := config.experts:
        routed = 3 * (experts.top_k * experts.size + experts.shared_size) + experts.count
        mlp += (routed - mlp) * len(experts.layers) / layers
    layer, head = (
        config.hidden_size * (2 * query + kv + mlp),
        config.hidden_size * config.vocab_size,
    )
    weights, read = layers * layer + head, layer_bytes * layers * layer + BF16_BYTES * head
    if streams:
        context = tokens + steps / 2
        products = streams * (weights + layers * 2 * query * context)
        return 2 * products, read + BF16_BYTES * streams * layers * kv * context
    # In the last layer, all tokens but the last one need only their K and V.
    earlier = (layers - 1) * (layer + query * tokens) + config.hidden_size * kv
    products = (tokens - 1) * earlier + weights + layers * 2 * query * tokens
    return 2 * products, read
