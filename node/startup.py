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

from api.description import ModelDescription
from api.model.files import ModelFiles
from engine.calibration import calibrate
from engine.engine import Engine
from engine.errors import StartupError
from engine.ranks.group import RankGroup
from engine.rendezvous import Rendezvous
from engine.sampling.device_sampler import DeviceSampler
from engine.sampling.sampler import Sampler
from engine.sizing import MemoryPlan
from kv_cache.holdings import Holdings
from kv_cache.manager import CacheManager
from kv_cache.states import snapshot_stride
from node.core import NodeCore
from node.host_plan import HostPlan
from node.hosts.leader import Followers, Gathered
from node.hosts.terms import terms_of
from node.membership import proxy_urls
from node.metrics import NodeMetrics
from node.rank_main import start_rank
from node.roles import Roles
from node.service import Node
from node.settings import NodeSettings
from protocol.wire import NodeInfo, Role
from transfer.commands import GetEndpoint

logger = logging.getLogger(__name__)


async def start_node(
    settings: NodeSettings,
    role: Role,
    listener: socket.socket,
    files: ModelFiles,
    roles: Roles,
    followers: Followers | None = None,
) -> tuple[Node, RankGroup]:
    """A node with several hosts needs `followers`, and waits for them."""
    url, node_id = _advertised_url(settings, listener), name_of(settings, role, listener)
    plan = HostPlan(settings, files.max_model_len)
    settings, checkpoint, topology = plan.settings, plan.checkpoint, plan.topology
    layout, shadows, size = plan.layout, plan.shadows, topology.tensor_size
    with tempfile.TemporaryDirectory(prefix="kvrelay-ranks-") as folder:
        hosts = Gathered(Rendezvous(os.path.join(folder, "store-")), plan.memory, [])
        if followers:
            hosts = await followers.gather(topology, terms_of(plan), plan.memory)
        addresses = listener.getsockname()[0], urlsplit(url).hostname or ""
        setup = plan.rank_setup(hosts.rendezvous, hosts.memory, *addresses)
        ranks = await RankGroup.start(
            settings, setup, start_rank, node_id, settings.peer_timeout, hosts.ranks
        )
    memory, on_device = ranks.first.memory, ranks.first.samples_on_device
    sampler_type = DeviceSampler if on_device else Sampler
    sampler = sampler_type(checkpoint.vocab_size, files.tokenizer.to_str(), files.end_tokens)
    sampler.warm_up()
    longest = min(settings.max_num_batched_tokens, files.max_model_len)
    calibrating = calibrate(ranks, layout, longest, sum(plan.weight_bytes) * size)
    step_cost = await ranks.while_whole(calibrating)
    described = await ranks.while_whole(ranks.ask(GetEndpoint()))
    endpoints = [reply.endpoint for reply in described if reply.endpoint]

    # A range runs one layer at a time, and keeps only hidden states and KV between layers. It would
    # leave all stages idle but one, and they share a long prompt's work by themselves.
    indexer = checkpoint.config.indexer
    splittable = not (layout.state or (indexer and indexer.shared) or topology.stages > 1)
    description = ModelDescription.of(settings, files)
    info = NodeInfo(
        id=node_id,
        incarnation=uuid.uuid4().hex,
        url=url,
        pid=os.getpid(),
        model=settings.model,
        revision=settings.revision,
        names=settings.model_names if settings.served_model_name else [],
        tokenizer=files.digest,
        description=description.digest,
        layout=msgspec.json.decode(msgspec.json.encode(layout)),
        max_model_len=files.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        kv_blocks=memory.kv_blocks * topology.homes,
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
    metrics = NodeMetrics(info.kernels, ranks.weight_bytes, _kv_bytes(plan, memory))
    holdings = Holdings(layout, settings.tier_names, topology.homes, settings.shared_blocks(layout))
    cache = CacheManager(layout, memory.kv_blocks, files.max_model_len, holdings, topology.homes)
    engine = Engine(settings, layout, cache, ranks, sampler, metrics, step_cost, shadows)
    if draft := plan.draft:
        share = 100 * ranks.draft_share
        logger.info("Drafting with %s, whose pass takes %.0f%% of a step.", draft.name, share)
    logger.info(
        "Ready at %s as a %s node: %s kernels on %s, %d rank(s) of %d thread(s) in %d stage(s), "
        "KV cache of %d tokens.",
        url,
        role,
        info.kernels,
        f"GPU {','.join(map(str, plan.gpus))}" if plan.gpus else "the CPU",
        topology.ranks,
        plan.threads,
        topology.stages,
        info.kv_blocks // len(layout.groups) * layout.block_size,
    )
    core = NodeCore(settings, info, checkpoint.vocab_size, endpoints, engine, metrics, holdings)
    core.description = description.encode()
    return Node(core, role, roles), ranks


def name_of(settings: NodeSettings, role: Role, listener: socket.socket) -> str:
    host = re.sub(r"[^\w.-]", "-", socket.gethostname())
    return settings.node_id or f"{role}-{host}-{listener.getsockname()[1]}"


def _kv_bytes(plan: HostPlan, memory: MemoryPlan) -> int:
    """The paged cache, its shadows and the inbox, over all ranks."""
    topology, total = plan.topology, 0
    owning = topology.owners(plan.layout)
    for rank in range(topology.ranks):
        block = topology.share(plan.layout, rank).block_bytes
        total += memory.kv_blocks * (block + plan.shadow_bytes)
        total += memory.inbox_blocks * block if rank in owning else 0
    return total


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
