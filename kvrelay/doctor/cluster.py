"""The checks of a running cluster, all through its proxy."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from typing import Any
from urllib.parse import quote, urlencode

import msgspec

from kvrelay.doctor.findings import Finding, Status, size
from kvrelay.output import CommandError
from kvrelay.proxy_client import ProxyClient, Refusal
from protocol.peers import ENCRYPTED
from protocol.wire import Measurement, Probed
from proxy.fleet.orders import ANSWER_SECONDS
from transfer.ucx_routes import UNKNOWN

Node = dict[str, Any]

_LINK_ADVICE = {
    "unreachable": "Open that address to the other nodes, or set the node's --advertise-url. "
    "Both need the same cluster secret, and no HTTP gateway between them.",
    "transport": "Open --nixl-ports between the nodes. If both have --nixl-devices, see that those "
    "and their UCX_TLS reach each other.",
    "refused": "Give both nodes RDMA ports that reach each other, or leave out --require-rdma.",
    "timeout": "Open --nixl-ports between the nodes, and see that neither is frozen or overloaded.",
    "corrupt": "Bytes change on the way, so requests recompute their KV. Try other --nixl-devices "
    "or UCX_TLS=tcp (tcp,cuda_copy on a machine with a GPU), and test the memory and network "
    "cards of both hosts.",
}
_STORE_ADVICE = (
    "Give every node the same --disk-cache volume or --remote-cache, and the same key in any "
    "--cache-key-file. Run `kvrelay doctor` where each runs."
)


def check_cluster(
    proxy: ProxyClient, cluster: dict[str, Any], only: list[str]
) -> Iterator[Finding]:
    """`only` names the nodes whose transfers are wanted; none means all."""
    nodes: list[Node] = cluster["nodes"]
    ready = [node for node in nodes if node["state"] == "ready"]
    yield from _states(proxy.url, nodes, ready)
    for node in cluster["refused"]:
        advice = "Allow its version with `kvrelay rollout`, or give it the fleet's options."
        detail = f"{node['id']} is refused: {node['reason']}"
        yield Finding("warn", "node", detail, advice, {"node": node["id"]})
    ours = [node for node in ready if node.get("answers_probes", True)]
    if workers := [node["id"] for node in ready if node not in ours]:
        detail = f"vLLM workers were not checked: {', '.join(workers)}"
        advice = "Send a request, and read `prompt_tokens` in its account and the workers' logs."
        yield Finding("skip", "transfer", detail, advice)
    if ours:
        yield _kernel_sets(ours)
    for name in sorted(set(only) - {node["id"] for node in ours}):
        advice = "Give --node the id of a node that `kvrelay status` lists as ready."
        yield Finding("fail", "transfer", f"{name} is no ready kvrelay node", advice)
    if len(ours) == 1:
        advice = "A colocated node needs none. Check again once a second node has joined."
        yield Finding("skip", "transfer", "one node is ready, so there is no pair", advice)
    pairs = [
        (a, b)
        for a, b in permutations(ours, 2)
        if a["version"] == b["version"] and (not only or {a["id"], b["id"]} & set(only))
    ]
    yield from _transfers(proxy, pairs, cluster["transfer"] == "store")


def _states(url: str, nodes: list[Node], ready: list[Node]) -> Iterator[Finding]:
    detail = f"{len(ready)} of {len(nodes)} node(s) are ready at {url}"
    if ready:
        yield Finding("ok", "cluster", detail, data={"ready": [node["id"] for node in ready]})
    else:
        advice = "Start nodes with this --proxy and its cluster secret; their logs give refusals."
        yield Finding("fail", "cluster", detail, advice)
    for node in nodes:
        name, reason = node["id"], node.get("reason")
        if node["state"] == "ready":
            continue
        status: Status = "warn"
        if node["state"] != "down":
            advice = "Its transfers were not checked. If this lasts, read its log."
        elif reason == "its link closed":  # as is every node that was drained or replaced
            advice = "If it was not meant to leave, read its log and start it again."
        else:
            status, advice = "fail", "It is frozen, stuck or cut off: read its log, and restart it."
        detail = f"{name} is {node['state']}" + (f": {reason}" if reason else "")
        yield Finding(status, "node", detail, advice, {"node": name})


def _kernel_sets(nodes: list[Node]) -> Finding:
    sets = defaultdict(list)
    for node in nodes:
        sets[node["kernels"]].append(node["id"])
    if len(sets) == 1:
        return Finding("ok", "kernel-sets", f"every node has {nodes[0]['kernels']}", data=sets)
    detail = "; ".join(f"{name} on {', '.join(ids)}" for name, ids in sets.items())
    advice = (
        "Sets round differently, so tokens can depend on the route. "
        "For identical tokens, give all nodes the same --kernels and --device."
    )
    return Finding("warn", "kernel-sets", detail, advice, sets)


def _transfers(
    proxy: ProxyClient, pairs: list[tuple[Node, Node]], through_store: bool
) -> Iterator[Finding]:
    mute: set[str] = set()
    for sender, receiver in pairs:
        data = {"sender": sender["id"], "receiver": receiver["id"]}
        pair = f"{sender['id']} -> {receiver['id']}"
        if receiver["id"] in mute:
            yield Finding("skip", "transfer", f"{pair}: not tried", "See the failure above.", data)
            continue
        path = f"/cluster/nodes/{quote(receiver['id'], safe='')}/probe"
        try:
            query = urlencode({"sender": sender["id"]})
            answer = proxy.call("POST", f"{path}?{query}", seconds=3 * ANSWER_SECONDS + 10)
            probed = msgspec.convert(answer, Probed)
        except (CommandError, msgspec.ValidationError) as error:
            code = error.code if isinstance(error, Refusal) else None
            if code not in ("node_down", "node_silent", "node_not_found"):
                advice = "Probes need the cluster secret, and a live proxy of this release."
                yield Finding("fail", "transfer", f"the pairs cannot be checked: {error}", advice)
                return
            if code == "node_silent" and not through_store:
                mute.add(receiver["id"])
            advice = "Read that node's log."
            yield Finding("fail", "transfer", f"{pair}: {error}", advice, data)
            continue
        for measurement in probed.measurements:
            yield _judge(pair, measurement, probed.rdma_devices, data)
        if probed.cause:
            needed = sender["role"] != receiver["role"]
            yield _trouble(pair, probed, needed, through_store, data)


def _judge(
    pair: str, measured: Measurement, rdma: dict[str, list[str]], data: dict[str, Any]
) -> Finding:
    speed, used = measured.bytes / measured.seconds, ", ".join(measured.transports)
    data = data | msgspec.structs.asdict(measured) | {"bytes_per_second": speed}
    detail = f"{pair}: {measured.way} of {size(measured.bytes)}, {speed / 1e9:.3g} GB/s over {used}"
    equipped = "; ".join(f"{name} has {', '.join(own)}" for name, own in rdma.items() if own)
    if equipped and ("tcp/" in used or ENCRYPTED in measured.transports):
        advice = (
            "Name the RDMA device in --nixl-devices on both nodes, and add --require-rdma. "
            "`kvrelay doctor` on each host checks its ports and locked memory."
        )
        return Finding("warn", "transfer", f"{detail}, although {equipped}", advice, data)
    if UNKNOWN in used:
        advice = "UCX did not name the transport. Unset UCX_PROTO_INFO and UCX_PROTO_ENABLE."
        return Finding("warn", "transfer", detail, advice, data)
    return Finding("ok", "transfer", detail, data=data)


def _trouble(
    pair: str, probed: Probed, needed: bool, through_store: bool, data: dict[str, Any]
) -> Finding:
    detail, data = f"{pair}: {probed.cause}: {probed.detail}", data | {"cause": probed.cause}
    if probed.cause == "busy":
        advice = "The pair was not checked. Try again under less load."
        return Finding("warn", "transfer", detail, advice, data)
    advice = _LINK_ADVICE.get(probed.cause or "", "Read both nodes' logs, and check again.")
    advice = _STORE_ADVICE if through_store else advice
    if needed or probed.cause == "corrupt":
        return Finding("fail", "transfer", detail, advice, data)
    advice += " These two have one role, so no hand-off needs this until a role changes."
    return Finding("warn", "transfer", detail, advice, data)
