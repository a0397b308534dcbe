"""Where a search puts the goodput, when passes and failures mix near the limit."""

import pytest

from planner.trials import without_luck


async def goodput(outcomes, found):
    async def passes(rung):
        return outcomes[rung] == "+"

    return await without_luck(passes, found, 3, 0, len(outcomes) - 1)


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        pytest.param("+++++-----", 4, id="a clean edge"),
        pytest.param("++++-+-+-+-----", 5, id="mixed"),
        pytest.param("+++++--+-----", 4, id="one lucky trial"),
        pytest.param("++++-++-----", 5, id="one unlucky trial"),
        pytest.param("--+---", 2, id="only one passes"),
        pytest.param("++++", 3, id="all pass"),
    ],
)
async def test_the_result_has_passed_and_is_not_moved_by_luck(outcomes, expected):
    last_pass = outcomes.rindex("+")
    assert await goodput(outcomes, last_pass) == expected


@pytest.mark.parametrize("found", [3, 5, 7, 9])
async def test_every_edge_of_one_mixed_stretch_gives_the_same_result(found):
    assert await goodput("++++-+-+-+-----", found) == 5
