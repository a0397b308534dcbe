"""`kvrelay serve`: works out a local cluster's processes, and hands them to the supervisor."""

import asyncio
import json
import logging
import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import SecretStr

from api.http.https import https_context
from engine.errors import StartupError
from engine.speculation.config import SpeculativeConfig
from kvrelay import secret
from kvrelay.child import Child
from kvrelay.cores import allowed_cores, share_out
from kvrelay.gpus import place
from kvrelay.listening import listen, local_url
from kvrelay.options import environment, flag, variable
from kvrelay.served_models import fetch, settings_by_model
from kvrelay.settings import ClusterSettings, ProcessSettings
from kvrelay.supervisor import Supervisor
from node.cgroups import usable_cores
from node.devices import usable_gpus
from node.memory_claims import unclaimed_memory
from node.settings import NodeSettings
from protocol import secret_files
from protocol.wire import Role
from proxy.settings import ProxySettings

log = logging.getLogger(__name__)

NODES_MEMORY_SHARE = 0.9
"""The nodes' share of free memory. The rest is for the proxy and other programs."""


@dataclass(frozen=True)
class Launch:
    cluster: ClusterSettings
    proxy: ProxySettings
    node: NodeSettings
    process: ProcessSettings

    @property
    def models(self) -> list[NodeSettings]:
        return settings_by_model(self.proxy, self.node)

    @property
    def roles(self) -> dict[str, Role]:
        """Each node's role, by its id. A model's nodes stand together."""
        counts: dict[Role, int] = {"prefill": self.cluster.prefill, "decode": self.cluster.decode}
        return {
            f"{role}-{model * count + i}": role
            for model in range(len(self.models))
            for role, count in counts.items()
            for i in range(count)
        }

    @property
    def ranks(self) -> list[int]:
        """Each node's number of ranks."""
        return [self.settings_of(role).ranks for role in self.roles.values()]

    def settings_of(self, role: Role) -> NodeSettings:
        return self.node.model_copy(update=self.cluster.parallel_sizes(role))

    @property
    def rank_drafter(self) -> SpeculativeConfig | None:
        """The draft model or head that any of the nodes loads."""
        drafters = (self.settings_of(role).rank_drafter for role in self.roles.values())
        return next(filter(None, drafters), None)

    @property
    def nixl_devices(self) -> str:
        return self.node.nixl_devices or ("" if self.node.require_rdma else "lo")

    def run(self) -> None:
        began = time.monotonic()
        self.check_options()
        key = secret.resolve(
            self.proxy.cluster_secret, self.process.cluster_secret_file, create=True
        )
        secret.warn_if_weak(key)
        key = key or secret_files.fresh()
        with listen(self.proxy.host, self.proxy.port, has_secret=True) as listener:
            fetched = [fetch(model) for model in self.models]
            can_chat = fetched[0].can_chat
            url = local_url(listener, https=bool(self.proxy.ssl_certfile))
            proxy, nodes = self.children(listener, key, [each.weight_bytes for each in fetched])
            log.info("Starting the proxy on %s, and %s", url, ", ".join(map(_placed, nodes)))
            timeouts = (self.proxy.drain_timeout, self.cluster.restart_timeout)
            supervisor = Supervisor(proxy, nodes, url, key, *timeouts)
            with _saved(key, secret.saved_for(listener.getsockname()[1])):
                asyncio.run(supervisor.run(lambda: self._announce(url, can_chat, began)))

    def children(
        self, listener: socket.socket, key: SecretStr, weight_bytes: Sequence[int] = (0,)
    ) -> tuple[Child, list[Child]]:
        """The proxy and the nodes. Options go by the environment, which other users cannot read."""
        roles, ranks = self.roles, self.ranks
        shares = share_out(allowed_cores(), usable_cores(), ranks)
        memory = self.cluster.memory_budget or int(unclaimed_memory() * NODES_MEMORY_SHARE)
        nodes_each = len(roles) // len(self.models)
        models = [model for model in self.models for _ in range(nodes_each)]
        weights = [size for size in weight_bytes for _ in range(nodes_each)]
        # Each node gets the room for its weights, and an equal part of the rest.
        spare = (memory - sum(weights)) // len(roles)
        common = os.environ | _variables(cluster_secret=key.get_secret_value())
        # The model is on disk by now: every node, restarted ones too, must read that same copy.
        common["HF_HUB_OFFLINE"] = "1"
        nodes, on_gpus = [], self._gpu_options(list(roles), ranks, weights)
        for (name, role), share, model, size in zip(
            roles.items(), shares, models, weights, strict=True
        ):
            own = _variables(
                node_id=name,
                host="127.0.0.1",
                proxy=local_url(listener),
                **self.cluster.parallel_sizes(role),
                threads=self.cluster.threads or share.threads,
                memory_budget=max(1, size + spare),
                nixl_devices=self.nixl_devices,
            )
            own |= on_gpus[name]
            cores = share.cores if self.cluster.pin_cores else None
            nodes.append(Child(name, role, common | environment(model) | own, cores))
        own = environment(self.proxy) | _variables(expect_nodes=",".join(roles))
        if others := self._names[1:]:
            own |= _variables(served_model_name=self._names[0], other_models=",".join(others))
        return Child("proxy", "proxy", common | own, listener=listener), nodes

    @property
    def _names(self) -> list[str]:
        return [model.model_names[0] for model in self.models]

    def _gpu_options(
        self, names: list[str], ranks: list[int], weights: list[int]
    ) -> dict[str, dict[str, str]]:
        """Every node sees every GPU, which copies between two of them need."""
        gpus = usable_gpus(self.node, max(ranks))
        if not gpus:
            return {name: _variables(device="cpu") for name in names}
        options = {}
        for name, placement in zip(names, place(gpus, ranks, weights), strict=True):
            own = ",".join(map(str, placement.gpus))
            share = self.node.gpu_memory_share * placement.share
            if placement.sharers == 1:
                log.info("%s gets GPU %s", name, own)
            else:
                log.warning(
                    "There are too few GPUs for each rank to have its own: %s shares GPU %s, "
                    "takes turns on it, and gets %.0f%% of its memory",
                    *(name, own, 100 * share),
                )
            options[name] = _variables(device="cuda", gpus=own, gpu_memory_share=share)
        return options

    def check_options(self) -> None:
        https_context(self.proxy)
        settings_by_model(self.proxy, self.node)
        if self.node.device == "cuda":  # Find a missing GPU before the model is downloaded.
            usable_gpus(self.node, 1)
        if self.proxy.transfer == "store" and not self.node.shared_tier_names:
            raise StartupError(
                "--transfer store needs a tier that the nodes share: "
                "add --disk-cache DIR or --remote-cache URL"
            )
        if not self.cluster.prefill and (sizes := self.cluster.parallel_sizes("prefill")):
            raise StartupError(f"{flag(f'prefill_{min(sizes)}')} has no meaning with --prefill 0")

    def _announce(self, url: str, can_chat: bool, began: float) -> None:
        log.info("Ready after %.1f s: %s/v1", time.monotonic() - began, url)
        if self.process.log_format == "json":
            return
        name, names = self._names[0], ", ".join(self._names)
        text = "Why is the sky blue?"
        route = "chat/completions" if can_chat else "completions"
        question = (
            {"messages": [{"role": "user", "content": text}]} if can_chat else {"prompt": text}
        )
        body = json.dumps({"model": name, "max_tokens": 64, **question})
        key = ' -H "Authorization: Bearer $KVRELAY_API_KEY"' if self.proxy.needs_key else ""
        sys.stdout.write(
            f"\nkvrelay serves {names} at {url}/v1. Try:\n\n"
            f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n"
            f"    -d {shlex.quote(body)}\n\n"
        )
        sys.stdout.flush()


@contextmanager
def _saved(key: SecretStr, file: Path) -> Iterator[None]:
    file.unlink(missing_ok=True)  # A launcher that was killed may have left one.
    secret_files.write(file, key)
    try:
        yield
    finally:
        # The port is free while the proxy drains, so a later launcher may own the file by now.
        if file.exists() and file.read_text().strip() == key.get_secret_value():
            file.unlink()


def _variables(**values: object) -> dict[str, str]:
    return {variable(name): str(value) for name, value in values.items()}


def _placed(node: Child) -> str:
    if not node.cores:
        return node.name
    cores = ",".join(map(str, sorted(node.cores)))
    return f"{node.name} on core{'s' * (len(node.cores) > 1)} {cores}"
