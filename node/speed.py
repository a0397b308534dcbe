"""A speed as measured lately, for the proxy's routing."""

from engine.scheduler import Step


class Rate:
    """Amount over time. Long samples weigh more than short ones, and old ones fade."""

    _KEEP = 0.9

    def __init__(self) -> None:
        self._amount = 0.0
        self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self._amount = self._amount * self._KEEP + amount
        self._seconds = self._seconds * self._KEEP + seconds

    @property
    def per_second(self) -> float | None:
        return self._amount / self._seconds if self._amount and self._seconds else None


class PrefillRate(Rate):
    """Prompt tokens a second, from the steps that are a fair measure of them."""

    def __init__(self, max_num_batched_tokens: int) -> None:
        super().__init__()
        # A step with fewer prompt tokens measures memory bandwidth, not the speed of a prefill.
        self._fair_chunk = max(1, min(24, max_num_batched_tokens // 2))

    def add_step(self, step: Step, tokens: int, seconds: float) -> None:
        if tokens - len(step.requests) < self._fair_chunk:
            return
        # Half of a paced step is overhead, and a lower rate would tighten the pace again.
        if not step.paced or tokens > seconds * (self.per_second or 0.0):
            self.add(tokens, seconds)
