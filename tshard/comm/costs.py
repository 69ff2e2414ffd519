"""Telling a live mesh how fast its links are."""

from __future__ import annotations

import os

from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.agreement import gather_objects
from tshard.comm.mesh import mesh_of
from tshard.propagation.profiles import CostProfile, find_profile


def set_profile(device_mesh: DeviceMesh, profile: CostProfile | str | os.PathLike[str]) -> None:
    """Plan by this profile, a preset's name or a file, on a mesh and on its slices.

    Every rank of the mesh must call this, before making tensors on it. All take the first rank's
    profile, so only that rank needs the file.
    """
    mesh = mesh_of(device_mesh)
    found: CostProfile | str
    try:
        found = find_profile(profile)
    except (OSError, TypeError, ValueError) as error:
        found = str(error)
    if mesh.coordinate is not None:
        found = gather_objects(found, mesh, "set_profile")[0]
    if isinstance(found, str):
        raise ValueError(f"set_profile: {found}")
    mesh.world.assume_cluster(mesh.device_mesh, found)
