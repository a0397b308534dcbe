"""A request whose prefix is on its way to the node for another request."""

import pytest

from engine.schedule import schedule_of
from engine.step_timer import StepTimer
from engine.watchdog import Watchdog
from protocol.jobs import Precedence, Targets
from tests.support.scheduling import UNIT_COST, Rig, answer

PREFIX = list(range(100, 140))


def loading(rig, prompt=(*PREFIX, 1, 1)):
    request = rig.add(prompt)
    rig.promise(rig.look_ups[0])
    return request


@pytest.mark.parametrize("sources", [[], ["peer"]])
def test_it_takes_the_prefix_from_that_load_and_gets_only_the_rest_for_itself(sources):
    rig = Rig(sources=["peer"], chunk=128)
    loading(rig)
    rig.sources = sources
    second = rig.add([*PREFIX, 2, 2, 2], length=3)
    assert rig.step() is None and not rig.look_ups
    rig.deliver(rig.loads[0])
    rig.step()
    assert second.reused == [("local", 0, 40)]
    assert [(load.start, load.end) for load in rig.look_ups] == [(40, 42)] * len(sources)
    for load in list(rig.look_ups):
        rig.promise(load, load.start)
    rig.run()
    assert rig.output(second) == answer(rig.prompts[second], 3)


@pytest.mark.parametrize(("blocks", "kept"), [(None, 0), (0, 0), (3, 12)])
def test_after_a_load_that_was_cancelled_or_fell_short_all_ask_their_own_sources(blocks, kept):
    rig = Rig(sources=["peer"])
    first = loading(rig)
    others = [rig.add([*PREFIX, last]) for last in (2, 3)]
    if blocks is None:
        rig.scheduler.end(first)
    else:
        rig.deliver(rig.loads[0], blocks)
    rig.plan()
    assert [(load.request, load.start) for load in rig.look_ups] == [(r, kept) for r in others]


def test_one_that_ends_while_it_waits_leaves_nothing_behind():
    rig = Rig(sources=["peer"])
    loading(rig)
    rig.scheduler.end(rig.add([*PREFIX, 2]))
    rig.deliver(rig.loads[0])
    rig.run()
    assert not (rig.look_ups or rig.scheduler.active or rig.cache.pool.in_use)


NOT_WORTH_IT = {
    "the load is mostly of other tokens": ({}, [*PREFIX, *[1] * 20], {}),
    "they share few blocks": ({}, PREFIX[:14], {}),
    "its prompt is mostly its own": ({}, PREFIX, {"prompt": [*PREFIX, *[2] * 20]}),
    "it is an export": ({}, PREFIX, {"export": True}),
    "it scores its prompt": ({}, PREFIX, {"scores_prompt": True}),
    "its KV lies ready": ({}, PREFIX, {"may_await": False}),
    "it is due earlier": ({}, PREFIX, {"targets": Targets(100, 10)}),
    "it is favoured": ({}, PREFIX, {"precedence": Precedence(favoured=True)}),
    "the load lacks its window": ({"windows": (None, 8)}, [*PREFIX, *[1] * 8], {}),
    "it has a recurrent state": ({"state_blocks": 1}, PREFIX, {}),
}


@pytest.mark.parametrize(("node", "first", "second"), NOT_WORTH_IT.values(), ids=NOT_WORTH_IT)
def test_it_does_not_wait_where_that_would_not_pay(node, first, second):
    rig = Rig(sources=["peer"], **node)
    loading(rig, first)
    assert rig.add(**{"prompt": [*PREFIX, 2]} | second).awaited is None


def test_only_the_rest_of_its_prompt_is_reported_as_work_to_do():
    rig = Rig(sources=["peer"])
    loading(rig)
    rig.sources = []
    second = rig.add([*PREFIX, *[2] * 9])
    schedule = schedule_of(rig.scheduler, StepTimer(UNIT_COST), [second], rig.now)
    assert schedule.on_time + schedule.late == 9


def test_it_does_not_hide_a_gridlock_between_nodes():
    rig = Rig(sources=["peer"], seqs=2)
    loading(rig)
    assert rig.add([*PREFIX, 2]).awaited
    rig.add([3] * 20, export=True)
    watchdog = Watchdog(rig.scheduler, stall_timeout=5)
    watchdog.tick(10, leases=0)
    assert watchdog.gridlocked_seconds == 10
