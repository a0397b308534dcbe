"""The op interface on a GPU. No op waits for the device or reads anything back from it.

The residual stream and the results of plain matrices are fp32. What only a matmul will read (a
norm, a gate, attention, a product per head) is bf16, and every op accepts both.
"""

from engine.kernels.cuda.attention_ops import TritonAttention
from engine.kernels.cuda.recurrence_ops import TritonRecurrence


class TritonKernels(TritonAttention, TritonRecurrence):
    """The Triton kernels, on a GPU or in Triton's interpreter."""
