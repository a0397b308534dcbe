"""The stored plan of a background response, and the version on which it can go on."""

from collections.abc import Callable

from msgspec import Raw, Struct, json

from api.endpoints.responses import ResponsePlan
from api.models import Models, Target
from api.preparation import encode
from api.stored.log import Log, cannot_resume
from protocol.errors import ApiError, Failure
from protocol.jobs import Backend

ROUTE = "/v1/responses"


class _StoredPlan(Struct):
    model: str
    tokenizer: str
    plan: Raw


def stored_plan(plan: ResponsePlan, target: Target) -> bytes:
    tokenizer = target.preparation.files.digest
    return json.encode(_StoredPlan(plan.response.model, tokenizer, Raw(encode(plan))))


class Plans:
    def __init__(self, models: Models, metered: Callable[[Backend], Backend]) -> None:
        self._models = models
        self._metered = metered

    def open(self, id: str, data: bytes) -> tuple[ResponsePlan, str]:
        """The plan, and the digest of the tokenizer that made it."""
        stored = json.decode(data, type=_StoredPlan)
        for target in self._models.targets(stored.model):
            if target.preparation.files.digest == stored.tokenizer:
                return target.preparation.decode_plan(ROUTE, stored.plan), stored.tokenizer
        raise cannot_resume(id, f"it does not serve the same model, {stored.model!r}")

    async def backend_for(self, log: Log) -> Backend | None:
        """Only the version that wrote a response's first tokens may write the rest.

        One without tokens can go to any version, but None says that its prompt means nothing there.
        """
        model, version = log.reply.response.model, log.served and log.served.account.version
        if not version:
            target = await self._models.choose(model, log.key.id.encode())
            fits = target.preparation.files.digest == log.tokenizer
            return self._metered(target.backend) if fits else None
        known = {each.version: each for each in self._models.targets(model) if each.version}
        if version in known:
            return self._metered(known[version].backend)
        if known:
            raise cannot_resume(log.key.id, f"it lacks version {version} of {model!r}")
        message = f"No node of {model!r} has joined this proxy yet."
        raise ApiError(Failure(503, message, "no_node", retry_after=1))
