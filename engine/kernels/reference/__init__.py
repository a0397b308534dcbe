"""The ops in plain float32 torch: their definition, the tests' reference, and the fallback.

It is slow, and it is not batch-invariant, because torch's matmul is not.
"""

from engine.kernels.reference.attention import TorchAttention
from engine.kernels.reference.products import TorchProducts
from engine.kernels.reference.recurrence import TorchRecurrence


class TorchKernels(TorchProducts, TorchAttention, TorchRecurrence):
    name = "torch"
