"""When the next step is planned, while one is running.

The later that is, the more requests that arrive meanwhile still get into it.
"""

_PLAN_AFTER = 0.8
"""A share of the running step's expected time. The rest allows for an estimate that is too long."""
_LAUNCH_SECONDS = 0.05
"""A GPU's step is planned this much earlier, since its kernels take time to launch."""
_SHORT_STEP = 0.025
"""In a step this short, a timer would cost the streams 1%."""


def planning_delay(expected: float, on_gpu: bool, has_every_request: bool) -> float:
    """The seconds into a running step of this `expected` time at which the next one is planned.

    A request that is not in the running step may be about to finish loading.
    """
    if expected < _SHORT_STEP and has_every_request:
        return 0.0
    return max(0.0, _PLAN_AFTER * expected - (_LAUNCH_SECONDS if on_gpu else 0.0))
