"""The engine's errors."""


class StartupError(Exception):
    """The node cannot start as asked. The message names the cause and, if there is one, the fix."""


class SamplingError(Exception):
    """One request cannot be sampled, such as for a grammar that does not compile."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class LoadFailure(Exception):
    """`cause` is one of a few fixed words, fit for a metric label. The message has the detail."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause
        self.may_land = False
        """The transfer was given up, but it is still under way: bytes cannot be recalled."""
