"""Meshes in a graph, and `from_local` there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard import patches
from tshard._torch import compat, dynamo
from tshard.comm.mesh import Mesh, current_world, mesh_of
from tshard.compiling.value import Traced
from tshard.core import from_shards
from tshard.core.layouts import Placements, as_placements, make_spec
from tshard.core.redistribution import join
from tshard.core.tensor import ShardedTensor
from tshard.propagation.spec import packed
from tshard.transfer import sizes
from tshard.transfer.sizes import Untraceable


def name_of(mesh: Mesh) -> str:
    """Graphs hold this rank's coordinate and the names of its groups."""
    names = mesh.world.names_in_graphs
    if mesh not in names:
        members = mesh.coordinate is not None
        groups = [mesh.device_mesh.get_group(axis).group_name for axis in mesh.axes if members]
        place = mesh.coordinate, mesh.local_axes
        names[mesh] = repr((mesh.device_type, mesh.shape, mesh.ranks, mesh.names, *place, groups))
        mesh.world.meshes_in_graphs[names[mesh]] = mesh
    return names[mesh]


def mesh_named(name: str) -> Mesh:
    return current_world().meshes_in_graphs[name]


def prepared(mesh: Mesh) -> Mesh:
    """Make all its groups now: a graph that comes from a cache names them, but makes none."""
    patches.apply(patches.Trigger.TRACE)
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
    mesh = device_mesh if compat.GRAPHS_HOLD_MESHES else _name_for_graph(device_mesh)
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
        device_mesh = mesh_named(device_mesh).device_mesh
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
