# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sizing a Triton kernel's blocks, and counting inside one."""

import triton
import triton.language as tl


def power_of_two(n: int) -> int:
    """The least one that holds n. Triton's own is wrapped for use in kernels, which slows every launch."""
    return 1 << (n - 1).bit_length()


def bins_for(labels: int) -> int:
    """A histogram needs a bin for each thread of a warp."""
    return max(32, power_of_two(labels))


@triton.jit
def count_values(values, counted, BINS: tl.constexpr):
    """How often each value of a two-dimensional block occurs where `counted` holds.

    `tl.histogram` takes a mask, but on a GPU Triton 3.6 can pair a reshaped one with the wrong values.
    """
    # One tensor carries both, so no change of layout can part them.
    flat = tl.ravel(tl.where(counted, values, -1), can_reorder=True)
    skipped = tl.sum((flat < 0).to(tl.int32))
    return tl.histogram(tl.maximum(flat, 0), BINS) - tl.where(tl.arange(0, BINS) == 0, skipped, 0)
