import io

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout, LayerGroup
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share
from kv_cache.tiers import valkey
from kv_cache.tiers.disk import DiskTier
from kv_cache.tiers.entry import entries_of, entry_bytes, pack, unpack
from kv_cache.tiers.settings import HEADER_BYTES, TierSettings
from tests.support.fuzzing import BYTE_SPLICES, Splices, examples, splices

LAYOUT = KVLayout(
    block_size=4, kv_heads=2, planes=2, width=4, groups=(LayerGroup((0,)),), config="", weights=""
)
SIZE = entry_bytes(LAYOUT)
REFS = [BlockRef(b"a" * 16, 0, 0, 4, 0), BlockRef(b"b" * 16, 0, 1, 3, 1)]  # the second is partial
ENTRIES = entries_of(REFS, range(2))


def stored():
    memory = BlockMemory(Share(LAYOUT, range(2)), 3)
    memory.data[:2] = np.random.default_rng(0).integers(1, 256, memory.data[:2].shape)
    slots = np.zeros((len(ENTRIES), SIZE), np.uint8)
    pack(memory, ENTRIES, list(slots))
    return [slot.tobytes() for slot in slots]


STORED = stored()


def meaning(data, entry):
    """All of an entry but the rows beyond its tokens, which nothing reads."""
    rows = np.frombuffer(data[HEADER_BYTES:], np.uint8).reshape(2, 4, -1)
    return data[:HEADER_BYTES], rows[:, : entry.ref.tokens].tobytes()


def check(copies):
    memory = BlockMemory(Share(LAYOUT, range(2)), 3)
    arrays = [None if data is None else np.frombuffer(data, np.uint8) for data in copies]
    flaws = unpack(memory, ENTRIES, arrays)
    for entry, data, good, flaw in zip(ENTRIES, copies, STORED, flaws, strict=True):
        is_whole = len(data or b"") == SIZE and meaning(data, entry) == meaning(good, entry)
        assert (flaw is None) == is_whole
        if is_whole:
            loaded = memory.data[entry.ref.block].reshape(2, -1)[entry.head].tobytes()
            assert meaning(good[:HEADER_BYTES] + loaded, entry) == meaning(good, entry)
    assert not memory.data[2].any()


def swapped(data, one, other):
    """Two 8-byte words change places, which a plain sum would not notice."""
    words = [data[at : at + 8] for at in range(0, SIZE, 8)]
    words[one], words[other] = words[other], words[one]
    return b"".join(words)


def copies_of(good):
    word, other = st.integers(0, SIZE // 8 - 1), st.sampled_from(STORED)
    return st.one_of(
        st.sampled_from([good, None]),
        BYTE_SPLICES.map(lambda damage: damage(good)),
        st.builds(swapped, st.just(good), word, word),
        st.builds(lambda at, rest: good[:at] + rest[at:], st.integers(0, SIZE), other),  # torn
        st.binary(max_size=2 * SIZE),
    )


@examples(200)
@given(st.tuples(*map(copies_of, STORED)))
def test_of_a_batch_exactly_the_undamaged_entries_load(copies):
    check(copies)


REPLY = b"*4\r\n" + b"".join(b"$%d\r\n%b\r\n" % (SIZE, data) for data in STORED)
RESP = st.sampled_from([b"$-1\r\n", b"\r\n", b"-", b"9", b"9" * 30, b"-ERR no\r\n", b"*", b"$"])


@examples(200)
@given((BYTE_SPLICES | splices(RESP)).map(lambda damage: damage(REPLY)) | st.binary())
def test_a_damaged_reply_from_valkey_is_a_lost_connection_or_loads_nothing_wrong(data):
    scratch = np.zeros((len(ENTRIES), SIZE + 64), np.uint8)
    try:
        values = valkey.read_values(io.BufferedReader(io.BytesIO(data)), scratch)
    except ConnectionError:
        assert data != REPLY
    else:
        check([None if value is None else value.tobytes() for value in values])


@examples(40)
@given(BYTE_SPLICES)
@example(Splices([(0, 0, 133), (8, 0, 133)]))  # the same bits of the count and of its check
def test_a_damaged_ledger_neither_empties_the_disk_tier_nor_overfills_it(tmp_path_factory, damage):
    folder = tmp_path_factory.getbasetemp() / "fuzzed-ledger"
    ledger = folder / "kvrelay-v1" / "ledger"
    ledger.unlink(missing_ok=True)
    tier = DiskTier(TierSettings(disk_cache=folder, disk_cache_size=3 * SIZE), SIZE)
    tier.clear()
    names, data = [entry.name for entry in ENTRIES], np.zeros(SIZE, np.uint8)
    tier.write(dict.fromkeys(names[:2], data), 1)
    ledger.write_bytes(damage(ledger.read_bytes()))
    tier.write(dict.fromkeys(names[2:], data), 2)
    assert tier.usage() == (3, 3 * SIZE)
