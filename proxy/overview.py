"""The state of a proxy and its fleet, as /health, /cluster, /metrics and the dashboard give it."""

from collections import Counter
from collections.abc import Iterable
from time import monotonic
from typing import Any, get_args
from urllib.parse import urlsplit

import msgspec

from api.tenants.tenant import Tenant
from protocol.wire import NodeStatus, Role
from proxy.fleet.member import Member, State
from proxy.fleet.pools import wanted_sizes
from proxy.models.catalog import Catalog
from proxy.models.joining import Joining
from proxy.models.model import Model
from proxy.models.version import Version
from proxy.settings import ProxySettings

ROLE_CHANGES_LISTED = 20


class Overview:
    def __init__(self, settings: ProxySettings, catalog: Catalog, joining: Joining) -> None:
        self._settings = settings
        self._catalog = catalog
        self._joining = joining

    def health(self) -> dict[str, Any]:
        """One model without nodes must not take the proxy away from the others.

        Anyone may ask, so it counts the models, and does not name them.
        """
        catalog, served = self._catalog, self._catalog.served()
        if catalog.is_leaving:
            return {"status": "draining", "reason": "the proxy is shutting down"}
        if catalog.awaited:
            return {"status": "starting", "reason": f"waiting for {', '.join(catalog.awaited)}"}
        if not (ready := sum(bool(model.shares()) for model in served)):
            has_nodes = any(version.fleet.ready for _, version in catalog.versions())
            reason = "no version with a share has a ready node" if has_nodes else "no node is ready"
            return {"status": "unavailable", "reason": reason}
        counts = {"models": len(served), "models_ready": ready} if len(served) > 1 else {}
        return {"status": "ok", **counts}

    def cluster(self, tenant: Tenant | None = None) -> dict[str, Any]:
        """A `tenant` sees only the models that it may use."""
        settings, models = self._settings, self._models_of(tenant)
        versions = [version for model in models for version in model.versions]
        main = next((model.main for model in models if not model.is_removed), None)
        return {
            "model": main.root if main else None,
            "transfer": settings.transfer,
            "disaggregate": settings.disaggregate,
            "ttft_target": settings.ttft_target,
            "itl_target": settings.itl_target,
            "routing_policy": settings.routing_policy,
            "rollout": settings.rollout,
            "queued_requests": sum(len(version.dispatcher.queue) for version in versions),
            "wanted_nodes": _wanted(*models) or None,
            "why_roles_stay": main.dispatcher.pools.why_roles_stay() if main else None,
            "role_changes": _role_changes(versions),
            "nodes": self._nodes(versions),
            "models": [describe_model(model) for model in models if not model.is_removed],
            "refused": [n for n in self._refused() if not tenant or tenant.may_use([n["model"]])],
        }

    def scrape_targets(self, tenant: Tenant | None) -> list[dict[str, Any]]:
        versions = (version for model in self._models_of(tenant) for version in model.versions)
        return [scrape_target(member) for version in versions for member in version.linked]

    def set_gauges(self) -> None:
        catalog, metrics = self._catalog, self._catalog.metrics
        versions = [version for _, version in catalog.versions()]
        counts = Counter((node["role"], node["state"]) for node in self._nodes(versions))
        for role in get_args(Role):
            for state in get_args(State):
                metrics.nodes.labels(role, state).set(counts[role, state])
        metrics.refused_nodes.set(len(self._refused()))
        metrics.active.set(sum(map(_active, versions)))
        metrics.queued.set(sum(len(version.dispatcher.queue) for version in versions))
        metrics.queued_tokens.set(sum(version.dispatcher.queue.tokens for version in versions))
        # An autoscaler changes nothing while its metric is missing.
        metrics.wanted_nodes.clear()
        for role, size in _wanted(*catalog.served()).items():
            metrics.wanted_nodes.labels(role).set(size)
        for gauge in (metrics.model_wanted_nodes, metrics.version_nodes, metrics.version_share):
            gauge.clear()
        metrics.model_up.clear()
        for model in catalog.served():
            shares = model.shares()
            metrics.model_up.labels(model.name).set(bool(shares))
            for role, size in _wanted(model).items():
                metrics.model_wanted_nodes.labels(model.name, role).set(size)
            for version in filter(lambda each: each.id, model.versions):
                metrics.version_nodes.labels(model.name, version.id).set(len(version.fleet.ready))
                metrics.version_share.labels(model.name, version.id).set(shares.get(version, 0))

    def _models_of(self, tenant: Tenant | None) -> list[Model]:
        return [m for m in self._catalog.models.values() if not tenant or tenant.may_use(m.names)]

    def _nodes(self, versions: list[Version]) -> list[dict[str, Any]]:
        nodes = [describe_node(each, m) for each in versions for m in each.fleet.members.values()]
        for name in self._catalog.awaited:
            if not self._catalog.find_node(name):
                # Until it joins, only its name says what it will be.
                role: Role = "prefill" if name.startswith("prefill") else "decode"
                entry = dict.fromkeys(("id", "url", "pid", "model", "version"))
                nodes.append(
                    entry | {"id": name, "state": "starting"} | _figures(NodeStatus(role=role))
                )
        return sorted(nodes, key=lambda node: (node["role"] == "decode", node["id"]))

    def _refused(self) -> list[dict[str, Any]]:
        return [
            {
                "id": info.id,
                "url": info.url,
                "role": role,
                "model": refusal.model,
                "version": refusal.version,
                "root": info.model,
                "revision": info.revision,
                "reason": str(refusal),
            }
            for info, role, refusal, _ in self._joining.refused(monotonic())
        ]


