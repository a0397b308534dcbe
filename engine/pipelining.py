"""How a node with several stages cuts its work into steps, so that every stage has one.

A step passes through the stages in turn, and as many steps as there are stages make a *round*.
Streams take turns in a round's steps, and a long prompt is cut into chunks that follow each other.
"""

from collections.abc import Iterable, Sequence
from math import sqrt

from engine.request import Request, State
from protocol.step_cost import StepCost

_LAST_CHUNK = 1.25
"""A prompt's last chunk may be this much longer than the others, to save a step."""
_FEWEST_TOKENS = 16


def count_streams(active: Iterable[Request]) -> int:
    """Those whose answer has begun, or is about to."""
    running = (each for each in active if each.state is State.RUNNING)
    return sum(each.started or each.target - each.planned == 1 for each in running)


def chunk_tokens(cost: StepCost, stages: int, prompts: Sequence[Request], most: int) -> int:
    """How many tokens of prompts a step should take, up to `most`.

    In k chunks, work of W seconds ends after (k + stages - 1) * (step + W / k) / stages. More
    chunks fill the pipeline sooner, but each reads the weights. That is least at the k below.
    """
    whole = sum(_seconds_from(cost, each, each.cached_tokens) for each in prompts)
    chunk = whole / max(1, round(sqrt((stages - 1) * whole / cost.step)))
    if sum(_seconds_from(cost, each, each.planned) for each in prompts) <= _LAST_CHUNK * chunk:
        return most
    tokens = cost.tokens_within(chunk, prompts[0].planned, most)
    return min(most, max(tokens, _FEWEST_TOKENS, len(prompts)))


def _seconds_from(cost: StepCost, prompt: Request, start: int) -> float:
    return cost.of_row(start, prompt.target - start)
