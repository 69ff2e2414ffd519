"""The symbolic shapes of a call's results, and the guards under which its plan holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tshard._torch import dynamo
from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.meta import meta_kernel
from tshard.propagation.spec import Spec
from tshard.transfer import sizes
from tshard.transfer.sizes import SYMBOLS, Sizes

Shaped = tuple[Spec, Sizes]
_REGROUPS = ("view", "_unsafe_view")


class Geometry(NamedTuple):
    """Of a whole result. A view starts `shift` elements after its base."""

    shape: Sizes
    strides: Sizes
    shift: int


def result_geometry(
    call: Call, args: Sequence[object], kwargs: dict[str, object]
) -> list[Geometry]:
    tensors = list(leaves((args, kwargs), Tensor))
    geometry = [(*tensor.shape, *tensor.stride()) for tensor in tensors]
    if next(leaves((args, kwargs, geometry), SYMBOLS), None) is None:
        with dynamo.untraced():
            pairs = zip(call.results, call.shifts, strict=True)
            return [Geometry(spec.shape, spec.strides, shift) for spec, shift in pairs]

    def blank(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    with dynamo.untraced(), dynamo.fake_mode_of(tensors):
        args, kwargs = map_leaves(blank, (args, kwargs), Tensor)
        if "device" in kwargs:
            kwargs |= {"device": torch.device("meta"), "pin_memory": None}
        results = meta_kernel(call.op)(*args, **kwargs)
    return [
        Geometry(
            tuple(map(dynamo.track, result.shape)),
            tuple(map(dynamo.track, result.stride())),
            dynamo.track(result.storage_offset()),
        )
        for result in leaves(results, Tensor)
    ]


def require_alignment(call: Call, tensors: Sequence[Shaped]) -> None:
    """Guard that the dims which an axis shards, in one part of a call, still match up."""
    if call.schema.name in _REGROUPS:
        for axis in tensors[0][0].shard_axes:
            depths = [_depth(spec, shape, axis) for spec, shape in tensors if spec.numel]
            if depths:
                sizes.require_equal(depths[0], depths[1], call)
        return
    for axis in range(call.mesh.ndim):
        cuts = [
            (spec.shape[cut[0]], shape[cut[0]])
            for spec, shape in tensors
            if (cut := spec.ownership[axis])
        ]
        for example, size in cuts[1:]:
            sizes.require_equal(size * cuts[0][0], cuts[0][1] * example, call)


def _depth(spec: Spec, shape: Sizes, axis: int) -> int:
    """How many times the axis deals to its ranks in one walk through the flattened tensor."""
    dim, period, *_ = spec.ownership[axis]
    depth: int = math.prod(shape[:dim]) * (spec.shape[dim] // period)
    return depth
