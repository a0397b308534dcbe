"""`gptq`: int4 or int8 groups, packed along the inputs.

qweight    I32 [inputs * bits / 32, outputs]
qzeros     I32 [groups, outputs * bits / 32]. Before `gptq_v2`, each is stored less one.
scales     [groups, outputs]
g_idx      [inputs]: each input's group. With `desc_act`, a group's inputs are scattered.
"""

import re
from functools import partial

from msgspec import UNSET, Struct, UnsetType, field
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.weights import Scheme
from engine.weights.format import (
    Format,
    Storage,
    Unpacked,
    check_pattern,
    checked_group,
    count_of,
    require,
    unpack,
)
from engine.weights.stored import DTYPES, FLOATS, Module

_VERSIONS = ("gptq", "gptq_v2")
_ONES = {4: 0x11111111, 8: 0x01010101}


class _Override(Struct):
    bits: int | UnsetType = UNSET
    group_size: int | UnsetType = UNSET
    sym: bool | UnsetType = UNSET
    desc_act: bool | UnsetType = UNSET


class _Meta(Struct):
    quantizer: list[str] | str = []
    """The tools that wrote the checkpoint, each as `name:version`."""

    def names_gptqmodel(self) -> bool:
        tools = [self.quantizer] if isinstance(self.quantizer, str) else self.quantizer
        return any(tool.lower().startswith("gptqmodel:") for tool in tools)


class Gptq(Format, kw_only=True):
    MARKS = ("qweight",)
    ONLY = {
        "checkpoint_format": _VERSIONS,
        "format": _VERSIONS,
        "is_marlin_format": (False,),
        "pack_dtype": ("int32",),
        "adapter": (),
        "rotation": (),
    }

    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"
    format: str = "gptq"
    dynamic: dict[str, _Override] = {}
    """The first pattern that matches a module overrides its settings. `-:` leaves it out."""
    meta: _Meta = field(default_factory=_Meta)

    def __post_init__(self) -> None:
        for pattern in self.dynamic:
            check_pattern(_expression(pattern))
        for settings in (_Override(self.bits, self.group_size), *self.dynamic.values()):
            if settings.bits is not UNSET:
                require("bits", settings.bits, (4, 8))
            if settings.group_size is not UNSET:
                checked_group("group_size", settings.group_size)

    def left_out(self) -> list[str]:
        patterns = [f"re:{_expression(key)}" for key in self.dynamic if key.startswith("-:")]
        return self.modules_to_not_convert + patterns

    def group(self) -> int | None:
        return checked_group("group_size", self.group_size)

    def check(self, module: Module) -> Storage:
        (outputs, inputs), own = module.shape, self._override(module)
        bits = own.bits or self.bits
        group = checked_group("group_size", own.group_size or self.group_size)
        symmetric = self.sym if own.sym is UNSET else own.sym
        ordered = (self.desc_act if own.desc_act is UNSET else own.desc_act) and group is not None
        groups, per_word = count_of(inputs, group), 32 // bits
        module.check("qweight", ("I32",), (count_of(inputs, per_word), outputs))
        module.check("qzeros", ("I32",), (groups, count_of(outputs, per_word)))
        scales = module.check("scales", FLOATS, (groups, outputs))
        if ordered or module.has("g_idx"):
            module.check("g_idx", ("I32", "I64"), (inputs,))
        scheme = Scheme("int4" if bits == 4 else "int8", group, DTYPES[scales.dtype], not symmetric)
        return Storage(scheme, group_index="g_idx" if ordered else None)

    def open(self, module: Module, storage: Storage) -> Unpacked:
        scheme, scales = storage.scheme, module.read("scales")
        codes = partial(unpack, module.read("qweight").T, scheme.bits)
        words = module.read("qzeros")
        if scheme.zeros and "gptq_v2" not in (self.checkpoint_format, self.format):
            if not self.meta.names_gptqmodel():
                _refuse_wrapped_zeros(module, words, scheme.bits)
            # GPTQModel subtracts the ones from whole words, so a 0 borrowed from its neighbour.
            words = words + _ONES[scheme.bits]
        zeros = unpack(words, scheme.bits, *map(range, scales.shape))
        unused_index = storage.group_index is None and module.has("g_idx")
        if unused_index and (module.read("g_idx").diff() < 0).any():
            raise StartupError(f"{module.name}.g_idx reorders the inputs, but desc_act is not set")
        if not scheme.zeros:
            # The middle code is the zero point, whichever version wrote it down.
            if ((zeros.int() - 2 ** (scheme.bits - 1) + 1) >> 1).any():
                raise StartupError(f"{module.name}.qzeros is not symmetric, but sym is set")
            return Unpacked(codes, scales.T)
        return Unpacked(codes, scales.T, zeros.T)

    def _override(self, module: Module) -> _Override:
        for pattern, override in self.dynamic.items():
            if any(re.match(_expression(pattern), name) for name in module.spellings()):
                return override
        return _Override()


def _refuse_wrapped_zeros(module: Module, words: Tensor, bits: int) -> None:
    """A 0 less one is the largest code. Writers differ in what that does to the rest of its word.

    AutoGPTQ overwrites the rest with ones, so its zero points are lost.
    """
    largest = (1 << bits) - 1
    if any((words >> shift & largest == largest).any() for shift in range(0, 32 - bits, bits)):
        raise StartupError(
            f"{module.name}.qzeros holds a zero point of 0, which damages its neighbours in the "
            "gptq format unless GPTQModel wrote it, and quantization_config's meta.quantizer does "
            "not name GPTQModel. Use a checkpoint that is symmetric, gptq_v2 or from GPTQModel"
        )


def _expression(pattern: str) -> str:
    return pattern[2:] if pattern.startswith(("+:", "-:")) else pattern
