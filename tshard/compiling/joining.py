"""Meshes in a graph, and `from_local` there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import dynamo
from tshard.comm.mesh import Mesh, mesh_of
from tshard.compiling.value import Traced
from tshard.core import from_shards
from tshard.core.layouts import Placements, as_placements, make_spec
from tshard.core.redistribution import join
from tshard.core.tensor import ShardedTensor
from tshard.propagation.spec import packed
from tshard.transfer import sizes
from tshard.transfer.sizes import Untraceable

named_meshes: dict[str, Mesh] = {}


@cache
def name_of(mesh: Mesh) -> str:
    """Graphs hold this rank's coordinate and the names of its groups."""
    members = mesh.coordinate is not None
    groups = [mesh.device_mesh.get_group(axis).group_name for axis in mesh.axes if members]
    place = mesh.coordinate, mesh.local_axes
    name = repr((mesh.device_type, mesh.shape, mesh.ranks, mesh.names, *place, groups))
    named_meshes[name] = mesh
    return name


@cache
def prepared(mesh: Mesh) -> Mesh:
    """Make all its groups now: a graph that comes from a cache names them, but makes none."""
    if mesh.coordinate is None:
        raise Untraceable(
            f"on a rank outside the {mesh}",
            "call the function only where device_mesh.get_coordinate() is not None",
        )
    with dynamo.untraced():
        for chosen in range(1, 2**mesh.ndim):
            axes = tuple(axis for axis in mesh.axes if chosen >> axis & 1)
            if all(mesh.shape[axis] > 1 for axis in axes):
                mesh.group(axes)
    return mesh


def mesh_in_graph(device_mesh: DeviceMesh | None) -> Mesh:
    with dynamo.untraced():
        return prepared(mesh_of(dynamo.real_object(device_mesh)))


def from_local(local: Tensor, device_mesh: DeviceMesh | None, *args: Any) -> ShardedTensor:
    """Dynamo steps through this, and puts a single call in its graph."""
    _allow_in_graph()
    mesh = device_mesh if dynamo.GRAPHS_HOLD_MESHES else _name_for_graph(device_mesh)
    return _from_local(local, mesh, *args)


@dynamo.run_while_tracing
def _name_for_graph(device_mesh: DeviceMesh | None) -> str:
    return name_of(mesh_in_graph(device_mesh))


@dynamo.run_while_tracing
def _allow_in_graph() -> None:
    """Not on import, because importing Dynamo takes seconds."""
    torch.compiler.allow_in_graph(_from_local)


def _from_local(
    local: Tensor,
    device_mesh: DeviceMesh | str | None,
    placements: Placements,
    run_check: bool,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
    grad_placements: Placements,
) -> ShardedTensor:
    if isinstance(device_mesh, str):
        device_mesh = named_meshes[device_mesh].device_mesh
    if isinstance(local, ShardedTensor) or not dynamo.is_traced(local):
        return from_shards.from_local(
            local, device_mesh, placements, run_check, shape, stride, grad_placements
        )
    if run_check:
        raise Untraceable("from_local(run_check=True)", "pass the whole's shape instead")
    mesh = mesh_in_graph(device_mesh)
    assert mesh.coordinate is not None
    layout = as_placements(placements, mesh)
    if mesh.device_type != local.device.type:
        local = local.to(mesh.device)
    if shape is None:
        shape = from_shards.even_whole(local.shape, layout, mesh)
    strides = None if stride is None else sizes.hints(stride)
    spec = make_spec("from_local", mesh, sizes.hints(shape), layout, local.dtype, strides)
    expected = sizes.local_shape(spec, sizes.conformed(spec, shape), mesh.coordinate)
    from_shards.require_shard_shape(spec, expected, local)
    return join(local, packed(spec), partial(Traced, shape=tuple(shape)), grad_placements)
