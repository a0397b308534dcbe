"""`fp8`: e4m3 weights with a scale for each block, each output or the whole matrix.

weight              F8_E4M3 [outputs, inputs]
weight_scale_inv    [blocks, groups]. Despite its name, it multiplies. Also `weight_scale`.
"""

from functools import partial
from typing import Annotated

from msgspec import Meta

from engine.kernels.weights import Scheme
from engine.weights.format import Format, Storage, Unpacked, checked_group, count_of, unpack
from engine.weights.stored import DTYPES, Module

_SCALES = ("F32", "BF16", "F16", "F8_E8M0", "U8")  # `scale_fmt: ue8m0` comes in any of them


class Fp8(Format, kw_only=True):
    MARKS = ("weight_scale_inv", "weight_scale")
    ONLY = {"fmt": ("e4m3", "float8_e4m3fn"), "expert_dtype": ("fp8",), "store_dtype": ("fp8",)}

    weight_block_size: tuple[Annotated[int, Meta(gt=0)], int] | None = None
    ignored_layers: list[str] = []

    def __post_init__(self) -> None:
        self.group()

    def left_out(self) -> list[str]:
        return self.modules_to_not_convert + self.ignored_layers

    def group(self) -> int | None:
        blocks = self.weight_block_size
        return checked_group("weight_block_size[1]", blocks[1]) if blocks else None

    def check(self, module: Module) -> Storage:
        (outputs, inputs), group = module.shape, self.group()
        module.check("weight", ("F8_E4M3",), module.shape)
        block: int | None
        if self.weight_block_size:
            block = self.weight_block_size[0]
            shape = (count_of(outputs, block), count_of(inputs, group))
            scales = module.check(_scales(module), _SCALES, shape)
        else:
            per_output = ((outputs, 1), (outputs,))
            scales = module.check(_scales(module), _SCALES, (), (1,), (1, 1), *per_output)
            block = 1 if scales.shape in per_output else None
        return Storage(Scheme("fp8", group, DTYPES[scales.dtype]), block)

    def open(self, module: Module, storage: Storage) -> Unpacked:
        scales = module.read(_scales(module)).view(count_of(module.shape[0], storage.block), -1)
        return Unpacked(partial(unpack, module.read("weight"), 8), scales)


def _scales(module: Module) -> str:
    return "weight_scale" if module.has("weight_scale") else "weight_scale_inv"
