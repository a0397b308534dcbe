"""The decode role: get a prompt's KV from a prefill node."""
