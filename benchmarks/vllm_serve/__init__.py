"""`kvrelay bench serve`: our load generator behind the options and output of `vllm bench serve`."""
