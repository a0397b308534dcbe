"""Loads a rank's drafter, and finds what it costs."""

import time
from collections.abc import Callable

import torch

from engine.checkpoint import Checkpoint
from engine.draft_checkpoint import DraftModelCheckpoint, HeadCheckpoint
from engine.errors import StartupError
from engine.kernels.interface import Kernels
from engine.plan import trial_plan
from engine.ranks.draft_head import DraftHead
from engine.ranks.draft_model import DraftModel
from engine.ranks.drafter import RankDrafter
from engine.ranks.runner import Runner
from engine.speculation.config import SpeculativeConfig
from engine.streams import Stream

_TRIALS = 4


def load_drafter(
    config: SpeculativeConfig,
    folders: tuple[str, str] | None,
    checkpoint: Checkpoint,
    served: Runner,
    kernels: Kernels,
) -> RankDrafter:
    """`folders` are a draft model's, as the node has resolved them. A head has none."""
    if folders:
        own = Checkpoint.open(folders[0], base_folder=folders[1])
        return DraftModel(DraftModelCheckpoint(checkpoint, own, config), served, kernels)
    try:
        return DraftHead(HeadCheckpoint(checkpoint), served, kernels)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The multi-token head does not fit beside the weights on {served.device}. "
            "Raise --tensor-parallel-size."
        ) from error


def draft_share(drafter: RankDrafter, served: Runner, stream: Stream) -> float:
    """The time of one pass of the drafter, as a share of a step of the model. All ranks call it."""

    def timed(work: Callable[[], object]) -> float:
        began = time.monotonic()
        work()
        stream.finish()
        return time.monotonic() - began

    plan = trial_plan(served.layout, 1)
    # They take turns, since each drives the other's weights out of the processor's caches.
    trials = [(timed(lambda: served.run(plan)), timed(drafter.trial_pass)) for _ in range(_TRIALS)]
    steps, passes = zip(*trials, strict=True)
    return float(min(passes) / min(steps))
