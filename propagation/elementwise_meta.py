"""The result of a pointwise op at new sizes, without torch's meta kernel.

That kernel is written in Python, and is the slowest part of planning the op. Its answers for the
dtype and the order of dims do not depend on the sizes, so they are kept from an earlier call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest

import torch

from tshard.propagation.schemas import Op
from tshard.propagation.spec import Shape, Spec, dense_strides, is_dense

_MOST_KINDS = 1024
_known: dict[object, tuple[torch.dtype, Shape]] = {}


def elementwise_result(op: Op, args: Sequence[object], ask_torch: Callable[[], object]) -> object:
    """For an op that has no keyword arguments and no lists, and writes nothing."""
    operands = [item for item in args if isinstance(item, Spec)]
    shape, patterns = _broadcast(operands), [*map(_pattern, operands)]
    if shape is None or None in patterns:
        return ask_torch()
    others = [None if isinstance(item, Spec) else (type(item), item) for item in args]
    kind = (op, torch.get_default_dtype(), *patterns, *others)
    if known := _known.get(kind):
        return Spec(operands[0].mesh, shape, None, known[0], dense_strides(shape, known[1]))
    result = ask_torch()
    if isinstance(result, Spec) and result.shape == shape and (order := _order(result)) is not None:
        if len(_known) >= _MOST_KINDS:
            _known.clear()
        _known[kind] = result.dtype, order
    return result


def _order(spec: Spec) -> Shape | None:
    """The nesting of dims that gives just these strides, outermost first, if any does."""
    # Of two dims with one stride, the inner has a single element.
    order = sorted(range(spec.ndim), key=lambda dim: (-spec.strides[dim], spec.shape[dim] == 1))
    return tuple(order) if dense_strides(spec.shape, order) == spec.strides else None


def _broadcast(operands: Sequence[Spec]) -> Shape | None:
    shape = []
    for sizes in zip_longest(*(reversed(spec.shape) for spec in operands), fillvalue=1):
        if len({*sizes} - {1}) > 1:
            return None
        shape.append(max(sizes))
    return tuple(reversed(shape))


@lru_cache(maxsize=1024)
def _pattern(spec: Spec) -> object:
    """All that torch looks at to order the result's dims. None if it may look at sizes too."""
    strides = [stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1]
    moving = [stride for stride in strides if stride]
    if not spec.numel or len({*moving}) < len(moving):
        return None
    is_packed = _order(spec) is not None
    if not is_packed and is_dense(spec):  # A copy keeps the odd stride of a dim of one element.
        return None
    ranks = map(sorted({0, *spec.strides}).index, spec.strides)
    return spec.dtype, is_packed, *(size > 1 for size in spec.shape), *ranks
