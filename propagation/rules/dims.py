"""Small helpers for writing down the dims of a rule."""

from __future__ import annotations

import string
from collections.abc import Collection, Iterable, Sequence

import torch

from tshard.propagation.call import Call
from tshard.propagation.placements import REDUCE_OPS
from tshard.propagation.rule import Dim, Dims, Linear, Rule

LETTERS = string.ascii_lowercase + string.ascii_uppercase
EXTRA = "Z"  # For one more factor, beside those that `letters` gives.

# For ops that only move their first operand's elements about.
REARRANGES = (Linear((0,), REDUCE_OPS),)


def letters(ndim: int, without: Collection[int] = ()) -> list[Dim]:
    """A factor for each dim. Those in `without` cannot be sharded."""
    return ["" if dim in without else LETTERS[dim] for dim in range(ndim)]


def wrap_dims(dims: int | Iterable[int], ndim: int) -> set[int]:
    """Dims counted from the front. A scalar has none, although torch lets one name dim 0."""
    return {dim % ndim for dim in ([dims] if isinstance(dims, int) else dims)} if ndim else set()


def broadcast(shape: Sequence[int], dims: Dims, full_shape: Sequence[int]) -> list[Dim]:
    """The dims of a tensor of `shape` that broadcasts to one with `dims` and `full_shape`."""
    lead = len(full_shape) - len(shape)
    return [
        dims[lead + i] if lead + i >= 0 and size == full_shape[lead + i] else ""
        for i, size in enumerate(shape)
    ]


def is_exact_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether casting the terms of a sum is as good as casting the sum."""
    floats = source.is_floating_point and target.is_floating_point
    return source == target or (floats and source.itemsize < target.itemsize)


def along(
    call: Call, busy: Collection[int], linear: Sequence[Linear] = (), windowed: Collection[int] = ()
) -> Rule:
    """The rule of an op that works along the `busy` dims, and separately at each other index.

    Tensors with as many dims as the first result share the dims on which their sizes agree, and
    the `windowed` ones, along which the local form swaps halos.
    """
    shape = call.results[0].shape
    tensors = (*call.operands, *call.results)
    alike = [spec.shape for spec in tensors if spec.ndim == len(shape)]
    differing = {dim for other in alike for dim, size in enumerate(other) if size != shape[dim]}
    dims = letters(len(shape), {*busy, *differing} - {*windowed})
    inputs, outputs = (
        [dims if spec.ndim == len(shape) else [""] * spec.ndim for spec in specs]
        for specs in (call.operands, call.results)
    )
    return Rule(inputs, outputs, linear=linear)
