"""Which drafters a choice gets. A new drafter is one line in `Methods.open`."""

from collections.abc import Callable

from engine.speculation.config import MOST_DRAFTS, SpeculativeConfig
from engine.speculation.drafter import Acceptance, Drafter, Drafting
from engine.speculation.forced import Forced
from engine.speculation.lookup import LookUp
from engine.speculation.ngrams import PromptIndex
from engine.speculation.on_ranks import PRIOR, OnRanks
from kv_cache.manager import Sequence
from protocol.jobs import Sampling

NAMES = (LookUp.name, Forced.name, OnRanks.name)
_MOST_FROM_RANKS = 8


class Methods:
    def __init__(self, config: SpeculativeConfig | None) -> None:
        self._config = config or SpeculativeConfig()
        self._accepted_from_ranks = Acceptance(PRIOR, weight=64, memory=1024)

    def open(
        self,
        sequence: Sequence,
        prompt: PromptIndex,
        sampling: Sampling,
        choice: int,
        forced: Callable[[], list[int]],
    ) -> Drafting:
        config, on_ranks = self._config, self._config.runs_on_ranks
        most = (None if on_ranks else config.num_speculative_tokens) or MOST_DRAFTS
        matches = config.prompt_lookup_min, config.prompt_lookup_max
        drafters: list[Drafter] = [LookUp(prompt, sampling.max_tokens, most, *matches)]
        if sampling.grammar:
            drafters.append(Forced(forced))
        if on_ranks:
            most = config.num_speculative_tokens or _MOST_FROM_RANKS
            drafters.append(
                OnRanks(sampling, choice, prompt.length, most, self._accepted_from_ranks)
            )
        # Drafts begin after the first token here, and never stand for the answer's last.
        lengths = range(len(sequence.tokens) + 1, prompt.length + sampling.max_tokens - 1)
        return Drafting(sequence, drafters, lengths)
