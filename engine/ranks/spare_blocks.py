"""What a split prompt keeps in spare blocks of a rank's paged cache: parcels and hidden states.

On a GPU these copies are only enqueued.
"""

import torch
from torch import Tensor

from engine.parcels import Parcel
from engine.streams import upload


def pack(cache: Tensor, parcels: list[Parcel]) -> None:
    """The cache is [blocks, heads, layers, planes, block_size, row]."""
    for parcel in parcels:
        layer, count = cache[:, :, parcel.slot], len(parcel.contents)
        packed = cache[parcel.ref.block].transpose(0, 1)  # [layers, heads, ...]
        packed[:count] = layer.index_select(0, upload(parcel.contents, torch.int64, cache.device))
        # Zero the rest, so that another request's KV never leaves with the parcel.
        packed[count - 1, :, :, parcel.last_tokens :].zero_()
        packed[count:].zero_()


def unpack(cache: Tensor, parcels: list[Parcel]) -> None:
    for parcel in parcels:
        blocks = upload(parcel.contents, torch.int64, cache.device)
        # torch refuses to copy within one tensor's memory, hence the clone.
        packed = cache[parcel.ref.block].transpose(0, 1)[: len(blocks)].clone()
        cache[:, :, parcel.slot].index_copy_(0, blocks, packed)


class HiddenStates:
    """Rows of fp32 [tokens, width], whose bytes run on from each of some blocks to the next."""

    def __init__(self, data: Tensor, blocks: list[int], rows: range, width: int) -> None:
        """`data` is the cache as bytes."""
        flat = data.flatten(1)
        size, start, stop = flat.shape[1], rows.start * width * 4, rows.stop * width * 4
        self._width = width
        self._pieces = [
            flat[blocks[index], max(0, start - index * size) : stop - index * size]
            for index in range(start // size, -(-stop // size))
        ]

    def read(self) -> Tensor:
        return torch.cat(self._pieces).view(torch.float32).view(-1, self._width)

    def write(self, hidden: Tensor) -> None:
        sizes = [len(piece) for piece in self._pieces]
        parts = torch.split(hidden.view(torch.uint8).flatten(), sizes)
        for piece, part in zip(self._pieces, parts, strict=True):
            piece.copy_(part)
