"""The proxy's picture of the caches: guessed, expected and reported."""

import random
from contextlib import ExitStack

import msgspec
import pytest

from kv_cache.holdings import PIECE, Holdings
from kv_cache.keys import is_mark
from kv_cache.manager import CacheManager
from kv_cache.tiers.entry import entry_bytes
from kv_cache.tiers.settings import TierSettings
from protocol import wire
from proxy.routing.prefixes import extended, marks_of
from tests.support.dispatch import Rig
from tests.support.scheduling import layout_of


def fleet(*names, **settings):
    rig = Rig(**settings)
    for name in names:
        rig.join(name)
    return rig


def text(seed, length):
    return random.Random(seed).choices(range(50_000), k=length)


# Nodes that report nothing.


@pytest.mark.parametrize("shared", [15, 16, 1000, 5000, 150_000])
def test_a_shared_prefix_is_found_to_within_a_few_percent(shared):
    rig = fleet("d0")
    rig.ask(text(0, shared) + text(1, 500))
    prefixes, prompt = rig.dispatcher.router.prefixes, text(0, shared) + text(2, 500)
    held = prefixes.held(marks_of(prompt, None)).get(rig.nodes["d0"].member, 0)
    assert shared - max(15, shared / 16) <= held <= shared
    assert not prefixes.held(marks_of(prompt, "salt"))


def test_marks_can_be_extended_by_an_answer():
    prompt, output = text(0, 2999), text(1, 700)
    assert extended(marks_of(prompt, "s"), prompt, output, "s") == marks_of(prompt + output, "s")


def test_the_picture_is_bounded_and_forgets_a_dead_node():
    rig = fleet("p0", "d0", "d1", prefix_entries=300)
    prefixes = rig.dispatcher.router.prefixes
    for seed in range(50):
        rig.finish(rig.ask(text(seed, 500)))
        assert 0 < len(prefixes) <= 300
    for node in rig.nodes.values():
        node.die()
    assert len(prefixes) == 0


def test_the_picture_stays_bounded_and_right_while_nodes_come_and_go():
    rig, rng = Rig(prefix_entries=200), random.Random(0)
    prefixes, marks = rig.dispatcher.router.prefixes, marks_of(text(0, 160), None)
    expected = {}
    for _ in range(300):
        name = f"d{rng.randrange(20)}"
        if old := rig.nodes.get(name):
            expected.pop(old.member)
        member, depth = rig.join(name).member, rng.randint(1, 10)
        prefixes.record(member, marks_of(text(1, 3200), None))
        prefixes.record(member, marks[:depth])
        expected[member] = 16 * depth
        held = prefixes.held(marks)
        assert len(prefixes) <= 200 and held == expected
        assert list(held.values()) == sorted(expected.values(), reverse=True)


def test_a_node_is_not_thought_to_hold_more_than_its_cache():
    rig = Rig()
    member = rig.join("d0", kv_blocks=30).member
    rig.finish(rig.ask(text(0, 320)))
    rig.finish(rig.ask(text(1, 320)))
    assert rig.dispatcher.router.prefixes.held(marks_of(text(0, 320), None)) == {member: 160}


# Nodes that report.


class CachingNode:
    """A real paged cache, whose reports cross the wire to any number of proxies."""

    def __init__(self, name, layout=None, blocks=512):
        self.name, self.layout = name, layout or layout_of(block_size=16)
        self.holdings = Holdings(self.layout, ["host", "disk"])
        self.cache = CacheManager(self.layout, blocks, 10**6, self.holdings)
        self.links, self.due, self.reports = {}, set(), []
        self._feeds = ExitStack()

    def join(self, rig):
        layout = msgspec.json.decode(msgspec.json.encode(self.layout))
        played = rig.join(self.name, layout=layout, reports_holdings=True)
        [watch] = played.got(wire.WatchHoldings)
        feed = self.holdings.feed(watch.most, lambda: self.due.add(played))
        self.links[played] = self._feeds.enter_context(feed)
        return self

    def report(self, rounds=10**6):
        for _ in range(rounds):
            if not self.due:
                return
            due, self.due = self.due, set()
            for played in due:
                data = msgspec.msgpack.encode(wire.Frame(holdings=self.links[played].take()))
                self.reports.append(msgspec.msgpack.decode(data, type=wire.Frame).holdings)
                played.say(holdings=self.reports[-1])

    def compute(self, tokens, salt=None):
        sequence = self.cache.open(tokens, salt)
        self.cache.take_hit(sequence, len(tokens))
        while (done := sequence.computed_tokens) < len(tokens):
            end = min(done + 40, len(tokens))
            assert self.cache.grow(sequence, end)
            self.cache.computed(sequence, end)
        self.cache.free(sequence)

    def hit(self, tokens, salt=None):
        """What a request would reuse. Asking changes nothing."""
        blocks = self.blocks(tokens, salt)
        found = {(r.group, r.depth) for r in blocks if self.has(r)}
        sequence = self.cache.open(tokens, salt)
        return self.cache.longest_hit(sequence, len(tokens), lambda *place: place in found)

    def has(self, ref):
        return self.cache.pool.find(ref.key, ref.group) is not None

    def blocks(self, tokens, salt=None):
        return self.cache.candidates(self.cache.open(tokens, salt), len(tokens))

    def tier_gains(self, tier, tokens):
        for ref in self.blocks(tokens):
            self.holdings.gain(tier, ref.key, ref.group, ref.depth)

    def tier_lacks(self, tier, tokens, first_depth=0):
        for ref in self.blocks(tokens)[first_depth:]:
            self.holdings.miss(tier, ref.key, ref.group, ref.depth)


