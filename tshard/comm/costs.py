"""Telling a live mesh how fast its links are."""

from __future__ import annotations

import os

from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.agreement import gather_objects
from tshard.comm.mesh import mesh_of
from tshard.propagation.profiles import CostProfile, find_profile


def set_profile(device_mesh: DeviceMesh, profile: CostProfile | str | os.PathLike[str]) -> None:
    """Set the link speeds by which tshard chooses strategies on a mesh and on its slices.

    Every rank of the mesh must call this, before making tensors on it. All take the first rank's
    profile, so only that rank needs the file.

    Args:
        device_mesh: The mesh.
        profile: A `CostProfile`; a preset's name ("h100-nvlink", "infiniband" or "cpu"); or the
            path of a saved profile, such as `tshard calibrate` writes.

    Raises:
        ValueError: On every rank, if the first rank's profile cannot be found or read.

    Example:
        ```python
        mesh = tshard.init_device_mesh("cuda", (2, 8))
        tshard.set_profile(mesh, "h100-nvlink")
        ```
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
