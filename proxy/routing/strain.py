"""Notices that prompts keep queueing on the prefill nodes."""

BUSY_JOBS = 3
"""One long prompt with a job or two behind it is no sustained load."""
MEMORY = 5
"""In first-token targets."""


class Strain:
    """A fleet is strained while the last few jobs that found a busy prefill node are all recent."""

    def __init__(self, first_token: float) -> None:
        self._seconds = MEMORY * first_token
        self._busy_at: dict[str, float] = {}

    def note_busy(self, job: str, now: float) -> None:
        """A job that waits is routed many times, but counts once."""
        self._busy_at.pop(job, None)
        self._busy_at[job] = now
        if len(self._busy_at) > BUSY_JOBS:
            del self._busy_at[next(iter(self._busy_at))]

    def holds(self, now: float) -> bool:
        return sum(now - at < self._seconds for at in self._busy_at.values()) == BUSY_JOBS