def picture(rig, tokens, salt=None):
    prefixes = rig.dispatcher.router.prefixes
    held = prefixes.held(marks_of(tokens, salt, prefixes.naming))
    assert list(held.values()) == sorted(held.values(), reverse=True)
    return {node.id: tokens for node, tokens in held.items()}


@pytest.mark.parametrize("windows", [[None], [None, 40, 40], [40]])
@pytest.mark.parametrize("seed", range(3))
def test_every_proxy_sees_the_real_caches_after_random_traffic(seed, windows):
    rng, layout = random.Random(seed), layout_of(windows, block_size=4)
    early, late = Rig(), Rig()
    nodes = [CachingNode(f"d{n}", layout, 300 * len(windows)).join(early) for n in range(3)]
    chats = [(text(0, 50), None), (text(0, 50), "salt")]
    for turn in range(80):
        history, salt = rng.choice(chats)
        tokens = history[: rng.randrange(400)] + text(turn + 1, rng.randrange(1, 200))
        chats.append((tokens, salt))
        rng.choice(nodes).compute(tokens, salt)
        if turn == 60:
            for node in nodes:
                node.join(late)
        rng.choice(nodes).report(rounds=1)
    for node in nodes:
        node.report()
        assert node.cache.pool.evictions

    every_mark = set()
    for tokens, salt in chats:
        real = {}
        for node in nodes:
            marks = [ref for ref in node.blocks(tokens, salt) if is_mark(ref.depth)]
            lacking = {ref.key for ref in marks if not node.has(ref)}
            whole = {ref.key: 4 * (ref.depth + 1) for ref in marks if ref.key not in lacking}
            every_mark |= {(node.name, key) for key in whole}
            real |= {node.name: max(whole.values())} if whole else {}
            if windows == [None]:
                hit = node.hit(tokens, salt)
                assert hit * 15 / 16 <= real.get(node.name, 0) <= hit
        assert picture(early, tokens, salt) == picture(late, tokens, salt) == real
    assert {len(rig.dispatcher.router.prefixes) for rig in (early, late)} == {len(every_mark)}


@pytest.mark.parametrize("window", [200, 20])
def test_a_node_that_was_handed_only_the_last_window_holds_the_prompt(window):
    rig, prompt = Rig(), text(0, 1470)
    node = CachingNode("d0", layout_of([None, window], block_size=16)).join(rig)
    sequence = node.cache.open(prompt, None)
    refs = node.cache.begin_load(sequence, len(prompt))
    node.cache.end_load(sequence, len(prompt), refs, len(refs))
    node.report()
    assert 1400 <= picture(rig, prompt)["d0"] <= len(prompt)
    if window == 200:  # The window has moved on, so a prompt that turns off early gains nothing.
        assert node.hit(prompt[:800]) == 0 and not picture(rig, prompt[:800])


def test_a_chat_finds_its_node_through_a_proxy_that_never_saw_it():
    nodes = [CachingNode(f"d{n}") for n in range(4)]
    for number, node in enumerate(nodes):
        node.compute(text(number, 500))
    rig = Rig()
    for node in nodes:
        node.join(rig).report()
    for number in (2, 0, 3, 1):
        assert rig.node_of(rig.ask(text(number, 600))).id == f"d{number}"


