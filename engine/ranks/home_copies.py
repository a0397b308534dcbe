"""Copies of blocks from one home to another."""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

from engine.parallel import Parallel


def copy_across(
    data: Tensor, copies: Iterable[tuple[int, int]], parallel: Parallel
) -> list[tuple[int, int]]:
    """Do this rank's part of the (from, to) copies that cross homes. Every rank must call it.

    Returns the copies that are left to do within `data`, by their places there.
    """
    home = parallel.home
    routes = defaultdict[tuple[int, int], list[tuple[int, int]]](list)
    for source, target in copies:
        places = home.place(source), home.place(target)
        routes[source % home.homes, target % home.homes].append(places)
    within = routes.pop((home.number, home.number), [])
    # All ranks take the routes in one order, so no two wait for each other.
    for (sender, receiver), pairs in routes.items():
        if sender == home.number:
            parallel.send([data[source] for source, _ in pairs], [receiver])
        elif receiver == home.number:
            parallel.receive([data[target] for _, target in pairs], sender)
    return within
