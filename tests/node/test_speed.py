import pytest

from node.speed import PrefillRate
from tests.support.scheduling import Rig


@pytest.mark.parametrize(
    ("pace", "seconds", "change"), [(None, 1, -1), (30, 1, 0), (30, 0.001, 1), (8, 0.001, 0)]
)
def test_a_paced_step_can_only_raise_the_prefill_rate(pace, seconds, change):
    rig, rate = Rig(chunk=64), PrefillRate(64)
    rate.add(1000, 1)
    rig.add([1, 2, 3], length=9, pace=pace)
    rig.step()
    rig.add(list(range(70)))
    step = rig.step()
    rate.add_step(step, sum(len(row.tokens) for row in step.plan.rows), seconds)
    assert (rate.per_second > 1000) - (rate.per_second < 1000) == change