def test_what_was_sent_counts_until_a_report_confirms_it_or_it_expires():
    rig = Rig()
    node = CachingNode("d0").join(rig)
    kept, lost = rig.ask(text(0, 160)), rig.ask(text(1, 160))
    rig.wait(10)
    assert picture(rig, text(0, 160)) == picture(rig, text(1, 160)) == {"d0": 160}
    node.compute(text(0, 100))
    node.report()
    rig.finish(kept)
    rig.dispatcher.release(lost, rig.now)
    rig.wait(2.5)
    assert (picture(rig, text(0, 160)), picture(rig, text(1, 160))) == ({"d0": 96}, {})


def test_a_burst_with_one_new_prefix_goes_to_one_node():
    rig = Rig(disaggregate="always")
    for name in ("p0", "p1", "d0"):
        CachingNode(name).join(rig)
    burst = [rig.ask(text(0, 2000) + text(n + 1, 20)) for n in range(6)]
    assert len({tracked.attempt.prefill for tracked in burst}) == 1


def test_a_node_that_does_not_report_keeps_its_guess_beside_one_that_does():
    rig = Rig()
    node = CachingNode("d0").join(rig)
    old = rig.join("d1", layout=rig.nodes["d0"].member.info.layout)
    rig.nodes["d0"].report(running=100)
    rig.finish(rig.ask(text(0, 160)))
    node.compute(text(0, 80))
    node.report()
    rig.wait(5)
    assert picture(rig, text(0, 160)) == {"d1": 160, "d0": 80}
    assert not old.got(wire.WatchHoldings)


def test_the_host_tier_keeps_what_the_paged_cache_drops():
    rig, prompt = Rig(), text(0, 160)
    node = CachingNode("d0", blocks=10).join(rig)
    node.compute(prompt)
    node.tier_gains("host", prompt[:96])
    node.compute(text(1, 160))
    node.report()
    assert picture(rig, prompt) == {"d0": 96}
    node.tier_lacks("host", prompt)
    node.report()
    assert not picture(rig, prompt)


def test_a_shared_store_serves_its_readers_and_any_of_them_can_find_it_wanting():
    rig, prompt = Rig(), text(0, 320)
    nodes = writer, reader, stranger = [CachingNode(f"d{n}").join(rig) for n in range(3)]

    def seen():
        for node in nodes:
            node.report()
        return picture(rig, prompt)

    for node, folder in zip(nodes, "aab", strict=True):
        node.holdings.share({"disk": folder})
    writer.compute(prompt)
    writer.tier_gains("disk", prompt)
    assert seen() == {"d0": 320, "d1": 280}
    stranger.tier_lacks("disk", prompt)
    reader.tier_lacks("disk", prompt, first_depth=10)
    assert seen() == {"d0": 320, "d1": 140}
    rig.nodes["d0"].die()
    assert seen() == {"d1": 140}
    reader.holdings.share({})
    assert seen() == {} and len(rig.dispatcher.router.prefixes) == 0


def test_a_snapshot_comes_in_pieces_and_only_as_large_as_the_proxy_can_keep():
    node, rig = CachingNode("d0", blocks=3000), Rig(prefix_entries=1500)
    for seed in range(100):
        node.compute(text(seed, 480))
    node.join(rig).report()
    sizes = [len(report[wire.OWN_STORE].held) for report in node.reports]
    assert max(sizes) == PIECE and sum(sizes) == 1500
    assert picture(rig, text(99, 480)) == {"d0": 480} and not picture(rig, text(0, 480))


@pytest.mark.parametrize(
    ("tier", "options"),
    [
        ("disk", {"disk_cache": "kv", "disk_cache_size": "1MiB"}),
        ("remote", {"remote_cache": "valkey://127.0.0.1", "remote_cache_size": "1MiB"}),
    ],
)
def test_a_node_remembers_about_as_many_marks_as_a_shared_tier_has_blocks(tier, options):
    layout = layout_of(block_size=16)
    blocks = 2**20 // (layout.kv_heads * entry_bytes(layout))
    holdings = Holdings(layout, [tier], shared_blocks=TierSettings(**options).shared_blocks(layout))
    holdings.share({tier: "store"})
    keys = [number.to_bytes(16) for number in range(2 * (blocks + PIECE))]
    for key in keys:
        holdings.gain(tier, key, 0, 0)
    known = holdings.latest("store", len(keys))
    assert known[:blocks] == keys[: -blocks - 1 : -1] and len(known) <= blocks + PIECE


def test_a_small_picture_keeps_a_prefix_that_only_another_proxy_uses():
    rig = Rig(prefix_entries=100)
    node = CachingNode("d0").join(rig)
    for seed in range(1, 30):
        node.compute(text(0, 160) + text(seed, 160))
        node.report()
        assert len(rig.dispatcher.router.prefixes) <= 100
    assert picture(rig, text(0, 160)) == {"d0": 160}
