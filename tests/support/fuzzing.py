"""Settings and mutations for the tests in tests/fuzz.

With FUZZ_SCALE=N each test tries N times as many inputs, and new ones in every run.
"""

import math
import os
from typing import NamedTuple

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SCALE = int(os.environ.get("FUZZ_SCALE") or 1)


def examples(count):
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        print_blob=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class Splices(NamedTuple):
    """Edits of bytes or of a text, as (where, how much goes, what comes or a mask to flip by)."""

    edits: list

    def __call__(self, data):
        for place, length, new in self.edits:
            at = place % (len(data) + 1)
            if isinstance(new, int):
                data = data[:at] + bytes(byte ^ new for byte in data[at : at + 1]) + data[at + 1 :]
            else:
                data = data[:at] + new + data[at + length :]
        return data


class Graft(NamedTuple):
    """Replaces one part of JSON-like data. The path picks a child at each level."""

    path: list
    value: object

    def __call__(self, tree):
        if not (self.path and tree and isinstance(tree, dict | list)):
            return self.value
        keys = list(tree) if isinstance(tree, dict) else range(len(tree))
        key, copy = keys[self.path[0] % len(keys)], tree.copy()
        copy[key] = Graft(self.path[1:], self.value)(tree[key])
        return copy


def splices(pieces):
    lengths = st.sampled_from([0, 0, 1, 1, 2, 5, 20, 10**6])
    edit = st.tuples(st.integers(0, 2**16), lengths, pieces)
    return st.lists(edit, min_size=1, max_size=3).map(Splices)


def grafts(values):
    return st.builds(Graft, st.lists(st.integers(0, 63), min_size=1, max_size=4), values)


BYTE_SPLICES = splices(st.binary(max_size=8) | st.integers(1, 255))
EDGES = st.sampled_from([-1, 0, 1, 2**31 - 1, 2**31, 2**64 - 1, -1e9, 1e308, math.inf, math.nan])
SCALARS = EDGES | st.integers(0, 600) | st.none() | st.booleans() | st.text(max_size=4)
VALUES = SCALARS | st.lists(SCALARS, max_size=4) | st.dictionaries(st.text(max_size=2), SCALARS)
