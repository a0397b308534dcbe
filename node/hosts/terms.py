"""What all hosts of a node must agree on. Each has its own folders, cores and memory."""

from importlib.metadata import version

import torch

from engine.kernels.select import resolve_kernels
from node.host_plan import HostPlan

_OPTIONS = """nnodes tensor_parallel_size pipeline_parallel_size enable_expert_parallel block_size
    quantization batch_invariant max_num_seqs max_num_batched_tokens speculation
    gpu_tuning_seconds"""


def terms_of(plan: HostPlan) -> dict[str, str]:
    """Each is named as a user would know it."""
    settings, layout = plan.settings, plan.layout
    kernels = "triton" if plan.gpus else resolve_kernels(settings.kernels)
    terms = {
        "kvrelay's version": version("kvrelay"),
        "torch's version": torch.__version__,
        "the digest of the model's config": layout.config[:16],
        "the digest of the weights": layout.weights[:16],
        "the device": torch.cuda.get_device_name(plan.gpus[0]) if plan.gpus else "the CPU",
        "--kernels": kernels,
        "--max-model-len": plan.max_model_len,
        "--kv-cache-dtype": settings.kv_dtype,
        **{f"--{name.replace('_', '-')}": getattr(settings, name) for name in _OPTIONS.split()},
        "the digest of the drafter": plan.shadows.fingerprint.hex()[:16] if plan.shadows else None,
        "the list of cache tiers": settings.tier_names,
    }
    return {name: str(value) for name, value in terms.items()}


def difference(ours: dict[str, str], theirs: dict[str, str], host: int) -> str | None:
    """The first term on which a host disagrees with the leader."""
    for name, own in ours.items():
        if theirs.get(name) != own:
            return f"{name} is {theirs.get(name)} on host {host}, but {own} on host 0"
    return None
