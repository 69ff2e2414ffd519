"""The dtype in which a pending reduction travels.

- A product's terms travel in the product's dtype, even after a widening cast.
- A reduction of 16-bit values keeps fp32 terms, because one device accumulates in fp32.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tshard.propagation.call import Call
from tshard.propagation.rules.reductions import ACCUMULATING
from tshard.propagation.spec import Spec

_HALVES = (torch.float16, torch.bfloat16)


def with_sum_dtype(call: Call, operands: Sequence[Spec], result: Spec) -> Spec:
    """A result's spec, given the operands that it is made from, as the op reads them."""
    if not result.partial_axes:
        return result
    pending = [spec for spec in operands if spec.partial_axes]
    # Whether this op starts a reduction of its own, instead of only passing one through.
    is_new = {*result.partial_axes} - {axis for spec in pending for axis in spec.partial_axes}
    if call.schema.name in ACCUMULATING and result.dtype in _HALVES:
        is_exact = result.placements[result.partial_axes[0]].is_partial
        if not (is_exact("max") or is_exact("min")):
            return result.replace(sum_dtype=torch.float32)
    if is_new:
        return result
    # Terms that pass through keep the widest dtype that any of them had.
    dtype = max((spec.sum_dtype or spec.dtype for spec in pending), key=lambda d: d.itemsize)
    only_moves = call.schema.is_view or is_widening_cast(call)
    if dtype is torch.float16 and not only_moves:  # Its range may not hold what the op computes.
        return result
    return result if dtype is result.dtype else result.replace(sum_dtype=dtype)


def is_widening_cast(call: Call) -> bool:
    """Whether the call casts 16-bit floats to a wider dtype."""
    if call.schema.name != "_to_copy" or call.operands[0].dtype not in _HALVES:
        return False
    return call.results[0].dtype.itemsize > 2
