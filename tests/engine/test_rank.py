"""Whole ranks, as a node starts them, but on threads of the test's own process."""

import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from engine.checkpoint import Checkpoint
from engine.plan import Row, StepPlan
from engine.ranks.rank import Rank, RankSetup
from engine.rendezvous import Rendezvous
from engine.settings import EngineSettings
from engine.sizing import MemoryPlan
from tests.support.checkpoints import tiny_model


def start_ranks(size, rendezvous):
    folder = str(tiny_model())
    checkpoint, settings = Checkpoint.open(folder), EngineSettings(tensor_parallel_size=size)
    setup = RankSetup(
        folder=folder,
        base_folder=folder,
        layout=checkpoint.layout(16),
        topology=checkpoint.topology(settings),
        max_model_len=16,
        memory=MemoryPlan(2, 1),
        gpus=[],
        threads=1,
        rendezvous=Rendezvous(str(rendezvous)),
        address="127.0.0.1",
    )
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda index: Rank(settings, setup, index), range(size)))


def greedy(logits, drafted):
    tokens, sampler = logits.argmax(-1), threading.current_thread()

    def read():
        assert threading.current_thread() is sampler  # the CPU needs no second thread
        return tokens.tolist(), logits.tolist()

    return SimpleNamespace(tokens=tokens, read=read)


@pytest.mark.parametrize("size", [1, 2])
def test_a_step_can_name_the_samples_of_one_that_has_not_ended(tmp_path, size):
    first, *others = start_ranks(size, tmp_path / "meet")

    def run(start, *rows):
        tables = [[array("i", [block]).tobytes()] for block in range(len(rows))]
        plan = StepPlan([Row(row, start, t, 1) for row, t in zip(rows, tables, strict=True)])
        for other in others:
            other.run(plan, None)
        return first.run(plan, greedy)

    prompts, ahead = run(0, [3, 4, 5], [9, 8, 7]), run(3, [-2], [-1])
    (one, two), _ = prompts.result(60)
    assert one != two
    assert ahead.result(60) == run(3, [two], [one]).result(60)
