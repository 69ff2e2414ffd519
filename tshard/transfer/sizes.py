"""Symbolic sizes. Plans are made for the example's sizes, and guards say where else they hold.

A dim that is not sharded may have any size. A sharded one stays symbolic if it splits evenly, and
is otherwise fixed at the example's size. Every choice here is the same on all ranks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from tshard._torch import dynamo
from tshard.propagation.spec import Coordinate, Shape, Spec, shard_on, stride_order

Sizes = tuple[Any, ...]  # Of ints and SymInts.
SYMBOLS = (SymInt, torch.SymFloat, torch.SymBool)


class Untraceable(NotImplementedError):
    """Something that works only in eager mode. Dynamo breaks the graph there, if it may."""

    def __init__(self, what: str, fix: str = "do it outside the compiled function") -> None:
        super().__init__(f"tshard cannot compile {what}; {fix}")


def hint(size: object) -> int:
    """The size in the example, without a guard."""
    known = dynamo.example_of(size)
    if known is None:
        raise Untraceable(f"an op on sharded tensors in which the size {size} depends on data")
    return int(known)


def hints(sizes: Sequence[object]) -> Shape:
    return tuple(map(hint, sizes))


def fixed(size: Any) -> int:
    """The size in the example. Any other will compile again."""
    hint(size)
    return int(size)


def require_equal(size: object, other: object, what: object) -> None:
    """Guard an equality that holds in the example."""
    if not bool(size == other):
        raise Untraceable(f"{what}, where the sizes {size} and {other} should agree")


def even_parts(spec: Spec, dim: int) -> int | None:
    """The number of equal runs that the dim is dealt out in, if that describes it at any size."""
    if spec.shape[dim] <= 1 or any(shard_on(spec, a).unit > 1 for a in spec.axes_of(dim)):
        return None
    *outer, (size, axes) = spec.factors[dim]
    count = spec.mesh.count(axes)
    if size % count or size == count or any(n % spec.mesh.count(cut) for n, cut in outer):
        return None
    return math.prod(factor.size for factor in outer) * count


def conformed(spec: Spec, shape: Sequence[object]) -> Sizes:
    """The shape, with the guards under which the spec's placements mean the same for it."""
    sizes = list(shape)
    for dim, size in enumerate(sizes):
        if isinstance(size, SymInt):
            parts = even_parts(spec, dim)
            if parts is None or dynamo.is_constant(size):
                sizes[dim] = fixed(size)
            elif parts > 1:
                require_equal(size % parts, 0, spec)
    return tuple(sizes)


def local_shape(spec: Spec, shape: Sizes, here: Coordinate) -> Sizes:
    """`shape` has been `conformed` to the spec."""
    return tuple(
        held if isinstance(size, int) else size if held == whole else size // (whole // held)
        for size, whole, held in zip(shape, spec.shape, spec.local_shape(here), strict=True)
    )


def dense_strides(shape: Sizes, spec: Spec) -> Sizes:
    """Strides without gaps, with dims nested as in the spec."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(stride_order(spec.strides)):
        strides[dim] = step
        step = step * shape[dim] if hint(shape[dim]) else step
    return tuple(strides)


def nested(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The tensor with its dims permuted into `order`, outermost first."""
    return tensor if list(order) == sorted(order) else tensor.permute(*order)


def unnested(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The inverse of `nested`."""
    return nested(tensor, [order.index(dim) for dim in range(len(order))])


def fit(shard: Tensor, spec: Spec) -> Tensor:
    """The shard in the spec's dtype and memory order, copied only if it must be."""
    if shard.is_conj() or shard.is_neg():
        shard = shard.resolve_conj().resolve_neg()
    if shard.dtype != spec.shard_dtype:
        shard = shard.to(spec.shard_dtype)
    shape, order = hints(shard.shape), stride_order(spec.strides)
    pairs = zip(shape, hints(shard.stride()), dense_strides(shape, spec), strict=True)
    if all(size == 1 or own == wanted for size, own, wanted in pairs):
        return shard
    return unnested(nested(shard, order).clone(memory_format=torch.contiguous_format), order)
