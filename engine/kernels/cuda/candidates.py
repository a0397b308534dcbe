"""The tiles that the tuner tries for a shape, the most promising first.

None of them changes what fixes the order of a sum: a matrix's parts, the spans of a context, or how
many keys a turn of the softmax takes.
"""

from itertools import product

from engine.kernels.cuda.launch import ceil_div, padded
from engine.kernels.cuda.tiles import MOST_DEPTH, Tile, Tuning, accumulators, parts
from engine.kernels.interface import Matrix

_MOST_SUMS = 128 * 256
"""The fp32 sums that fit the registers of eight warps, beside what else a matmul keeps there."""


def matmul_tiles(tuning: Tuning, rows: int, matrix: Matrix, busy: int) -> list[Tile]:
    """For `busy` matrices of a stack, each with so many rows."""
    sides = 1 if matrix.activation is None else 2
    most_sums = _MOST_SUMS if matrix.scheme is None else _MOST_SUMS // 2  # codes need registers too
    tallest = min(padded(rows, 16), 128)
    costs: dict[Tile, float] = {}
    for height, columns in product({tallest, min(tallest, 64)}, (16, 32, 64, 128, 256)):
        sums, loaded = height * columns * accumulators(matrix), height + columns * sides
        if sums > most_sums or columns > padded(matrix.outputs, 16):
            continue
        depth = MOST_DEPTH if loaded <= 64 else 128 if loaded <= 160 else 64
        depth = min(depth, padded(matrix.columns, 32))
        stages = max(2, min(4, tuning.shared_bytes // (2 * depth * loaded)))
        programs = busy * ceil_div(rows, height) * ceil_div(matrix.outputs, columns)
        splits = parts(matrix) if programs < tuning.processors else 1
        tile = Tile(height, columns, 8 if sums >= 128 * 128 else 4, stages, depth, splits > 1)
        # What the busiest processor has to load.
        costs[tile] = ceil_div(programs * splits, tuning.processors) * loaded / splits
    best, *others = sorted(costs, key=lambda tile: (costs[tile], tile))[:4]
    return [best, *others, best._replace(stages=max(2, best.stages - 1))]


def attention_tiles(default: Tile, pairs: int, value: int) -> list[Tile]:
    """For rows with so many (token, head) pairs for each KV head, and values of this width."""
    tallest = min(padded(pairs, 16), 128, max(16, _MOST_SUMS // 2 // padded(value)))
    tiles = [default._replace(rows=tallest)]
    if value <= 256:  # A warp for each 16 rows adds up a row alone, whatever the tile's height is.
        heights = tallest, min(tallest, 64)
        tiles[:0] = [default._replace(rows=rows, warps=max(2, rows // 16)) for rows in heights]
    return [*tiles, *(each._replace(stages=n) for each in (tiles[0], default) for n in (3, 4, 2))]
