"""`awq` in its GEMM layout: int4 groups with zero points, packed along the outputs.

qweight    I32 [inputs, outputs / 8]. A word holds the outputs 0, 2, 4, 6, 1, 3, 5, 7.
qzeros     I32 [groups, outputs / 8], packed alike. With `zero_point: false`, each is 8.
scales     [groups, outputs]
"""

from functools import partial

import torch
from torch import Tensor

from engine.kernels.weights import Scheme
from engine.weights.format import Format, Storage, Unpacked, checked_group, count_of, unpack
from engine.weights.stored import DTYPES, FLOATS, Module


class Awq(Format, kw_only=True):
    MARKS = ("qweight",)
    ONLY = {
        "bits": (4,),
        "w_bit": (4,),
        "pack_dtype": ("int32",),
        "version": ("gemm", "GEMM"),
        "format": ("gemm", "GEMM"),
        "checkpoint_format": ("gemm", "GEMM"),
    }

    group_size: int = 128

    def __post_init__(self) -> None:
        self.group()

    def group(self) -> int | None:
        return checked_group("group_size", self.group_size)

    def check(self, module: Module) -> Storage:
        outputs, inputs = module.shape
        groups, words = count_of(inputs, self.group()), count_of(outputs, 8)
        module.check("qweight", ("I32",), (inputs, words))
        module.check("qzeros", ("I32",), (groups, words))
        scales = module.check("scales", FLOATS, (groups, outputs))
        return Storage(Scheme("int4", self.group(), DTYPES[scales.dtype], zeros=True))

    def open(self, module: Module, storage: Storage) -> Unpacked:
        scales = module.read("scales").T
        zeros = _unpack(module.read("qzeros"), *map(range, scales.shape))
        return Unpacked(partial(_unpack, module.read("qweight")), scales, zeros)


def _unpack(words: Tensor, outputs: range, inputs: range) -> Tensor:
    first = outputs.start // 8 * 8
    codes = unpack(words, 4, inputs, range(first, count_of(outputs.stop, 8) * 8))
    in_order = torch.unflatten(codes, 1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)
    return in_order[outputs.start - first : outputs.stop - first : outputs.step]
