"""A served model: its versions, which of them may have nodes, and the traffic that each gets."""

from collections.abc import Mapping

from protocol.rollout import Rule
from proxy.models.split import pick
from proxy.models.version import Version


class Model:
    """Under `--rollout auto`, any version may join. Otherwise the model's rule says which may.

    A model without a rule has one version at a time: whichever its live nodes have.
    """

    def __init__(self, names: list[str], rules: Mapping[str, Rule], is_auto: bool) -> None:
        self.names = names
        self.name = names[0]
        self.versions: list[Version] = []
        """The one that last began to serve comes last."""
        self._rules = rules
        self._is_auto = is_auto

    @property
    def rule(self) -> Rule | None:
        return None if self._is_auto else self._rules.get(self.name)

    @property
    def has_one_at_a_time(self) -> bool:
        return not (self._is_auto or self.rule)

    @property
    def is_removed(self) -> bool:
        return self.rule is not None and not self.rule.shares

    def version(self, id: str) -> Version | None:
        return next((version for version in self.versions if version.id == id), None)

    def allows(self, version: Version) -> bool:
        if self.rule:
            return version.id in self.rule.shares
        return self._is_auto or version is self.versions[-1]

    def shares(self) -> dict[Version, float]:
        """The versions that get new requests now, with shares that add up to 1."""
        rule = self.rule
        weights = {
            version: rule.shares[version.id] if rule else len(version.fleet.ready)
            for version in self.versions
            if version.fleet.ready and self.allows(version)
        }
        total = sum(weights.values())
        return {version: weight / total for version, weight in weights.items() if weight}

    def choose(self, conversation: bytes) -> Version | None:
        """Where no version can serve now, it is the one in whose queue a request can wait."""
        if shares := self.shares():
            return self.version(pick({each.id: shares[each] for each in shares}, conversation))
        rule = self.rule
        for version in reversed(self.versions):
            if not rule or rule.shares.get(version.id):
                return version
        return None

    @property
    def main(self) -> Version | None:
        """The version with the most traffic, or else the latest."""
        shares = self.shares()
        return max(reversed(self.versions), key=lambda each: shares.get(each, 0), default=None)
