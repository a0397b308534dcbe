"""Where a text last had the same few tokens, in constant time and bounded memory.

A table maps the hash of a run of tokens to the position after that run. Later runs overwrite
earlier ones and unrelated runs may collide, so the caller checks what it finds.
"""

import numpy as np

SIZES = (1, 2, 4, 8)
"""The lengths of the runs that are indexed."""
_FACTOR = 0x9E3779B1
_WORD = 2**32 - 1
_SLOTS_PER_TOKEN = 8
_TOKENS_AT_ONCE = 4096
"""Indexing this many takes a fraction of a millisecond, during which the event loop waits."""


def hashes_before(tokens: list[int], end: int) -> list[int]:
    """One for each of SIZES that fits, of the run that ends just before `end`."""
    hashes, value = [], 0
    for size, token in enumerate(reversed(tokens[max(0, end - SIZES[-1]) : end]), 1):
        value = (value + token + 1) * _FACTOR & _WORD
        if size in SIZES:
            hashes.append(value)
    return hashes


class Table:
    def __init__(self, tokens: int, most_bits: int) -> None:
        bits = min(most_bits, (_SLOTS_PER_TOKEN * tokens).bit_length())
        self._shift = 32 - bits
        self._slots = np.zeros(1 << bits, np.int32)
        self._view = self._slots.data  # It is much quicker than numpy with single values.

    def find(self, value: int) -> int:
        """0 if there is nothing."""
        return self._view[value >> self._shift]

    def add(self, hashes: list[int], end: int) -> None:
        for value in hashes:
            self._view[value >> self._shift] = end

    def add_all(self, tokens: list[int], ends: range) -> None:
        """Like `add` of `hashes_before`, for each end."""
        first = max(0, ends.start - SIZES[-1])
        text = np.array(tokens[first : ends.stop - 1], np.uint32) + np.uint32(1)
        values: np.ndarray = np.zeros(len(ends), np.uint32)
        positions: np.ndarray = np.arange(ends.start, ends.stop, dtype=np.int32)
        for size in range(1, min(SIZES[-1], len(text)) + 1):
            if size > ends.start:  # The first tokens of the text end no run of this size.
                values, positions = values[1:], positions[1:]
            values = (values + text[positions - size - first]) * np.uint32(_FACTOR)
            if size in SIZES:
                self._slots[values >> self._shift] = positions


class PromptIndex:
    """The table of a prompt, which its choices share. It is filled a little at each step."""

    def __init__(self, prompt: list[int]) -> None:
        self.length = len(prompt)
        self._prompt = prompt
        self._table: Table | None = None
        self._indexed = 1

    def advance(self, steps: int) -> Table:
        """`steps` is how often the calling choice has come here, so that `n` adds no work."""
        if self._table is None:
            self._table = Table(self.length, most_bits=22)
        if self._indexed < min(self.length, steps * _TOKENS_AT_ONCE):
            ends = range(self._indexed, min(self.length, self._indexed + _TOKENS_AT_ONCE))
            self._table.add_all(self._prompt, ends)
            self._indexed = ends.stop
        return self._table
