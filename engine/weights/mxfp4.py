"""`mxfp4`, as gpt-oss stores its experts: e2m1 weights, with a power of two for every 32 inputs.

{gate_up,down}_proj_blocks    U8 [experts, outputs, groups, 16], two codes in a byte
{gate_up,down}_proj_scales    U8 [experts, outputs, groups], in e8m0
"""

from functools import partial

import torch

from engine.kernels.weights import Scheme
from engine.weights.format import Format, Storage, Unpacked, unpack
from engine.weights.stored import Module

_SCHEME = Scheme("fp4", 32, torch.uint8)


class Mxfp4(Format, kw_only=True):
    MARKS = ("weight_blocks",)

    def group(self) -> int | None:
        return _SCHEME.group

    def check(self, module: Module) -> Storage:
        outputs, groups = module.shape[0], _SCHEME.groups(module.shape[1])
        module.check("weight_blocks", ("U8",), (outputs, groups, 16))
        module.check("weight_scales", ("U8", "F8_E8M0"), (outputs, groups))
        return Storage(_SCHEME)

    def open(self, module: Module, storage: Storage) -> Unpacked:
        codes = partial(unpack, module.read("weight_blocks").flatten(1), 4)
        return Unpacked(codes, module.read("weight_scales"))
