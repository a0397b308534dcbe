from kv_cache.keys import BlockRef
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share
from kv_cache.tiers.entry import Flaw, entries_of
from kv_cache.tiers.settings import TierSettings
from kv_cache.tiers.tier_set import TierSet
from tests.support.scheduling import layout_of


def test_a_damaged_copy_that_is_deleted_during_a_look_up_is_not_promised(tmp_path, monkeypatch):
    memory, refs = BlockMemory(Share(layout_of(), range(1)), 1), [BlockRef(b"k" * 16, 0, 0, 4, 0)]
    tiers = TierSet(TierSettings(disk_cache=tmp_path), memory)
    assert tiers.store_confirmed(refs, 1.0).result() is None
    assert tiers.look_up("disk", refs).result() == [True]
    disk, bans = tiers._tiers["disk"], tiers._readers["disk"]._bans
    bans.add(entries_of(refs, memory.heads)[0].name, Flaw.CORRUPT)
    contains = disk.contains

    def answer_then_delete(names):
        answers = list(contains(names))
        bans.remove_damaged(names, disk)
        return answers

    monkeypatch.setattr(disk, "contains", answer_then_delete)
    assert tiers.look_up("disk", refs).result() == [False]
    tiers.close()
