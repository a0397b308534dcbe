"""Settings that confine UCX."""

from pathlib import Path

ONLY_TCP = "tcp,self" + (",cuda_copy" if Path("/dev/nvidiactl").exists() else "")
"""A UCX_TLS. Beside a GPU, NIXL insists on cuda_copy, which carries nothing between processes."""
