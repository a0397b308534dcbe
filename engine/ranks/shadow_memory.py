"""One rank's shadows, and their way into and out of bundles. On a GPU the copies are only enqueued.

A bundle's bytes are `[the drafter's KV heads, shadows, unit_bytes]`. They are cut into an equal
share for each of the model's KV heads, which fills that head's units of the bundle's blocks in
order. The rest is zeros. So nothing in a bundle depends on the parallel size.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.draft_plan import Bundle, DraftPlan
from engine.ranks.home_copies import copy_across
from engine.ranks.runner import Runner
from engine.streams import take_rows, upload
from kv_cache.shadows import ShadowLayout


class ShadowMemory:
    def __init__(self, layout: ShadowLayout, data: Tensor, served: Runner) -> None:
        """`data` is uint8 `[blocks, this rank's KV heads of the drafter, unit_bytes]`."""
        self._layout = layout
        self._served = served
        self._home = served.parallel.home
        # [blocks, heads, layers * planes, block_size, row_bytes]
        self._data = data.view(*data.shape[:2], -1, layout.kv.block_size, layout.kv.row_bytes)
        self._has_all_heads = data.shape[1] == layout.kv.kv_heads

    def prepare(self, plan: DraftPlan) -> None:
        """Do all of a plan that comes before its rows."""
        data, home = self._data, self._home
        for bundle in plan.bundles:
            if home.holds(bundle.blocks[0]):
                self._unpack(bundle)
        for source, target in copy_across(data, plan.copies, self._served.parallel):
            data[target].copy_(data[source])
        blanks = [(block, first) for block, first in plan.blanks if home.holds(block)]
        if whole := [block for block, first in blanks if not first]:
            data.index_fill_(0, self._index(whole), 0)
        for block, first in blanks:
            if first:
                data[home.place(block), :, :, first:].zero_()

    def pack(self, bundle: Bundle) -> None:
        """It needs no other rank, so any thread may call it."""
        if not self._home.holds(bundle.blocks[0]):
            return
        served, model = self._served, self._served.layout
        shadows = self._data.index_select(0, self._index(bundle.blocks))
        for shadow, entries in zip(shadows, bundle.entries, strict=True):
            if entries < model.block_size:  # The rest may be another request's.
                shadow[:, :, entries:].zero_()
        shares, size = shadows.transpose(0, 1).flatten(1), self._layout.share(model, len(shadows))
        if self._has_all_heads:
            heads = model.heads_of(served.parallel.rank, served.parallel.ranks)
            flat = pad(shares.flatten(), (0, model.kv_heads * size - shares.numel()))
            shares = flat.view(model.kv_heads, size)[heads.start : heads.stop]
        units = pad(shares, (0, len(bundle.carriers) * model.unit_bytes - size))
        units = units.reshape(len(shares), -1, model.unit_bytes).transpose(0, 1)
        served.blocks.index_copy_(0, self._index(bundle.carriers), units)

    def _unpack(self, bundle: Bundle) -> None:
        """All ranks of the bundle's home must call it together."""
        served, model, count = self._served, self._served.layout, len(bundle.blocks)
        served.share([served.blocks[self._home.place(block)] for block in bundle.carriers])
        units = served.blocks.index_select(0, self._index(bundle.carriers))
        shares = units.transpose(0, 1).flatten(1)[:, : self._layout.share(model, count)]
        if self._has_all_heads and len(shares) < model.kv_heads:
            replicas = len(model.replicas_of(0, served.parallel.ranks))
            shares = torch.cat(served.parallel.gather_all(shares)[::replicas])
        heads, *unit = self._data.shape[1:]
        flat = shares.flatten()[: count * self._data[0].numel()]
        shadows = flat.view(heads, count, *unit).transpose(0, 1)
        wanted = [at for at, entries in enumerate(bundle.entries) if entries]
        blocks = self._index([bundle.blocks[at] for at in wanted])
        self._data.index_copy_(0, blocks, take_rows(shadows, wanted))

    def _index(self, blocks: list[int]) -> Tensor:
        return upload(list(map(self._home.place, blocks)), torch.int64, self._data.device)
