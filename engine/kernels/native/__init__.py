"""The native back end. It checks an op's arguments and writes them as a record for the C++."""

from engine.kernels.native.attention import NativeAttention
from engine.kernels.native.products import NativeProducts
from engine.kernels.native.recurrence import NativeRecurrence


class NativeKernels(NativeProducts, NativeAttention, NativeRecurrence):
    """One of the compiled kernel sets."""
