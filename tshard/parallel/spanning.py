"""FSDP2 and DDP are given only the data's part of a mesh. The weights tell the rest."""

from __future__ import annotations

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import c10d
from tshard.comm.mesh import Axes, Mesh, mesh_in, mesh_of
from tshard.core.tensor import ShardedTensor, spec_of


def spanning_mesh(call: str, module: nn.Module, data: DeviceMesh) -> tuple[DeviceMesh, Axes]:
    """A mesh with `data`'s axes and those of all sharded weights, and which are `data`'s."""
    given = mesh_of(data)
    used = {mesh_in(spec_of(p)) for p in module.parameters() if isinstance(p, ShardedTensor)}
    others = [mesh for mesh in used if mesh.axes_within(given) is None]
    if not others:
        return data, given.axes
    root = c10d.root_of(data)
    names = {name for mesh in (given, *others) for name in mesh.names}
    for candidate in (*others, *_slices(root, names)):
        if all(mesh.axes_within(candidate) is not None for mesh in (given, *others)):
            return candidate.device_mesh, given.axes_within(candidate) or ()
    raise ValueError(
        f"{call}: some weights are on a {others[0]}, and it was given a {given}. Take both by "
        "name from one mesh, without flattening axes, or use tshard.shard_module on the whole mesh"
    )


def _slices(root: DeviceMesh, names: set[str]) -> list[Mesh]:
    """The root's slice with just these axes, if it has them."""
    own = root.mesh_dim_names or ()
    if not names or not names <= set(own):
        return []
    return [mesh_of(root[tuple(name for name in own if name in names)])]
