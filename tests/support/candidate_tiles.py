"""`python -m tests.support.candidate_tiles ARCH [MODEL...]` compiles the tuner's other tiles.

It prints a line per kernel, as `ahead_of_time` does, and takes minutes. A tile that does not fit a
GPU only wastes a trial, so the tests leave this out.
"""

import sys

from benchmarks.gpu.shapes import QWEN3_MOE, random_checkpoint
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import Rival, Tuning
from engine.kernels.cuda.trials import contests
from engine.parallel import Parallel
from engine.ranks.runner import Runner
from tests.support import ahead_of_time
from tests.support.ahead_of_time import META, SHARED_BYTES, compile_instead_of_launching

MODELS = ahead_of_time.MODELS | {"Qwen3-30B-A3B": QWEN3_MOE | {"num_hidden_layers": 1}}
STEPS = (4096, 4096), (1, 1), (256, 1)


def main(arch, models):
    compile_instead_of_launching(arch, lambda: model)
    runners = {}
    for model in models:
        checkpoint, kernels = random_checkpoint(MODELS[model], META), TritonKernels(META)
        kernels.tuning = Tuning(model == "invariant", shared_bytes=SHARED_BYTES[arch])
        runners[model] = Runner(checkpoint, checkpoint.layout(16), kernels, Parallel.single(), 4096)
    for _ in range(9):  # the defaults, and then each shape's next tile, as in the tuner's rounds
        for model in models:
            for step in STEPS:
                runners[model].rehearse(*step)
            _take_next_tiles(runners[model].kernels)


def _take_next_tiles(kernels):
    chosen = kernels.tuning.chosen
    for shape, (default, *others), _ in contests(kernels):
        tiles = [default, *(each for each in others if not isinstance(each, Rival))]
        chosen[shape] = tiles[(tiles.index(chosen.get(shape, default)) + 1) % len(tiles)]


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or list(MODELS))
