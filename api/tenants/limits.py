"""A tenant's limits on requests and tokens, as token buckets. The time is passed in."""

from math import ceil, inf

from api.tenants.tenant import Tenant
from protocol.errors import ApiError, Failure

_UNITS = ("requests", "tokens")
HEADERS = [f"x-ratelimit-{of}-{unit}" for unit in _UNITS for of in ("limit", "remaining", "reset")]


class Bucket:
    """It holds a minute's worth, and refills evenly. Output can overdraw it."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.limit: int | None = None
        self.used = 0.0
        self._refilled = 0.0

    def refill(self, now: float) -> None:
        refund = (now - self._refilled) * self.limit / 60 if self.limit else self.used
        self.used, self._refilled = max(0.0, self.used - refund), now

    def give_back(self, amount: int) -> None:
        self.used = max(0.0, self.used - amount)

    def require(self, amount: int, now: float) -> None:
        """Raise a 429 unless it holds this much."""
        self.refill(now)
        if self.limit is None or self.used + amount <= self.limit:
            return
        limit = f"Your limit is {self.limit} {self.unit} a minute ({self.unit}_per_minute)"
        if amount > self.limit:
            wait, message = inf, f"{limit}, and this request alone has {amount}. Shorten it."
        else:
            wait = (self.used + amount - self.limit) * 60 / self.limit
            message = f"{limit}. Try again in {ceil(wait)} s."
        raise ApiError(Failure(429, message, "rate_limit_exceeded", retry_after=wait))

    def headers(self, now: float) -> dict[str, str]:
        if self.limit is None:
            return {}
        self.refill(now)
        return {
            f"x-ratelimit-limit-{self.unit}": str(self.limit),
            f"x-ratelimit-remaining-{self.unit}": str(max(0, int(self.limit - self.used))),
            f"x-ratelimit-reset-{self.unit}": _duration(self.used * 60 / self.limit),
        }


class Limits:
    def __init__(self) -> None:
        self.requests, self.tokens = map(Bucket, _UNITS)

    def follow(self, tenant: Tenant, now: float) -> None:
        """Take the tenant's limits, which may have changed. What it has used still counts."""
        self.requests.refill(now)
        self.tokens.refill(now)
        self.requests.limit = tenant.requests_per_minute
        self.tokens.limit = tenant.tokens_per_minute

    def headers(self, now: float) -> dict[str, str]:
        return self.requests.headers(now) | self.tokens.headers(now)


def _duration(seconds: float) -> str:
    """As OpenAI writes it: 20ms, 1.5s or 6m0s."""
    milliseconds = ceil(seconds * 1000)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    return f"{f'{minutes}m' if minutes else ''}{milliseconds / 1000:g}s"
