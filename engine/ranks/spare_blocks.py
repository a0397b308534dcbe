"""What a split prompt keeps in spare blocks of a rank's paged cache: parcels and hidden states.

With several homes, only that of the prompt keeps them. On a GPU these copies are only enqueued.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.parallel import Parallel
from engine.parcels import Parcel
from engine.streams import upload
from kv_cache.homes import Home


def pack(cache: Tensor, parcels: list[Parcel], home: Home) -> None:
    """The cache is [blocks, heads, layers, planes, block_size, row]."""
    for parcel, packed, blocks in _located(cache, parcels, home):
        layer, count = cache[:, :, parcel.slot], len(parcel.contents)
        packed[:count] = layer.index_select(0, blocks)
        # Zero the rest, so that another request's KV never leaves with the parcel.
        packed[count - 1, :, :, parcel.last_tokens :].zero_()
        packed[count:].zero_()


def unpack(cache: Tensor, parcels: list[Parcel], home: Home) -> None:
    for parcel, packed, blocks in _located(cache, parcels, home):
        # torch refuses to copy within one tensor's memory, hence the clone.
        cache[:, :, parcel.slot].index_copy_(0, blocks, packed[: len(blocks)].clone())


def _located(
    cache: Tensor, parcels: list[Parcel], home: Home
) -> Iterator[tuple[Parcel, Tensor, Tensor]]:
    """This home's parcels, each with its block as [layers, heads, ...] and its contents' places."""
    for parcel in parcels:
        if home.holds(parcel.ref.block):
            blocks = upload(list(map(home.place, parcel.contents)), torch.int64, cache.device)
            yield parcel, cache[home.place(parcel.ref.block)].transpose(0, 1), blocks


class HiddenStates:
    """Rows of fp32 [tokens, width], whose bytes run on from each of some blocks to the next."""

    def __init__(
        self, data: Tensor, blocks: list[int], rows: range, width: int, parallel: Parallel
    ) -> None:
        """`data` is the cache as bytes."""
        flat, home = data.flatten(1), parallel.home
        self._parallel, self._are_here = parallel, home.holds(blocks[0])
        size, start, stop = flat.shape[1], rows.start * width * 4, rows.stop * width * 4
        self._width = width
        self._pieces = [
            flat[home.place(blocks[index]), max(0, start - index * size) : stop - index * size]
            for index in range(start // size, -(-stop // size))
        ]

    def read(self) -> Tensor:
        """Every rank must call it, since all need the states for their experts."""
        hidden = torch.cat(self._pieces).view(torch.float32).view(-1, self._width)
        if self._parallel.home.homes == 1:
            return hidden
        return self._parallel.sum(hidden if self._are_here else hidden.zero_())

    def write(self, hidden: Tensor) -> None:
        if not self._are_here:
            return
        sizes = [len(piece) for piece in self._pieces]
        parts = torch.split(hidden.view(torch.uint8).flatten(), sizes)
        for piece, part in zip(self._pieces, parts, strict=True):
            piece.copy_(part)
