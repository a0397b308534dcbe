"""From a node's options to a node that is ready to serve."""

import ipaddress
import logging
import os
import re
import socket
import tempfile
import uuid
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
import torch

from api.model.files import ModelFiles
from engine.calibration import calibrate
from engine.checkpoint import Checkpoint
from engine.draft_checkpoint import drafter_sizes, open_drafter
from engine.engine import Engine
from engine.errors import StartupError
from engine.ranks.group import RankGroup
from engine.ranks.rank import RankSetup
from engine.sampling.device_sampler import DeviceSampler
from engine.sampling.sampler import Sampler
from kv_cache.holdings import Holdings
from kv_cache.manager import CacheManager
from kv_cache.states import snapshot_stride
from node.cgroups import usable_cores
from node.core import NodeCore
from node.devices import UNPROVEN, usable_gpus
from node.membership import proxy_urls
from node.memory_claims import claim_beside_gpu, plan_memory
from node.metrics import NodeMetrics
from node.rank_main import start_rank
from node.roles import Roles
from node.service import Node
from node.settings import NodeSettings
from protocol.wire import NodeInfo, Role
from transfer.commands import GetEndpoint

logger = logging.getLogger(__name__)

_GPU_BYTES_PER_STEP_TOKEN = 16 * 2**20