def describe_model(model: Model) -> dict[str, Any]:
    shares, given, main = model.shares(), model.rule.shares if model.rule else {}, model.main

    def describe(id: str) -> dict[str, Any]:
        version = model.version(id)
        return {
            "id": id,
            "root": version and version.root,
            "revision": version and version.revision,
            "allowed": model.allows(version) if version else True,
            "given_share": given.get(id),
            "share": shares.get(version, 0.0) if version else 0.0,
            "ready_nodes": len(version.fleet.ready) if version else 0,
            "active_requests": _active(version) if version else 0,
        }

    ids = dict.fromkeys([*given, *(version.id for version in model.versions if version.id)])
    return {
        "name": model.name,
        "names": model.names,
        "ready": bool(shares),
        "chat": bool(main and main.preparation.files.chat_template),
        "wanted_nodes": _wanted(model) or None,
        "versions": [*map(describe, ids)],
    }


def _active(version: Version) -> int:
    return sum(not tracked.ended for tracked in version.dispatcher.jobs)


def _wanted(*models: Model) -> dict[Role, int]:
    sizes = Counter[Role]()
    for model in models:
        sizes.update(wanted_sizes(*(version.dispatcher.pools for version in model.versions)))
    return dict(sizes)


def _role_changes(versions: Iterable[Version]) -> list[dict[str, Any]]:
    now = monotonic()
    changes = [change for version in versions for change in version.fleet.role_changes]
    changes.sort(key=lambda change: change.at)
    return [
        {"node": node, "role": role, "reason": reason, "seconds_ago": now - at}
        for at, node, role, reason in reversed(changes[-ROLE_CHANGES_LISTED:])
    ]


def describe_node(version: Version, member: Member) -> dict[str, Any]:
    info, trouble = member.info, version.fleet.trouble(member)
    # The last figures of a node that no longer reports would look current.
    reporting = trouble is None or trouble == member.status.unhealthy
    return {
        "id": member.id,
        "url": info.url,
        "pid": info.pid,
        "model": version.model,
        "version": version.id or None,
        "state": member.state,
        "reason": trouble,
        **_figures(member.status if reporting else NodeStatus(role=member.status.role)),
        "kv_blocks": info.kv_blocks,
        "block_size": member.block_size,
        "max_model_len": info.max_model_len,
        "max_num_seqs": info.max_num_seqs,
        "kernels": info.kernels,
        "tensor_parallel_size": info.tensor_parallel_size,
        "pipeline_parallel_size": info.pipeline_parallel_size,
        "expert_parallel": info.expert_parallel,
        "hosts": info.hosts,
        "tiers": info.tiers,
        "answers_probes": info.answers_probes,
        "incarnation": info.incarnation,
    }


def scrape_target(member: Member) -> dict[str, Any]:
    url = urlsplit(member.info.url)
    place = {"__scheme__": url.scheme, "__metrics_path__": f"{url.path}/metrics"}
    labels = {"instance": member.id, "pool": member.status.role}
    return {"targets": [url.netloc], "labels": place | labels}


def _figures(status: NodeStatus) -> dict[str, Any]:
    figures = msgspec.structs.asdict(status)
    del figures["draining"], figures["unhealthy"], figures["schedule"]
    return figures
