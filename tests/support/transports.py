"""Settings that confine UCX."""

from node.devices import gpu_count

ONLY_TCP = "tcp,self" + (",cuda_copy" if gpu_count() else "")
"""A UCX_TLS. Beside a GPU, NIXL insists on cuda_copy, which carries nothing between processes."""
