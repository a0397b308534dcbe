"""What a node remembers for its proxies, which keep nothing across a restart."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from protocol.link import Link
from protocol.rollout import Rule, merge
from protocol.wire import Rules


class Standing:
    def __init__(self) -> None:
        self.rules: dict[str, Rule] = {}
        self.was_refused = False
        self._links: list[Link] = []

    @property
    def is_joined(self) -> bool:
        return bool(self._links)

    def hear(self, rules: Mapping[str, Rule]) -> None:
        """Keep the rules that are later than ours, and pass them on to every proxy."""
        if merge(self.rules, rules):
            for link in self._links:
                link.send(Rules(self.rules))

    @contextmanager
    def joined(self, link: Link) -> Iterator[None]:
        self.was_refused = False
        if self.rules:  # They may have changed since the node's `Join`.
            link.send(Rules(self.rules))
        self._links.append(link)
        try:
            yield
        finally:
            self._links.remove(link)
