"""Counts what each tenant uses, across all models: against its limits, and for the metrics."""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import Scope

from api.tenants.limits import Bucket, Limits
from api.tenants.tenant import Tenant
from protocol.errors import ApiError
from protocol.jobs import Backend, Job, OffersBatches, Served, Token, TokenStream

_METRICS = {
    "requests": "A tenant's requests that were within its limit on requests.",
    "limited_requests": "A tenant's requests that got 429 for one of its limits.",
    "prompt_tokens": "A tenant's prompt tokens that were served.",
    "cached_tokens": "Those of a tenant's prompt tokens that no node computed.",
    "output_tokens": "Tokens written for a tenant.",
    "active_requests": "A tenant's requests that wait or run.",
}


@dataclass(slots=True)
class _Meter:
    limits: Limits = field(default_factory=Limits)
    requests: int = 0
    limited_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    active_requests: int = 0

    def require(self, bucket: Bucket, amount: int) -> None:
        try:
            bucket.require(amount, monotonic())
        except ApiError:
            self.limited_requests += 1
            raise


class Usage(Collector):
    def __init__(self) -> None:
        self.file_is_broken = False
        self._meters: dict[str, _Meter] = {}

    def admit(self, tenant: Tenant, scope: Scope) -> None:
        """Count a request to generate before its body is read, or raise a 429."""
        meter = self._meter(tenant.name)
        limits = scope["limits"] = meter.limits
        limits.follow(tenant, monotonic())
        meter.require(limits.requests, 1)
        limits.requests.used += 1
        meter.requests += 1

    def require_tokens(self, tenant: str, amount: int) -> None:
        """Raise a 429 unless the tenant has this many left."""
        meter = self._meter(tenant)
        meter.require(meter.limits.tokens, amount)

    async def start(self, backend: Backend, job: Job) -> TokenStream:
        """Start a job if its tenant's limit allows for the prompt, and count its tokens."""
        if not any(choice.output for choice in job.choices):  # An adopted answer always goes on.
            self.require_tokens(job.tenant, len(job.prompt))
        meter = self._meter(job.tenant)
        tokens = meter.limits.tokens
        tokens.refill(monotonic())
        tokens.used += len(job.prompt)
        try:
            return _MeteredStream(await backend.start(job), meter, len(job.prompt))
        except BaseException:
            tokens.give_back(len(job.prompt))
            raise

    def collect(self) -> Iterator[Metric]:
        for name, text in _METRICS.items():
            kind = GaugeMetricFamily if name == "active_requests" else CounterMetricFamily
            family = kind(f"kvrelay_tenant_{name}", text, labels=["tenant"])
            for tenant, meter in self._meters.items():
                family.add_metric([tenant], getattr(meter, name))
            yield family
        text = "1 while the file of tenants is broken, and an earlier one is in use."
        yield GaugeMetricFamily("kvrelay_tenants_file_broken", text, self.file_is_broken)

    def _meter(self, tenant: str) -> _Meter:
        return self._meters.get(tenant) or self._meters.setdefault(tenant, _Meter())


class MeteredBackend:
    def __init__(self, backend: Backend, usage: Usage) -> None:
        self._backend = backend
        self._usage = usage

    @property
    def max_model_len(self) -> int | None:
        return self._backend.max_model_len

    async def start(self, job: Job) -> TokenStream:
        return await self._usage.start(self._backend, job)


class _MeteredStream(OffersBatches):
    def __init__(self, stream: TokenStream, meter: _Meter, prompt_tokens: int) -> None:
        self._stream = stream
        self._meter = meter
        self._uncounted_prompt = prompt_tokens
        self._refund = prompt_tokens
        """A prompt is free if the service fails it, but not if its client leaves meanwhile."""
        self._closed = False
        meter.active_requests += 1

    @property
    def served(self) -> Served:
        return self._stream.served

    async def __aiter__(self) -> AsyncIterator[list[Token]]:
        self._refund = 0
        try:
            async for batch in self._stream:
                self._count(batch)
                yield batch
        except ApiError:
            self._refund = self._uncounted_prompt
            raise

    def offer_batches(self, take: Callable[[list[Token]], bool]) -> None:
        def take_and_count(batch: list[Token]) -> bool:
            if is_taken := take(batch):
                self._count(batch)
            return is_taken

        if isinstance(self._stream, OffersBatches):
            self._stream.offer_batches(take_and_count)

    def stop(self, choice: int) -> None:
        self._stream.stop(choice)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._meter.active_requests -= 1
            self._meter.limits.tokens.give_back(self._refund)
        self._stream.close()

    def _count(self, batch: list[Token]) -> None:
        meter = self._meter
        meter.output_tokens += len(batch)
        if (bucket := meter.limits.tokens).limit:
            bucket.refill(monotonic())
            bucket.used += len(batch)
        if self._uncounted_prompt:
            meter.prompt_tokens += self._uncounted_prompt
            meter.cached_tokens += self.served.cached_tokens
            self._uncounted_prompt = 0
