from importlib.util import find_spec

import numpy as np
import pytest

from kv_cache.checksum import Unit, checksums, reference_checksum
from kv_cache.keys import BlockRef
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share
from tests.support.scheduling import layout_of

LAYOUT = layout_of([None] * 3, block_size=4, width=8)


def unit(tokens=4, key=b"k" * 16, group=0, head=0, layout=LAYOUT):
    data = (np.arange(layout.unit_bytes) ** 2 % 251).astype(np.uint8)
    return Unit(BlockRef(key, group, 0, tokens, 0), head, data)


def total(one):
    return checksums(LAYOUT, [one])[0]


def test_the_checksum_is_the_one_that_stored_entries_carry():
    assert total(unit()) == 2665703273687081231


@pytest.mark.parametrize("width", [8, 64, 6, 10])
@pytest.mark.parametrize("tokens", [1, 3, 4])
def test_the_native_checksum_is_the_documented_one(tokens, width):
    assert find_spec("kv_cache._checksum")
    layout = layout_of([None] * 3, width=width)
    one = unit(tokens, layout=layout)
    assert checksums(layout, [one]) == [reference_checksum(layout, one)]


def test_every_flipped_bit_and_a_swap_of_words_is_noticed():
    changed = [unit() for _ in range(LAYOUT.unit_bytes * 8 + 1)]
    for bit, one in enumerate(changed[:-1]):
        one.data[bit // 8] ^= 1 << bit % 8
    words = changed[-1].data.view(np.uint64)
    words[[0, 1]] = words[[1, 0]]
    assert total(unit()) not in checksums(LAYOUT, changed)


def test_the_same_bytes_do_not_pass_under_another_name():
    units = [unit(), unit(key=b"x" * 16), unit(group=1), unit(head=1)]
    assert len(set(checksums(LAYOUT, units))) == 4


def test_a_partial_block_is_summed_over_its_tokens_and_leaves_without_the_rest():
    memory = BlockMemory(Share(LAYOUT, range(1)), 1)
    one = unit(tokens=3)
    memory.data[0, 0] = one.data
    assert memory.seal([one.ref]) == [total(one)]
    rows = memory.data.reshape(-1, 4, LAYOUT.row_bytes)
    assert rows[:, :3].any() and not rows[:, 3:].any()


def test_a_copy_is_what_gets_summed():
    source = unit()
    copy = source._replace(data=np.zeros_like(source.data), copy_from=source.data)
    assert total(copy) == total(source)
    assert (copy.data == source.data).all()


def test_without_the_native_library_numpy_copies_and_sums_alike(monkeypatch):
    source = unit()
    expected = total(source)
    monkeypatch.setattr("kv_cache.checksum._native", lambda: None)
    copy = source._replace(data=np.zeros_like(source.data), copy_from=source.data)
    assert total(copy) == expected
    assert (copy.data == source.data).all()
