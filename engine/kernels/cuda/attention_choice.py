"""Gives each of a batch's rows to a kernel of paged attention: ours, or a rival that has won."""

from torch import Tensor

from engine.kernels.cuda.attention import attend_rows
from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.kv_rows import read_context
from engine.kernels.cuda.launch import padded
from engine.kernels.cuda.tiles import SCRATCH_BYTES, Choice, Op, Rival, Shape, Tile, Tuning
from engine.kernels.interface import Attention


def attend(
    queries: Tensor,
    width: int,
    chosen: Tensor | None,
    layer: Attention,
    batch: DeviceBatch,
    tuning: Tuning,
) -> Tensor:
    """bf16 `[tokens, heads * (latent or width)]`. The batch's own KV must be in the cache."""
    queries = queries.view(len(queries), -1, width)
    (tokens, heads, _), (_, kv_heads, _, _, block, _) = queries.shape, batch.cache.shape
    top_k = 0 if chosen is None else chosen.shape[1]
    out = queries.new_empty(tokens, heads, layer.latent or width)
    sizes = _describe(heads, kv_heads, width, block, top_k, layer, batch.fp8)
    constants = layer, heads, width, top_k, batch.cache.shape, batch.cache.dtype

    def default(op: Op) -> Tile:
        return tuning.attention(width, heads // kv_heads, decode=op == "decode" or top_k > 0)

    def choose(op: Op, count: int) -> Choice:
        return tuning.choose(Shape(op, sizes, padded(count)), default(op), *constants)

    def run_ours(op: Op, choice: Choice, rows: range, longest: int) -> None:
        tile = choice if isinstance(choice, Tile) else default(op)
        attend_rows(out, queries, chosen, layer, batch, rows, longest, op == "decode", tile, tuning)

    if top_k:  # Its rows are tokens, which can stand for records only if all are singles.
        op: Op = "decode" if batch.longest == 1 else "prompt"
        run_ours(op, choose(op, tokens), range(tokens), 1)
        return out.flatten(1)
    if batch.singles:
        if isinstance(choice := choose("decode", batch.singles), Rival):
            choice.run(out, queries, layer, batch)
        else:
            run_ours("decode", choice, range(batch.singles), 1)
    rest = batch
    if batch.longest > tuning.long_row:
        choice = choose("prompt", batch.longest)
        if isinstance(choice, Rival) and _copies_fit(batch):
            _attend_long_rows(choice, out, queries, layer, batch, tuning.long_row)
            rest = batch.short_rows(tuning.long_row)
    if rest.longest > 1:
        rows = range(rest.singles, len(rest.records))
        run_ours("prompt", choose("prompt", rest.longest), rows, rest.longest)
    return out.flatten(1)


def _attend_long_rows(
    rival: Rival, out: Tensor, queries: Tensor, layer: Attention, batch: DeviceBatch, limit: int
) -> None:
    for row in batch.long_rows(limit, layer.group):
        context = read_context(batch, row.table, layer.slot, range(row.end))
        out[row.tokens] = rival.run(queries[row.tokens], *context.unbind(2), layer.scale)
        del context  # before the next row's is copied


def _copies_fit(batch: DeviceBatch) -> bool:
    """A rival reads a prompt's context from a copy, so the longest contexts stay with us."""
    _, kv_heads, _, planes, _, _ = batch.cache.shape
    longest = int(batch.rows[batch.rows[:, 2] > 1, 1:].sum(1).max())
    return longest * kv_heads * planes * batch.row_bytes <= SCRATCH_BYTES


def _describe(
    heads: int, kv_heads: int, width: int, block: int, top_k: int, layer: Attention, fp8: bool
) -> str:
    text = f"{heads}/{kv_heads}x{width} block={block} context={len(layer.rope.cos)}"
    for name, size in ("latent", layer.latent), ("window", layer.window), ("top_k", top_k):
        if size:
            text += f" {name}={size}"
    return text + " sinks" * (layer.sinks is not None) + " fp8" * fp8
