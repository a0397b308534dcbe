"""The proxy's picture of which node has which prefix cached.

It is a guess from what was sent where, and being wrong costs only time. A sequence is known by
*marks*: chained keys at fixed positions, which thin out with depth. A match is found to within
a sixteenth, and a prompt of a million tokens has about 200 marks.
"""

from collections import OrderedDict
from collections.abc import Sequence

from kv_cache.keys import child_key, root_key
from proxy.member import Member

Mark = tuple[bytes, int]
"""A key, and how many tokens it covers from the start of the sequence."""

MIN_STRIDE = 16


def _stride(position: int) -> int:
    """16 marks for each doubling of the length."""
    return max(MIN_STRIDE, (1 << position.bit_length()) >> 5)


def marks_of(prompt: Sequence[int], salt: str | None) -> list[Mark]:
    return extended([], prompt, (), salt)


def extended(
    marks: list[Mark], prompt: Sequence[int], output: Sequence[int], salt: str | None
) -> list[Mark]:
    """The marks of prompt plus output, given those of a prefix of the prompt."""
    key, start = marks[-1] if marks else (root_key(b"", salt), 0)
    rest = [*prompt[start:], *output] if start or output else prompt
    marks, done = list(marks), 0
    while (end := done + _stride(start + done)) <= len(rest):
        key, done = child_key(key, rest[done:end]), end
        marks.append((key, start + done))
    return marks


class Prefixes:
    """At most `limit` (node, mark) pairs, shared equally, and no more than a node's cache holds."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._holders: dict[bytes, tuple[Member, ...]] = {}
        self._recent: dict[Member, OrderedDict[bytes, int]] = {}
        """For each node, oldest first: a key and the tokens that it adds to its parent."""
        self._tokens: dict[Member, int] = {}

    def __len__(self) -> int:
        return sum(map(len, self._recent.values()))

    def held(self, marks: list[Mark]) -> dict[Member, int]:
        """For each node that has any of the sequence, how many tokens."""
        found: dict[Member, int] = {}
        holders: tuple[Member, ...] = ()
        covered = 0
        for key, tokens in marks:
            # Whoever has a mark has its parent, so equally many holders are the same holders.
            deeper = self._holders.get(key, ())
            if len(deeper) != len(holders):
                found.update(dict.fromkeys(holders, covered))
            holders, covered = deeper, tokens
            if not holders:
                break
        found.update(dict.fromkeys(holders, covered))
        return found

    def record(self, node: Member, marks: list[Mark]) -> None:
        recent = self._recent.get(node)
        if recent is None:
            recent = self._recent[node] = OrderedDict()
            self._tokens[node] = 0
            for other in self._recent:
                self._trim(other)
        # Tail first, as a node evicts, so that what remains is always a prefix.
        for depth in reversed(range(min(len(marks), self._limit // len(self._recent)))):
            key, tokens = marks[depth]
            if key in recent:
                recent.move_to_end(key)
            else:
                recent[key] = added = tokens - (marks[depth - 1][1] if depth else 0)
                self._tokens[node] += added
                self._holders[key] = (*self._holders.get(key, ()), node)
        self._trim(node)

    def forget(self, node: Member) -> None:
        for key in self._recent.pop(node, ()):
            self._drop(node, key)
        self._tokens.pop(node, None)

    def _trim(self, node: Member) -> None:
        recent = self._recent[node]
        share = self._limit // len(self._recent)
        # Tiers keep what the paged cache evicts, and their size is not known here.
        capacity = float("inf") if node.info.tiers else node.kv_tokens
        while len(recent) > share or self._tokens[node] > capacity:
            key, tokens = recent.popitem(last=False)
            self._tokens[node] -= tokens
            self._drop(node, key)

    def _drop(self, node: Member, key: bytes) -> None:
        holders = self._holders.pop(key)
        if len(holders) > 1:
            at = holders.index(node)
            self._holders[key] = holders[:at] + holders[at + 1 :]
