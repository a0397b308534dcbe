"""Choosing the nodes for a request. A policy is one file here and one line below."""

from collections.abc import Callable

from proxy.routing.expected_time import ExpectedTime
from proxy.routing.least_loaded import LeastLoaded
from proxy.routing.policy import Policy
from proxy.routing.round_robin import RoundRobin

POLICIES: dict[str, Callable[[], Policy]] = {
    "expected-time": ExpectedTime,
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
}
