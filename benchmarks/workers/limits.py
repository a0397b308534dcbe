"""A worker process that measures the machine's limits, and counts what each shape needs of it."""

import json
import sys

from benchmarks.needs import needs
from engine.checkpoint import Checkpoint
from engine.kernels.probes import peak_arithmetic, read_bandwidth
from engine.kernels.select import resolve_kernels


def main(model: str, threads: str) -> None:
    config = Checkpoint.open(model).config
    if config.latent or config.experts or any(config.windows):
        sys.exit("Limits are counted only for dense models with full attention: use --no-limits.")
    for line in sys.stdin:
        operations, read = needs(config, *json.loads(line))
        answer = {
            "operations": operations,
            "read": read,
            "kernels": resolve_kernels("auto"),
            "flops": peak_arithmetic("auto", int(threads)),
            "bandwidth": read_bandwidth(int(threads)),
        }
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
