"""Drafts from the request's own text: what followed its last tokens where they stood before.

Every token that the choice writes shows whether the look-up would have guessed it. So acceptance
is measured, for each length of match, even while nothing is drafted.
"""

from bisect import bisect_right
from functools import cached_property

from engine.speculation.config import MOST_DRAFTS
from engine.speculation.drafter import Acceptance, Draft, Drafter, run_chances
from engine.speculation.ngrams import SIZES, PromptIndex, Table, hashes_before

_PRIORS = {1: 0.12, 2: 0.3, 3: 0.45, 4: 0.6, 6: 0.7, 8: 0.78, 12: 0.85, 20: 0.92, 32: 0.96}
"""How often a match of at least this length goes on, before the choice has shown its own rates."""
_LENGTHS = list(_PRIORS)
_LONGEST = _LENGTHS[-1]
_KINDS = [bisect_right(_LENGTHS, length) - 1 for length in range(_LONGEST + 1)]
_EDIT_TOKENS = 12
"""After an edit, a copy is expected to resume within this many tokens of where it broke off."""
_CATCH_UP_TOKENS = 2 * MOST_DRAFTS
"""The most tokens that one call reads, however long a resumed answer is."""


class LookUp(Drafter):
    name = "ngram"

    def __init__(
        self, prompt: PromptIndex, max_tokens: int, most: int, shortest: int, longest: int | None
    ) -> None:
        """A match counts from `shortest` tokens on, and as no longer than `longest`."""
        self._prompt = prompt
        self._max_tokens = max_tokens
        self._most = most
        self._longest = min(longest or _LONGEST, _LONGEST)
        self._shortest = min(shortest, self._longest)
        self._calls = 0
        self._read = prompt.length
        """The match is that of the tokens before this position."""
        self._source = self._length = 0
        """The `length` tokens before `source` equal the last ones."""
        self._broke_at = self._broke_from = -_EDIT_TOKENS
        """Where the last long match ended, in the answer and in its source."""

    @cached_property
    def _answer(self) -> Table:
        return Table(self._max_tokens, most_bits=16)

    @cached_property
    def _acceptances(self) -> list[Acceptance]:
        return [Acceptance(prior, weight=6, memory=48) for prior in _PRIORS.values()]

    def propose(self, tokens: list[int], most: int, least_chance: float) -> Draft | None:
        self._calls += 1
        prompt = self._prompt.advance(self._calls)
        for end in range(self._read + 1, min(len(tokens), self._read + _CATCH_UP_TOKENS) + 1):
            self._follow(tokens, end, prompt)
        length = self._length
        if self._read < len(tokens) or length < self._shortest:
            return None
        if self._acceptance(length).rate < least_chance:
            return None
        lengths = range(length, length + min(most, self._most))
        chances = run_chances((self._acceptance(each).rate for each in lengths), least_chance)
        period = tokens[self._source : self._source + len(chances)]
        # A match may run into its own continuation, where the text repeats itself.
        return Draft((period * len(chances))[: len(chances)], chances)

    def _acceptance(self, length: int) -> Acceptance:
        return self._acceptances[_KINDS[min(length, self._longest)]]

    def _follow(self, tokens: list[int], end: int, prompt: Table) -> None:
        """Take in the token before `end`."""
        self._read = end
        if self._length:
            came_true = tokens[self._source] == tokens[end - 1]
            self._acceptance(self._length).add(came_true)
            if came_true:
                self._source, self._length = self._source + 1, self._length + 1
            else:
                if self._length >= SIZES[-1]:
                    self._broke_at, self._broke_from = end, self._source
                self._length = 0
        hashes = hashes_before(tokens, end)
        if self._length < SIZES[-1]:
            if end - self._broke_at < _EDIT_TOKENS:
                self._resume(tokens, end)
            for size, value in zip(SIZES, hashes, strict=False):
                if size > self._length:
                    for table in (self._answer, prompt):
                        if source := table.find(value):
                            self._consider(tokens, end, source)
                    if size > max(1, self._length):  # Then no longer run is there either.
                        break
        self._answer.add(hashes, end)

    def _resume(self, tokens: list[int], end: int) -> None:
        """Of matches that are equally long, one where the copy broke off is the likeliest."""
        last = tokens[end - 1]
        for source in range(self._broke_from + 1, min(end, self._broke_from + _EDIT_TOKENS)):
            if tokens[source - 1] == last:
                self._consider(tokens, end, source)

    def _consider(self, tokens: list[int], end: int, source: int) -> None:
        length, most = 0, min(source, _LONGEST)
        while length < most and tokens[source - 1 - length] == tokens[end - 1 - length]:
            length += 1
        if length > self._length:
            self._source, self._length = source, length
