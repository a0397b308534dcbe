"""Whether the model fits: the launcher shares the memory out, and each node plans its own."""

import os
from collections.abc import Iterator

from api.model.files import ModelError, ModelFiles
from engine.errors import StartupError
from engine.sizing import GpuMemory, plan_gpu_memory
from kv_cache.shares import Share
from kvrelay.doctor.findings import Finding, size
from kvrelay.doctor.host import unlogged
from kvrelay.launcher import Launch
from kvrelay.listening import listen
from node import memory_claims
from node.devices import usable_gpus
from node.settings import NodeSettings
from protocol import secret_files


def check(launch: Launch) -> Iterator[Finding]:
    model = launch.node.model
    if not model:
        yield Finding("skip", "memory", "no model was named", "Give MODEL, as for `serve`.")
        return
    try:
        with unlogged():
            usable_gpus(launch.node, max(launch.ranks))
    except StartupError:
        yield Finding("skip", "memory", "the GPUs cannot be used", "Mend the `gpu` finding first.")
        return
    with listen("127.0.0.1", 0, has_secret=True) as listener, unlogged():
        _, nodes = launch.children(listener, secret_files.fresh())
    from engine.checkpoint import Checkpoint  # after the launcher's part, as torch takes memory
    from engine.draft_checkpoint import drafter_sizes, open_drafter
    from kv_cache.tiers.tier_set import check_sizes

    asked = launch.node
    try:
        with unlogged():
            checkpoint = Checkpoint.preview(model, asked.revision)
            context = ModelFiles.load(asked).max_model_len
            topologies = {
                name: checkpoint.topology(launch.settings_of(role))
                for name, role in launch.roles.items()
            }
            weights = {
                each: sum(checkpoint.bytes_by_rank(each, asked.quantization))
                for each in {*topologies.values()}
            }
            config = launch.rank_drafter
            draft = open_drafter(config, checkpoint, preview=True) if config else None
    except (StartupError, ModelError):
        advice = "Mend the `model` finding first."
        yield Finding("fail", "memory", "the model is not served with these options", advice)
        return
    layout = checkpoint.shape(asked.block_size, asked.quantization, asked.kv_dtype)
    check_sizes(asked, layout)
    for node in nodes:
        os.environ.update(node.environment)
        settings, topology = NodeSettings(), topologies[node.name]
        shares = [topology.share(layout, rank) for rank in range(topology.ranks)]
        own_draft = draft if settings.rank_drafter else None
        draft_bytes, shadow = drafter_sizes(own_draft, layout, topology)
        yield _fit(node.name, settings, shares, weights[topology] + draft_bytes, context, shadow)


def _fit(
    name: str, settings: NodeSettings, shares: list[Share], weights: int, context: int, shadow: int
) -> Finding:
    layout = shares[0].layout
    on_gpu = settings.device == "cuda"
    try:
        if on_gpu:
            memory_claims.claim_beside_gpu(settings, layout, claim=False)
            largest = max(shares, key=lambda share: share.block_bytes).local
            plan = plan_gpu_memory(settings, largest, context, _gpu(settings, weights), shadow)
        else:
            plan = memory_claims.plan_memory(
                settings, shares, weights, context, shadow, claim=False
            )
    except StartupError as error:
        if running := memory_claims.running_nodes():
            advice = f"{running} running node(s) hold memory here. Stop them, and check again."
            return Finding("warn", "memory", f"{name}, if started as well: {error}", advice)
        advice = "Use the option named, free some memory, or start fewer nodes."
        return Finding("fail", "memory", f"{name}: {error}", advice)
    homes = layout.homes(settings.tensor_parallel_size, settings.enable_expert_parallel)
    tokens = homes * plan.kv_blocks // len(layout.groups) * layout.block_size
    detail = (
        f"{name}: weights of {size(weights)}, a context of {context}, and KV for {tokens} tokens"
        + (", less what its steps take of the GPU" if on_gpu else "")
    )
    data = {"node": name, "weight_bytes": weights, "kv_cache_tokens": tokens}
    return Finding("ok", "memory", detail, data=data)


def _gpu(settings: NodeSettings, weights: int) -> GpuMemory:
    """The node's fullest GPU, with its weights loaded. Only a real start can measure a step."""
    import torch

    assert settings.gpus is not None
    gpus = [torch.cuda.mem_get_info(int(gpu)) for gpu in settings.gpus.split(",")]
    (free, total), share = min(gpus), weights // len(gpus)
    return GpuMemory(total, free - share, held=share, steps=0)
