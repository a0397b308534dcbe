"""`allowed_token_ids` and `bad_words`. They keep no state, so they hold on any node."""

import numpy as np

from engine.sampling.draws import Floats
from protocol.jobs import Sampling


def restrict(scores: Floats, sampling: Sampling, output: list[int]) -> None:
    """Give minus infinity to each token that may not follow `output`."""
    if allowed := sampling.allowed_token_ids:
        kept = scores[allowed]
        scores.fill(-np.inf)
        scores[allowed] = kept
    completing = [word[-1] for word in sampling.bad_words if _lacks_only_its_end(word, output)]
    scores[completing] = -np.inf


def _lacks_only_its_end(word: list[int], output: list[int]) -> bool:
    if len(word) == 1:
        return True
    # The first comparison rules out nearly every word, without a copy.
    return bool(output) and word[-2] == output[-1] and word[:-1] == output[1 - len(word) :]
