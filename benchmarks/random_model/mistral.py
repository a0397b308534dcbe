"""Random Mistral models."""

from benchmarks.random_model.llama import Llama


class Mistral(Llama):
    ARCHITECTURE = "MistralForCausalLM"
    CONFIG = Llama.CONFIG | {"model_type": "mistral", "sliding_window": 40}
