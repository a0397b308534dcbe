"""Favoured requests and priorities in a node's scheduler."""

import pytest

from engine.request import State
from protocol.jobs import Precedence, Targets
from tests.engine.test_pacer import GAP, PacedRig
from tests.support.scheduling import Rig

FAVOURED = Precedence("light", favoured=True)


@pytest.mark.parametrize("room", [{"seqs": 2, "blocks": 400}, {"seqs": 8, "blocks": 12}])
def test_a_favoured_request_takes_the_place_of_the_newest_which_goes_on_unchanged(room):
    def flood(rig):
        requests = [rig.add([first] * 16, length=6) for first in (3, 4, 5)]
        for _ in range(3):
            rig.step()
        return requests

    undisturbed, rig = Rig(chunk=64, **room), Rig(chunk=64, **room)
    expected, requests = flood(undisturbed), flood(rig)
    light = rig.add([6] * 16, length=2, precedence=FAVOURED)
    assert rig.step().requests == [requests[0], light]
    assert requests[1].state is State.WAITING
    undisturbed.run()
    rig.run()
    assert list(map(rig.output, requests)) == list(map(undisturbed.output, expected))


def test_streams_pause_so_that_a_favoured_one_meets_both_targets():
    rig = PacedRig()
    streams = [rig.ask(2, length=200) for _ in range(9)]
    for _ in range(10):
        rig.step()
    light = rig.add([1] * 30, 20, targets=Targets(100, GAP), precedence=FAVOURED)
    while light.state is not State.ENDED:
        rig.step()
    assert rig.on_time(light) and max(rig.gaps(light)) <= GAP
    assert max(rig.gaps(streams[0])) <= GAP < max(rig.gaps(streams[6]))


def test_prompts_leave_a_margin_beside_a_favoured_stream_unless_a_favoured_one_would_be_late():
    def longest_gap(of_stream, of_prompt, ttft):
        rig = PacedRig()
        stream = rig.add([1] * 2, 10, targets=Targets(100, GAP), precedence=of_stream)
        rig.step()
        rig.add([2] * 100, 1, targets=Targets(ttft, GAP), precedence=of_prompt)
        while stream.state is not State.ENDED:
            rig.step()
        return max(rig.gaps(stream))

    plain = Precedence("other")
    full = longest_gap(plain, plain, 1000)
    assert longest_gap(FAVOURED, plain, 140) < 0.8 * full
    assert longest_gap(FAVOURED, FAVOURED, 1000) < 0.8 * full
    assert longest_gap(FAVOURED, FAVOURED, 140) == full


def test_priority_counts_only_within_a_tenant():
    rig = Rig(seqs=1)
    asked = [("a", 0), ("a", 5), ("b", 9), ("a", -1), ("b", 7)]
    for first, each in enumerate(asked, 3):
        rig.add([first] * 4, precedence=Precedence(*each))
    order = []
    while step := rig.step():
        order += [(r.precedence.tenant, r.precedence.priority) for r in step.requests]
    assert order[:2] == [("a", 0), ("a", -1)]
    assert order.index(("b", 7)) < order.index(("b", 9))
