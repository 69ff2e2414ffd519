"""Making and warming a model's process groups before its first step.

NCCL allocates a communicator's buffers at its first collective, outside torch's cache, and cannot
make torch release any memory. In backward that cache is at its fullest, so a job that nearly fills
the GPU would fail there.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import combinations

import torch

from tshard._torch import c10d
from tshard.comm.mesh import Axes, Lane, Mesh


def prepare_communicators(mesh: Mesh, lane: Lane, axis_sets: Iterable[Axes]) -> None:
    """Make the lane's group for every subset of each of these sets of axes.

    Every rank of the mesh must call this. Under `TSHARD_ONE_GROUP=1` all lanes share one group.
    """
    if mesh.coordinate is None or mesh.is_fake:
        return
    if os.environ.get("TSHARD_ONE_GROUP", "0") not in ("", "0"):
        lane = Lane.ACTIVATIONS
    subsets = {subset for axes in axis_sets for subset in _subsets(mesh, axes)}
    for axes in sorted(subsets):  # In one order, since making a group waits for its other members.
        _warm(mesh, mesh.add_lane(axes, lane))


def _subsets(mesh: Mesh, axes: Axes) -> Iterator[Axes]:
    longer_than_one = [axis for axis in axes if mesh.shape[axis] > 1]
    for count in range(1, len(longer_than_one) + 1):
        yield from combinations(longer_than_one, count)


def _warm(mesh: Mesh, group: c10d.Group) -> None:
    """NCCL connects each algorithm at its first use: trees for small sums, rings for gathers."""
    if mesh.device_type == "cpu" or group.group_name in mesh.world.warmed_groups:
        return
    mesh.world.warmed_groups.add(group.group_name)
    own = torch.zeros(1, device=mesh.device)
    c10d.run_and_wait(c10d.all_reduce, group, own, own)
    c10d.run_and_wait(c10d.all_gather, group, own.new_empty(group.size()), own)
