"""`from_local`: the whole that the ranks' shards make, and checking that they do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.agreement import CHECKS_EVERY_OP, gather_objects, require_same
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh, mesh_in, mesh_of
from tshard.core.layouts import Placements, as_placements, make_spec
from tshard.core.redistribution import join
from tshard.core.tensor import ShardedTensor
from tshard.core.value import Value
from tshard.kernels.backend import is_capturing
from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import REPLICATE, Layout, Placement, Shard, describe
from tshard.propagation.spec import Shape, Spec, packed

_CAUSE = "checking from_local"


def from_local(
    local: Tensor,
    device_mesh: DeviceMesh | None,
    placements: Placements,
    run_check: bool,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
    grad_placements: Placements,
) -> ShardedTensor:
    if isinstance(local, ShardedTensor) or not isinstance(local, Tensor):
        raise TypeError(f"from_local takes a plain tensor, not a {type(local).__name__}")
    mesh = mesh_of(device_mesh)
    placements = as_placements(placements, mesh)
    is_there = local.is_cpu if mesh.device_type == "cpu" else local.device.type == mesh.device_type
    if not (is_there or local.is_meta):
        local = local.to(mesh.device)
    here, shape = mesh.coordinate, None if shape is None else tuple(shape)
    stride = None if stride is None else tuple(stride)
    # A rank cannot tell from its own shard that the others' are as large.
    must_ask = shape is None and _is_cut(placements, mesh) and not is_capturing(mesh.device)
    if (run_check or must_ask or CHECKS_EVERY_OP) and here is not None:
        shape = _checked_shape(local, mesh, placements, shape)
    spec, expected = _joined_spec(mesh, local.shape, placements, local.dtype, shape, stride)
    require_shard_shape(spec, expected, local)
    tensor = join(local, spec, Value, grad_placements)
    if run_check and here is not None and local.numel():
        _copy_first_replica(tensor._value, mesh)
    return tensor


def _is_cut(placements: Layout, mesh: Mesh) -> bool:
    return any(p.is_shard() and n > 1 for p, n in zip(placements, mesh.shape, strict=False))


def require_shard_shape(spec: Spec, expected: Shape, local: Tensor) -> None:
    here = mesh_in(spec).coordinate
    if expected != tuple(local.shape) and here is not None:
        raise ValueError(
            f"from_local: the shard of {spec} at mesh coordinate {here} has shape "
            f"{list(expected)}, not {list(local.shape)}; split the whole as torch.chunk does"
        )


def _copy_first_replica(value: Value, mesh: Mesh) -> None:
    axes = tuple(axis for axis in mesh.axes if value.spec.placements[axis] is REPLICATE)
    if mesh.count(axes) > 1:
        value.local = local = value.local.clone()
        Channel(mesh, axes, _CAUSE).broadcast(local.as_strided((local.numel(),), (1,)), 0)


def even_whole(local_shape: Shape, placements: Sequence[Placement], mesh: Mesh) -> Shape:
    """The whole's shape if every rank's shard has this one."""
    sizes = list(local_shape)
    for count, placement in zip(mesh.shape, placements, strict=False):
        if isinstance(placement, Shard) and -len(sizes) <= placement.dim < len(sizes):
            sizes[placement.dim] *= count
    return tuple(sizes)


@lru_cache(maxsize=1024)
def _joined_spec(
    mesh: Mesh,
    local_shape: Shape,
    placements: Layout,
    dtype: torch.dtype,
    shape: Shape | None,
    strides: Shape | None,
) -> tuple[Spec, Shape]:
    """The spec of the whole, and the shape of this rank's shard of it."""
    if shape is None:
        shape = even_whole(local_shape, placements, mesh)
    if strides is not None and len(strides) != len(shape):
        raise ValueError(f"from_local: stride {strides} does not fit shape {shape}")
    spec = packed(make_spec("from_local", mesh, shape, placements, dtype, strides))
    return spec, spec.local_shape(mesh.coordinate or (0,) * mesh.ndim)


def _checked_shape(
    local: Tensor,
    mesh: Mesh,
    placements: Layout,
    shape: Shape | None,
) -> Shape:
    """Compare what all ranks passed, so that all raise or none does."""
    call = f"{local.ndim}-D {local.dtype} shards as {describe(placements)} of shape {shape}"
    call += " that require a gradient" if local.requires_grad else ""
    calls, shapes = zip(*gather_objects((call, tuple(local.shape)), mesh, _CAUSE), strict=True)
    require_same("from_local", calls, mesh, "pass the same on every rank")
    held = dict(zip(itertools.product(*map(range, mesh.shape)), shapes, strict=True))
    if shape is None:
        layout = make_spec("from_local", mesh, (0,) * local.ndim, placements, local.dtype)
        shape = tuple(
            sum(
                sizes[dim]
                for at, sizes in held.items()
                if all(index == 0 or axis in layout.axes_of(dim) for axis, index in enumerate(at))
            )
            for dim in range(local.ndim)
        )
    spec, _ = _joined_spec(mesh, shapes[0], placements, local.dtype, shape, None)
    expected = [spec.local_shape(coordinate) for coordinate in held]
    if expected != list(shapes):
        raise LayoutError(
            f"from_local: {spec} has shards of shapes {expected}, but the ranks passed "
            f"{list(shapes)}; split the whole as torch.chunk does, and give its shape"
        )
    return spec.shape
