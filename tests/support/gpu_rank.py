"""One rank of a tiny model on its own GPU: a prompt, then a step from a graph."""

import json
import subprocess
import sys
from pathlib import Path

import torch

from engine.parallel import Parallel
from engine.rendezvous import Rendezvous
from tests.support.devices import TINY, Rig


def logits_over_two_gpus(folder):
    command = [sys.executable, "-m", __name__, str(folder)]
    runs = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2]) for rank in "01"]
    try:
        assert [run.wait(90) for run in runs] == [0, 0]
    finally:
        for run in runs:
            run.kill()
    return torch.tensor(json.loads((folder / "0.json").read_text()))


def main(folder, rank):
    device = torch.device("cuda", rank)
    parallel = Parallel.join(rank, 2, Rendezvous(f"{folder}/meet"), 60, device)
    rig = Rig(TINY["llama"], device, seqs=2, parallel=parallel)
    rig.run(rig.row(0, [3, 255, 200]))
    (folder / f"{rank}.json").write_text(json.dumps(rig.run(rig.row(0, [9], 3)).tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
