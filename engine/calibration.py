"""Times a few steps as a node starts, so that its first requests are already sized and routed well.

The steps also warm the node up. They write in blocks that nobody holds yet.
"""

import time

from engine.plan import trial_plan
from engine.ranks.group import Ranks
from engine.step_timer import first_guess
from kv_cache.layout import KVLayout
from protocol.step_cost import StepCost


async def calibrate(
    ranks: Ranks, layout: KVLayout, most_tokens: int, weight_bytes: int
) -> StepCost:
    async def timed(tokens: int) -> float:
        plan, began = trial_plan(layout, tokens), time.monotonic()
        await ranks.run(plan, None)
        return time.monotonic() - began

    step = min([await timed(1) for _ in range(3)])
    # A short row hides behind the reading of the weights, so it would show nothing.
    tokens, seconds = 1, step
    while seconds < 3 * step and tokens < most_tokens:
        tokens = min(most_tokens, max(16, 2 * tokens))
        if (seconds := await timed(tokens)) >= 3 * step:  # It may have had to compile a kernel.
            seconds = min(seconds, await timed(tokens))
    return first_guess(layout, step, max(seconds - step, step / 4) / tokens, weight_bytes)
