"""A real node that is told its speed, so that a busy machine changes none of the proxy's routes.

`python -m tests.support.steady_node` takes the place of the word `kvrelay`.
"""

from engine.step_timer import StepTimer
from kvrelay.cli import main
from node import startup
from protocol.step_cost import StepCost


async def told(*_):
    return StepCost(step=0.001, stream=0.0001, token=0.0001)


if __name__ == "__main__":
    startup.calibrate = told
    StepTimer.add = lambda *_: None
    main()
