"""Whether a model is served, and what memory it needs. No weights are downloaded for this."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from api.model.files import ModelFiles
from api.prompts.dialect import detect_dialect
from kv_cache.manager import blocks_to_serve
from kvrelay.doctor.findings import Finding, size
from kvrelay.launcher import Launch
from node.settings import NodeSettings

if TYPE_CHECKING:
    from engine.checkpoint import Checkpoint
    from engine.draft_checkpoint import DraftCheckpoint


def check(launch: Launch) -> Iterator[Finding]:
    settings = launch.node
    if not settings.model:
        yield Finding("skip", "model", "no model was named", "Give MODEL, as for `serve`.")
        return
    from engine.checkpoint import Checkpoint
    from engine.draft_checkpoint import open_drafter

    checkpoint = Checkpoint.preview(settings.model, settings.revision)
    files = ModelFiles.load(settings)
    yield _served(settings, checkpoint, files)
    config = launch.rank_drafter
    draft = open_drafter(config, checkpoint, preview=True) if config else None
    nodes = map(launch.settings_of, launch.roles.values())
    by_sizes = {
        (node.ranks, node.pipeline_parallel_size, node.enable_expert_parallel): node
        for node in nodes
    }
    for _, node in sorted(by_sizes.items()):
        own_draft = draft if node.rank_drafter else None
        yield from _needs(node, checkpoint, own_draft, files.max_model_len)


def _served(settings: NodeSettings, checkpoint: "Checkpoint", files: ModelFiles) -> Finding:
    family, format = checkpoint.config.family, checkpoint.format or settings.quantization or "bf16"
    detail = f"{settings.model} is served: {family} in {format}, a context of {files.max_model_len}"
    dialect = detect_dialect(files, settings.tool_call_parser, settings.reasoning_parser)
    calls = dialect.name if files.tool_template and not dialect.is_unreadable else None
    if files.chat_template is None:
        detail += "; chats need --chat-template"
    if calls:
        detail += f"; tool calls as {calls}"
    if not checkpoint.downloaded:
        detail += "; its weights are not here, so they were not checked"
    data = {
        "family": family,
        "format": format,
        "max_model_len": files.max_model_len,
        "chat_template": files.chat_template is not None,
        "tool_calls": calls,
        "downloaded": checkpoint.downloaded,
    }
    return Finding("ok", "model", detail, data=data)


def _needs(
    settings: NodeSettings,
    checkpoint: "Checkpoint",
    draft: "DraftCheckpoint | None",
    context: int,
) -> Iterator[Finding]:
    """A node's sizes count every copy, where several ranks hold the same weights or KV head."""
    topology = checkpoint.topology(settings)
    ranks, stages = topology.ranks, topology.stages

    def finding(check: str, what: str, **figures: int) -> Finding:
        data = {"tensor_parallel_size": topology.tensor_size, "pipeline_parallel_size": stages}
        sizes = f"{ranks} rank(s)" + (f" in {stages} stages" if stages > 1 else "")
        sizes += " and whole experts" if topology.expert_parallel else ""
        return Finding("ok", check, f"with {sizes}: {what}", data=data | figures)

    def shared(total: int, fullest: int) -> str:
        return size(total) + (f" ({size(fullest)} on a rank)" if ranks > 1 else "")

    def even(total: int) -> str:
        return shared(total, total // ranks)

    def in_a_home(total: int) -> str:
        return shared(total, total * topology.homes // ranks)

    weights = checkpoint.bytes_by_rank(topology, settings.quantization)
    total, fullest = sum(weights), max(weights)
    yield finding("weights", shared(total, fullest), bytes=total, rank_bytes=fullest)

    layout = checkpoint.shape(settings.block_size, settings.quantization, settings.kv_dtype)
    block = sum(topology.share(layout, rank).block_bytes for rank in range(ranks))
    token = len(layout.groups) * block // layout.block_size // topology.homes
    whole = blocks_to_serve(layout, context, settings.max_num_batched_tokens) * block
    what = f"{in_a_home(token)} for each token in {layout.kv_dtype}"
    if windows := [group.window for group in layout.groups if group.window]:
        what += f", {len(windows) / len(layout.groups):.0%} of it for only the last {max(windows)}"
    what += f"; one full context needs a cache of {even(whole)}"
    yield finding("kv-cache", what, token_bytes=token, context_bytes=whole)

    if state := layout.state_blocks * block:
        yield finding("state", f"{even(state)} for each sequence", sequence_bytes=state)

    if draft:
        own = draft.rank_bytes(layout, topology)
        shadow = ranks // topology.homes * draft.shadow_bytes(layout, topology)
        token = len(layout.groups) * shadow // layout.block_size
        what = f"{draft.name} adds weights of {shared(sum(own), max(own))}, "
        what += f"and {in_a_home(token)} for each token of the cache"
        yield finding("drafter", what, bytes=sum(own), token_bytes=token)
