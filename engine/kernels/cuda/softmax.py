"""The online softmax that the attention kernels share, and the spans that fix its order.

A query's sums are its `peak` score, the `mass` of its keys' shares, and the `total` of their
values. Every fma is explicit and the kernels are compiled without fusion, so that each kernel
rounds these steps in the same way.

Batch-invariant attention cuts a context into spans at fixed positions. Each span is summed from
nothing, and the spans are folded in order: by one program, or by a later kernel if several programs
shared them. The first 16 spans have SPAN keys. After those, a length is used eight times and then
doubles, so that a context of 128k tokens has only 56 spans.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that no difference is NaN


def count_spans(keys: int, span: int) -> int:
    doublings = max(0, ((keys - 1) // (8 * span)).bit_length() - 1)
    return 8 * doublings + (keys - 1) // (span << doublings) + 1


@triton.jit
def span_start(index, SPAN: tl.constexpr):
    doublings = tl.maximum(index // 8 - 1, 0)
    return (index - 8 * doublings) * SPAN << doublings


@triton.jit
def span_of(position, SPAN: tl.constexpr):
    """-1 for the position of padding."""
    return tl.sum((span_start(tl.arange(0, 128), SPAN) <= position).to(tl.int32), 0) - 1


@triton.jit
def open_sums(sinks, head, counted):
    """The peak and the mass before any key: those of a head's sink, if it has one."""
    peak, mass = tl.full(head.shape, NO_PEAK, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head, counted, NO_PEAK) * LOG2_E)
        mass = tl.where(counted, 1.0, mass)
    return peak, mass


@triton.jit
def weigh(scores, scale, peak, mass):
    """A tile's shares, the factor for the total so far, and the new peak and mass."""
    raised = tl.maximum(peak, tl.max(scores, 1) * scale)
    shares = tl.exp2(tl.fma(scores, scale, -raised[:, None]))
    fade = tl.exp2(peak - raised)
    return shares, fade, raised, tl.fma(mass, fade, tl.sum(shares, 1))


@triton.jit
def fold(peak, mass, total, span_peak, span_mass, span_total):
    """The sums after one more span. A span that the query cannot see changes none of them."""
    raised = tl.maximum(peak, span_peak)
    fade, share = tl.exp2(peak - raised), tl.exp2(span_peak - raised)
    total = tl.fma(total, fade[:, None], span_total * share[:, None])
    return raised, tl.fma(mass, fade, span_mass * share), total


@triton.jit
def average(total, mass):
    return total / tl.maximum(mass, 1e-30)[:, None]  # padding, or a split past the end, saw no key
