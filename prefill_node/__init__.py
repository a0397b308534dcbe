"""The prefill role: compute a prompt's KV, then push it, store it or hold it for a pull."""
