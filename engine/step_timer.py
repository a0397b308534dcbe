"""Learns a node's `StepCost` from the steps that it runs.

A step's time is linear in five costs, so a Kalman filter tracks them. It expects them to drift
together, as they do when a neighbour takes the node's cores, and hardly ever apart. So a slow spell
is learned within a few steps, and what was learned about long contexts survives it.

It is plain Python: a step leaves the processor's caches cold, and numpy then takes far longer.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import copysign, sqrt
from operator import mul

from msgspec.structs import replace

from engine.plan import Row
from kv_cache.layout import KVLayout
from protocol.step_cost import StepCost

_NOISE = 0.05
"""The least share by which two like steps are expected to differ."""
_DRIFT_TOGETHER = 0.08
_DRIFT_APART = 0.02
"""The share by which the costs may change in a second of steps."""
_OUTLIER = 3.0
"""In standard deviations. One such step is a hiccup, and two in a row are a change of speed."""
_JITTER_STEPS = 50
_FORGETTING = 0.01
"""The share by which the quickest time per token rises in a second of slower steps."""
_LONG_STEP = 5
"""A step is long if its prompts make it this many times as long as it would be without them."""
_LEAST = 0.002
"""No cost falls below this share of its first guess, so none is ever zero."""


def first_guess(layout: KVLayout, step: float, token: float, weight_bytes: int) -> StepCost:
    """A cost from two times, taking attention to be to the KV what matmuls are to the weights."""
    groups = layout.groups
    kv_share = len(groups) * layout.kv_heads * layout.unit_bytes / layout.block_size / weight_bytes
    return StepCost(
        step=step,
        stream=token,
        token=token,
        context=step * kv_share,
        pair=4 * token * kv_share,  # Several query heads share each KV head.
        jitter=_NOISE * step,
        windows=tuple((group.window, 1 / len(groups)) for group in groups if group.window),
    )


class StepTimer:
    def __init__(self, guess: StepCost, draft_share: float = 0.0) -> None:
        """`draft_share` is a pass of the ranks' drafter, as a share of a step of the model."""
        self._draft_share = draft_share
        self.spent_on_prompts = 0.0
        self.spent_on_streams = 0.0
        # The guess comes from a step of which the weights took a third at most.
        self.cost = replace(guess, quickest=1.5 * guess.token)
        costs = [guess.step, guess.stream, guess.token, guess.context, guess.pair]
        self._costs = self._guess = costs
        self._covariance = [[a * b / 4 for b in costs] for a in costs]
        for place, row in enumerate(self._covariance):
            row[place] *= 2
        self._last_outlier = 0.0

    def expected_seconds(self, rows: Iterable[Row]) -> float:
        cost, passes = self.cost, 0
        seconds = cost.step
        for row in rows:
            seconds += cost.of_row(row.start, len(row.tokens) - row.drafts)
            if row.drafts:
                seconds += row.drafts * cost.of_draft(row.start)
                passes = max(passes, row.drafts if row.draw else 0)
        return seconds + passes * self._draft_share * cost.step

    def add(self, rows: Iterable[Row], seconds: float, drafted: Mapping[int, int] = {}) -> None:
        """`drafted` has, by row, how many drafts were made. Each has logits, as a stream has."""
        cost, streams, tokens, passes = self.cost, 0, 0, 0
        stream_context = prompt_context = pairs = drafts = draft_context = 0.0
        for index, row in enumerate(rows):
            count, again = len(row.tokens) - row.drafts, 0
            if not count:  # The last range of a split prompt may be empty.
                continue
            if not row.is_prompt:
                streams, again = streams + 1, count - 1
                stream_context += cost.seen(row.start)
            else:
                tokens += count
                prompt_context += cost.seen(row.start + count)
                pairs += count * cost.seen(row.start + count / 2)
            drafts += again  # They cost what they did as drafts.
            draft_context += again * cost.seen(row.start)
            if row.drafts:
                drafts += drafted[index] * (1 + self._draft_share if row.draw else 1)
                draft_context += drafted[index] * cost.seen(row.start)
                passes = max(passes, drafted[index] if row.draw else 0)
        if not (streams or tokens) or seconds <= 0:
            return
        # Drafts are not counted as load, since they give way to it.
        self.spent_on_streams += streams * cost.stream + stream_context * cost.context
        self.spent_on_prompts += tokens * cost.token + pairs * cost.pair
        if cost.drafts_read_kv:
            stream_context += draft_context
        else:
            pairs += draft_context
        steps, with_logits = 1 + passes * self._draft_share, streams + drafts
        terms = [steps, with_logits, tokens, stream_context + prompt_context, pairs]
        expected, jitter = _dot(terms, self._costs), cost.jitter
        if expected > _LONG_STEP * (steps * cost.step + with_logits * cost.stream):
            # Its arithmetic hides the reading of weights and KV, so it says nothing of that.
            self._learn([0, 0, tokens, 0, pairs], expected, seconds)
            _, _, token, _, pair = self._costs
            self._costs = [cost.step, cost.stream, token, cost.context, pair]
        else:
            self._learn(terms, expected, seconds)
            if streams:
                # Only the steps that overran count, and they are half of all.
                overrun = min(max(0.0, seconds - expected), _OUTLIER * jitter + _NOISE * expected)
                jitter = sqrt(jitter**2 + (2 * overrun**2 - jitter**2) / _JITTER_STEPS)
        step, stream, token, context, pair = self._costs
        attention = (stream_context + prompt_context) * context + pairs * pair
        each = max(step, seconds - attention) / (with_logits + tokens)
        quickest = min(each, cost.quickest * (1 + _FORGETTING * seconds))
        learned = replace(cost, step=step, stream=stream, token=token, context=context, pair=pair)
        self.cost = replace(learned, jitter=jitter, quickest=quickest)

    def _learn(self, terms: Sequence[float], expected: float, seconds: float) -> None:
        error, noise = seconds - expected, max(_NOISE * expected, self.cost.jitter) ** 2
        self._add_outer(_DRIFT_TOGETHER**2 * min(expected, 1.0), self._costs)
        for place, row in enumerate(self._covariance):
            # A cost that no step shows gets less certain, but only up to its own size.
            if row[place] < (size := max(self._costs[place], self._guess[place] / 4) ** 2):
                row[place] += _DRIFT_APART**2 * min(expected, 1.0) * size
        spread = [_dot(row, terms) for row in self._covariance]
        limit = _OUTLIER * sqrt(_dot(terms, spread) + noise)
        outlier = error if abs(error) > limit else 0.0
        believed = copysign(limit / _OUTLIER, error) if outlier else error
        if outlier * self._last_outlier > 0:
            believed = min(outlier, self._last_outlier, key=abs)
            self._add_outer(min(1.0, (believed / expected) ** 2), self._costs)
            spread = [_dot(row, terms) for row in self._covariance]
        self._last_outlier = outlier

        variance = _dot(terms, spread) + noise
        self._add_outer(-1 / variance, spread)
        self._costs = [
            max(cost + each / variance * believed, cost / 4, guess * _LEAST)
            for cost, each, guess in zip(self._costs, spread, self._guess, strict=True)
        ]

    def _add_outer(self, factor: float, vector: list[float]) -> None:
        for row, a in zip(self._covariance, vector, strict=True):
            for place, b in enumerate(vector):
                row[place] += factor * (a * b)


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    total: float = sum(map(mul, a, b))
    return total
