import pytest
from msgspec.structs import replace

from protocol import wire
from protocol.errors import Failure
from proxy.dashboard.timeline import timeline_of
from tests.support.scheduled import COST, fleet, new_prompt, report, status

ANSWER = list(range(100, 200))


def racing(crowd=None, other="d1", others_work=None, **settings):
    """A stream on d0 that has 20 tokens, when d0 turns out crowded and another node has joined."""
    rig = fleet("d0", **settings)
    tracked, old = rig.ask(new_prompt(100)), rig.nodes["d0"]
    old.serve()
    old.emit(*ANSWER[:20])
    new = rig.join(other, status(**others_work or {}), follows_targets=True)
    report(rig, "d0", **crowd or {"streams": 30})
    rig.wait(0.25)
    return rig, tracked, old, new


def load_of(node):
    member = node.member
    return member.own_streams, member.arriving, member.forecast.not_started


def test_the_new_node_fetches_the_kv_and_takes_over_with_its_first_new_token():
    rig, tracked, old, new = racing()
    [submit] = new.got(wire.Submit)
    assert submit.job.choices[0].output == ANSWER[:20] and submit.job.targets.catch_up
    assert (submit.handoff.id, submit.handoff.holds) == ("d0", 112)
    old.emit(*ANSWER[20:23])
    new.serve()
    new.emit(*ANSWER[20:22])
    assert rig.node_of(tracked) is old and not old.got(wire.Abort)
    new.emit(*ANSWER[22:25])
    assert rig.node_of(tracked) is new and old.got(wire.Abort)
    old.emit(ANSWER[23])  # It was on its way.
    rig.now += 1
    new.emit(*ANSWER[25:], finish="length")

    assert [token.id for token in tracked.read()] == ANSWER
    account = tracked.served.account
    assert (account.decode_node, account.moves, account.failovers) == ("d1", 1, 0)
    assert load_of(old) == load_of(new) == (0, 0, 0)
    assert rig.metric("moves_total", outcome="moved") == 1
    first, second = timeline_of(tracked, 1, 0.0, rig.now).attempts
    assert (first.end, first.output_tokens, second.output_tokens) == (second.start, 23, 77)
    assert [span.phase for span in second.spans] == ["decode"]


@pytest.mark.parametrize(("prompt", "moves"), [(100, 0), (54, 1)])
def test_a_recurrent_state_moves_only_once_its_stream_has_left_a_snapshot(prompt, moves):
    state = {"state_tokens": 128, "snapshot_stride": 64}
    rig = fleet("d0", info=state)
    rig.ask(new_prompt(prompt))
    rig.nodes["d0"].serve()
    rig.nodes["d0"].emit(*ANSWER[:20])
    new = rig.join("d1", status(), follows_targets=True, **state)
    report(rig, "d0", streams=30)
    rig.wait(0.25)
    assert len(new.got(wire.Submit)) == moves


MISHAPS = {
    "it fails": lambda rig, new: new.say(failed=[(new.job.id, Failure(500, "broken"))]),
    "it differs": lambda rig, new: new.emit(7),
    "it dies": lambda rig, new: (new.die(), rig.wait(0.25)),
    "it is too slow": lambda rig, new: rig.wait(5),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_stream_stays_untouched_if_the_new_node_does_not_take_over(mishap):
    rig, tracked, old, new = racing()
    old.emit(ANSWER[20])
    MISHAPS[mishap](rig, new)
    assert (new.closed or new.got(wire.Abort)) and load_of(new) == (0, 0, 0)
    new.emit(*ANSWER[20:30])
    old.emit(*ANSWER[21:], finish="length")
    assert [token.id for token in tracked.read()] == ANSWER
    assert not tracked.served.account.moves and not tracked.had_incident
    assert rig.metric("moves_total", outcome="stayed") == 1


@pytest.mark.parametrize("end", ["the client leaves", "the answer ends", "the old node dies"])
def test_the_new_node_is_released_at_once_when_the_old_attempt_ends(end):
    rig, tracked, old, new = racing()
    racer = new.job
    if end == "the client leaves":
        rig.dispatcher.release(tracked, rig.now)
    elif end == "the answer ends":
        old.emit(*ANSWER[20:], finish="length")
    else:
        old.die()
    assert new.got(wire.Abort) == [wire.Abort(racer.id)]
    tokens = tracked.output_tokens
    new.emit(ANSWER[20], job=racer)
    assert tracked.output_tokens == tokens


@pytest.mark.parametrize(("streams", "slowdown"), [(10, 2), (1, 10)])
def test_a_node_that_has_slowed_down_counts_as_crowded(streams, slowdown):
    *_, new = racing({"streams": streams, "cost": COST.scaled(slowdown)})
    assert new.got(wire.Submit)


def test_a_node_whose_answers_have_grown_long_counts_as_crowded():
    *_, new = racing({"streams": 4, "context": 20_000, "cost": replace(COST, context=1e-5)})
    assert new.got(wire.Submit)


NO_NEED = {
    "there is room": {"crowd": {"streams": 16}},
    "always": {"disaggregate": "always"},
    "the prefill node has prompts": {"other": "p0", "others_work": {"late": 30.0}},
    "no node can keep the gaps": {"crowd": {"streams": 10}, "itl_target": 10},
}


@pytest.mark.parametrize("how", NO_NEED.values(), ids=NO_NEED)
def test_no_stream_moves_without_need(how):
    *_, new = racing(**how)
    assert not new.sent
