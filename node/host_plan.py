"""What one of a node's hosts works out for itself: its model's folders, GPUs, cores and memory."""

import logging

import torch

from engine.checkpoint import Checkpoint
from engine.draft_checkpoint import drafter_sizes, open_drafter
from engine.ranks.rank import RankSetup
from engine.rendezvous import Rendezvous
from engine.sizing import MemoryPlan
from node.cgroups import usable_cores
from node.devices import UNPROVEN, usable_gpus
from node.memory_claims import claim_beside_gpu, plan_memory
from node.settings import NodeSettings

logger = logging.getLogger(__name__)

_GPU_BYTES_PER_STEP_TOKEN = 16 * 2**20


class HostPlan:
    """Making it checks the model, and claims the host's memory."""

    def __init__(self, settings: NodeSettings, max_model_len: int) -> None:
        count = settings.ranks // settings.nnodes
        self.gpus = usable_gpus(settings, count)[:count]
        self.threads = max(1, (settings.threads or usable_cores()) // count)
        if self.gpus and settings.ranks > 1:
            logger.warning(UNPROVEN)
        if self.gpus:
            settings = _with_gpu_step_size(settings, self.gpus[0])
        self.settings = settings = _without_drafter_on_stages(settings)
        self.max_model_len = max_model_len
        self.checkpoint = checkpoint = Checkpoint.open(settings.model, settings.revision)
        self.topology = topology = checkpoint.topology(settings, settings.nnodes)
        self.layout = layout = checkpoint.layout(
            settings.block_size, settings.quantization, settings.kv_dtype
        )
        config = settings.rank_drafter
        self.draft = open_drafter(config, checkpoint) if config else None
        self.shadows = self.draft.layout(layout) if self.draft else None
        self.weight_bytes = checkpoint.bytes_by_rank(topology, settings.quantization)
        """Of all the node's ranks."""
        draft_bytes, self.shadow_bytes = drafter_sizes(self.draft, layout, topology)

        self.ranks = topology.ranks_on(settings.node_rank)
        self.memory: MemoryPlan | None = None
        """What fits on this host. None on GPUs."""
        if self.gpus:
            claim_beside_gpu(settings, layout)
        else:
            shares = [topology.share(layout, rank) for rank in self.ranks]
            weights = sum(self.weight_bytes[rank] for rank in self.ranks)
            weights += draft_bytes // topology.hosts
            self.memory = plan_memory(settings, shares, weights, max_model_len, self.shadow_bytes)

    def rank_setup(
        self, rendezvous: Rendezvous, memory: MemoryPlan | None, address: str, advertised_host: str
    ) -> RankSetup:
        return RankSetup(
            folder=str(self.checkpoint.folder),
            base_folder=str(self.checkpoint.base_folder),
            layout=self.layout,
            topology=self.topology,
            max_model_len=self.max_model_len,
            memory=memory,
            gpus=self.gpus,
            threads=self.threads,
            rendezvous=rendezvous,
            address=address,
            advertised_host=advertised_host,
            draft_folders=self.draft.folders if self.draft else None,
        )


def _with_gpu_step_size(settings: NodeSettings, gpu: int) -> NodeSettings:
    """The largest step whose buffers take a few percent of the GPU. Targets make steps shorter."""
    if "max_num_batched_tokens" in settings.model_fields_set:
        return settings
    memory = torch.cuda.get_device_properties(gpu).total_memory * settings.gpu_memory_share
    tokens = 1 << max(512, int(memory / _GPU_BYTES_PER_STEP_TOKEN)).bit_length() - 1
    return settings.model_copy(update={"max_num_batched_tokens": tokens})


def _without_drafter_on_stages(settings: NodeSettings) -> NodeSettings:
    """`serve` gives every node the same drafter, and those with one stage still use it."""
    config = settings.speculative_config
    if settings.rank_drafter or not (settings.speculation and config and config.runs_on_ranks):
        return settings
    logger.warning(
        "A node with several stages runs no draft model or head, so --speculative-config is off "
        "here. It still drafts from each request's own text."
    )
    return settings.model_copy(update={"speculative_config": None})
