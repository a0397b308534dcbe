"""An operator's orders: allow a version, give it a share of the traffic, and remove it."""

from time import monotonic, time_ns

from protocol.errors import ApiError, Failure
from protocol.rollout import Rule
from proxy.models.catalog import Catalog
from proxy.models.joining import Joining
from proxy.models.model import Model
from proxy.models.split import shifted
from proxy.settings import ProxySettings


class Rollouts:
    """Each order can be repeated, and raises ApiError if it cannot be followed."""

    def __init__(self, settings: ProxySettings, catalog: Catalog, joining: Joining) -> None:
        self._is_auto = settings.rollout == "auto"
        self._catalog = catalog
        self._joining = joining

    def allow(self, id: str) -> None:
        """A model's first version gets all of its traffic, and a further one none."""
        if self._model_with(id):
            return
        refusals = (node.refusal for node in self._joining.refused(monotonic()))
        if (refusal := next((each for each in refusals if each.version == id), None)) is None:
            raise _unknown(id)
        if refusal.if_allowed is None:
            raise _conflict(f"Allowing {id} would not let its nodes join: {refusal.reason}.")
        model = self._catalog.models.get(refusal.model)
        shares = _shares(model) if model else {}
        self._decide(refusal.model, shares | {id: 0.0 if shares else 1.0})

    def shift(self, id: str, share: float) -> None:
        model = self._allowed(id)
        shares = _shares(model)
        if len(shares) == 1 and share < 1:
            raise _conflict(f"{id} is the only version of {model.name!r}, so it gets 100%.")
        after = shifted(shares, id, share)
        for name in after:
            version = model.version(name)
            if after[name] > shares[name] + 1e-9 and not (version and version.fleet.ready):
                raise _conflict(f"Version {name} would get more traffic, but has no ready node.")
        self._decide(model.name, after)

    def remove(self, id: str) -> None:
        """A model goes with its last version."""
        model = self._allowed(id)
        shares = _shares(model)
        if shares.pop(id) and shares:
            raise _conflict(f"Version {id} still has a share of the traffic. Shift that to 0.")
        self._decide(model.name, shares)

    def _model_with(self, id: str) -> Model | None:
        if self._is_auto:
            raise _conflict(
                "Under --rollout auto, every version may join, and traffic follows the ready "
                "nodes. Start or drain nodes to move it."
            )
        return next((model for model in self._catalog.served() if id in _shares(model)), None)

    def _allowed(self, id: str) -> Model:
        if model := self._model_with(id):
            return model
        if any(node.refusal.version == id for node in self._joining.refused(monotonic())):
            raise _conflict(f"Version {id} is not allowed. `kvrelay rollout allow {id}` allows it.")
        raise _unknown(id)

    def _decide(self, name: str, shares: dict[str, float]) -> None:
        catalog = self._catalog
        # The other models' versions are written down too, so that a restarted proxy cannot take one
        # model's nodes for another's. With a stamp of 0, they replace no order.
        rules = {
            model.name: Rule(0, _shares(model)) for model in catalog.served() if _shares(model)
        }
        last = catalog.rules[name].stamp if name in catalog.rules else 0
        rules = {model: rule for model, rule in rules.items() if model not in catalog.rules}
        catalog.hear(rules | {name: Rule(max(time_ns(), last + 1), shares)})


def _shares(model: Model) -> dict[str, float]:
    if model.rule:
        return dict(model.rule.shares)
    return {version.id: 1.0 for version in model.versions[-1:] if version.id}


def _unknown(id: str) -> ApiError:
    message = f"No node has the version {id[:100]!r}. `kvrelay rollout status` lists the versions."
    return ApiError(Failure(404, message, "version_not_found"))


def _conflict(message: str) -> ApiError:
    return ApiError(Failure(409, message, "rollout_conflict"))
