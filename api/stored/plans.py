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

    async def backend_for(self, log: Log) -> Backend:
        """Only the version that wrote its first tokens may write the rest."""
        model, version = log.reply.response.model, log.served and log.served.account.version
        targets = self._models.targets(model)
        if not version:
            targets = [await self._models.choose(model, log.key.id.encode())]
        elif not any(target.version for target in targets):
            message = f"No node of {model!r} has joined this proxy yet."
            raise ApiError(Failure(503, message, "no_node", retry_after=1))
        for target in targets:
            has_tokenizer = target.preparation.files.digest == log.tokenizer
            if has_tokenizer and version in (None, target.version):
                return self._metered(target.backend)
        raise cannot_resume(log.key.id, f"the version of {model!r} that began it has gone")
