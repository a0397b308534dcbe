"""Reads a service's options as `vllm serve` does, from the command line and from --config."""
