"""What an operator has decided about each model's versions.

Proxies do not know each other, and keep nothing on disk. So every node carries the rules, and tells
all of its proxies what one has told it. Wherever two rules for a model meet, the later one wins.
"""

from collections.abc import Mapping

from msgspec import Struct


class Rule(Struct, frozen=True):
    stamp: int
    """Nanoseconds since 1970, and always more than the stamp of the rule that it replaces."""
    shares: dict[str, float]
    """The versions that may join, with their shares of traffic. A removed model has none."""

    def beats(self, other: "Rule") -> bool:
        """All services must break a tie alike."""
        return (self.stamp, sorted(self.shares.items())) > (
            other.stamp,
            sorted(other.shares.items()),
        )


def merge(ours: dict[str, Rule], theirs: Mapping[str, Rule]) -> bool:
    """Take over the rules that are later than ours, and say whether there were any."""
    later = {
        name: rule for name, rule in theirs.items() if name not in ours or rule.beats(ours[name])
    }
    ours.update(later)
    return bool(later)
