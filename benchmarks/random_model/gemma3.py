"""A random Gemma 3."""

from benchmarks.random_model.llama import Llama, Shapes


class Gemma3(Llama):
    ARCHITECTURE = "Gemma3ForCausalLM"
    CONFIG = Llama.CONFIG | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 40,
        "sliding_window_pattern": 2,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0,
        "tie_word_embeddings": True,
    }
    NORMS = (*Llama.NORMS, "pre_feedforward", "post_feedforward")
    NORM_OFFSET = 1.0

    def gain(self, module: str) -> float:
        # Embeddings must stay small beside what the layers add, or a tied head would echo its
        # input. So Gemma's own scale for them is undone.
        scale: float = self.hidden**0.5
        return super().gain(module) * {"embed_tokens": 1 / scale, "norm": scale}.get(module, 1)

    def attention(self, prefix: str, layer: int) -> Shapes:
        yield from super().attention(prefix, layer)
        yield from self.head_norms(prefix)