async def start_node(
    settings: NodeSettings,
    role: Role,
    listener: socket.socket,
    files: ModelFiles,
    roles: Roles,
) -> tuple[Node, RankGroup]:
    url, size = _advertised_url(settings, listener), settings.tensor_parallel_size
    host = re.sub(r"[^\w.-]", "-", socket.gethostname())
    node_id = settings.node_id or f"{role}-{host}-{listener.getsockname()[1]}"
    gpus = usable_gpus(settings, size)[:size]
    if len(gpus) > 1:
        logger.warning(UNPROVEN)
    checkpoint = Checkpoint.open(settings.model, settings.revision)
    topology = checkpoint.topology(settings, settings.nnodes)
    layout = checkpoint.layout(settings.block_size, settings.quantization, settings.kv_dtype)
    config = settings.rank_drafter
    draft = open_drafter(config, checkpoint) if config else None
    if gpus:
        settings = _with_gpu_step_size(settings, gpus[0])
        claim_beside_gpu(settings, layout)
    weight_bytes = checkpoint.weight_bytes(size, settings.quantization)
    shadows = draft.layout(layout) if draft else None
    draft_bytes, shadow_bytes = drafter_sizes(draft, layout, size)
    needs = weight_bytes + draft_bytes, files.max_model_len, shadow_bytes
    planned = None if gpus else plan_memory(settings, layout, *needs)
    threads = max(1, (settings.threads or usable_cores()) // size)

    with tempfile.TemporaryDirectory(prefix="kvrelay-ranks-") as rendezvous:
        setup = RankSetup(
            folder=str(checkpoint.folder),
            base_folder=str(checkpoint.base_folder),
            layout=layout,
            topology=topology,
            max_model_len=files.max_model_len,
            memory=planned,
            gpus=gpus,
            threads=threads,
            rendezvous=os.path.join(rendezvous, "store"),
            address=listener.getsockname()[0],
            draft_folders=draft.folders if draft else None,
        )
        ranks = await RankGroup.start(settings, setup, start_rank, node_id, settings.peer_timeout)
    memory, on_device = ranks.first.memory, ranks.first.samples_on_device
    sampler_type = DeviceSampler if on_device else Sampler
    sampler = sampler_type(checkpoint.vocab_size, files.tokenizer.to_str(), files.end_tokens)
    sampler.warm_up()
    longest = min(settings.max_num_batched_tokens, files.max_model_len)
    step_cost = await ranks.while_whole(calibrate(ranks, layout, longest, weight_bytes * size))
    described = await ranks.while_whole(ranks.ask(GetEndpoint()))
    endpoints = [reply.endpoint for reply in described if reply.endpoint]

    # A range runs one layer at a time, and keeps only hidden states and KV between layers.
    indexer = checkpoint.config.indexer
    splittable = not (layout.state or (indexer and indexer.shared))
    info = NodeInfo(
        id=node_id,
        incarnation=uuid.uuid4().hex,
        url=url,
        pid=os.getpid(),
        model=settings.model,
        tokenizer=files.digest,
        layout=msgspec.json.decode(msgspec.json.encode(layout)),
        max_model_len=files.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        kv_blocks=memory.kv_blocks,
        kernels=ranks.first.kernels,
        tensor_parallel_size=size,
        pipeline_parallel_size=topology.stages,
        expert_parallel=topology.expert_parallel,
        hosts=topology.hosts,
        tiers=settings.tier_names,
        state_tokens=layout.state_tokens,
        snapshot_stride=snapshot_stride(layout.block_size),
        drafter=shadows.fingerprint.hex() if shadows else None,
        follows_targets=True,
        computes_ranges=splittable,
        reports_holdings=True,
    )
    heads = len(layout.heads_of(0, size))
    buffers = memory.kv_blocks * heads * size + memory.inbox_blocks * layout.kv_heads
    kv_bytes = buffers * layout.unit_bytes + memory.kv_blocks * shadow_bytes * size
    metrics = NodeMetrics(info.kernels, ranks.first.weight_bytes, kv_bytes)
    holdings = Holdings(layout, settings.tier_names)
    cache = CacheManager(layout, memory.kv_blocks, files.max_model_len, holdings)
    engine = Engine(settings, layout, cache, ranks, sampler, metrics, step_cost, shadows)
    if draft:
        share = 100 * ranks.draft_share
        logger.info("Drafting with %s, whose pass takes %.0f%% of a step.", draft.name, share)
    logger.info(
        "Ready at %s as a %s node: %s kernels on %s, %d rank(s) of %d thread(s), "
        "KV cache of %d tokens.",
        url,
        role,
        info.kernels,
        f"GPU {','.join(map(str, gpus))}" if gpus else "the CPU",
        size,
        threads,
        memory.kv_blocks // len(layout.groups) * layout.block_size,
    )
    core = NodeCore(settings, info, checkpoint.vocab_size, endpoints, engine, metrics, holdings)
    return Node(core, role, roles), ranks


def _with_gpu_step_size(settings: NodeSettings, gpu: int) -> NodeSettings:
    """The largest step whose buffers take a few percent of the GPU. Targets make steps shorter."""
    if "max_num_batched_tokens" in settings.model_fields_set:
        return settings
    memory = torch.cuda.get_device_properties(gpu).total_memory * settings.gpu_memory_share
    tokens = 1 << max(512, int(memory / _GPU_BYTES_PER_STEP_TOKEN)).bit_length() - 1
    return settings.model_copy(update={"max_num_batched_tokens": tokens})


def _advertised_url(settings: NodeSettings, listener: socket.socket) -> str:
    proxies = proxy_urls(settings.proxy)
    if url := settings.advertise_url:
        with suppress(ValueError):
            if urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname:
                return url.rstrip("/")
        raise StartupError(
            f"--advertise-url takes a URL such as http://10.0.0.2:8100, not {url!r}."
        )
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = _own_address(listener.family, proxies)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _own_address(family: socket.AddressFamily, proxies: list[str]) -> str:
    """The address from which this host reaches a proxy, or else the one that its name has."""
    for url in proxies:
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((urlsplit(url).hostname, 9))  # picks a route; nothing is sent
            address = str(probe.getsockname()[0])
            if not ipaddress.ip_address(address).is_loopback:
                return address
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None, family)[0][4][0])
    except OSError as error:
        raise StartupError(
            f"Cannot tell this node's own address ({error}). Set --advertise-url."
        ) from error
