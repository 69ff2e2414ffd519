"""One rank of a job of any size, on meta tensors: its traffic and its memory, with no data."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tshard._torch import c10d
from tshard.comm.mesh import current_world
from tshard.propagation.profiles import H100_NVLINK, CostProfile, find_profile
from tshard.propagation.topology import Topology
from tshard.tools import ranks
from tshard.tools.explain import explain
from tshard.tools.meta_modes import Bookkeeper, Substitutes
from tshard.tools.report import Report
from tshard.tools.simulate import check_job, reset_rank


def dry_run(
    fn: Callable[[DeviceMesh], object],
    mesh_shape: int | Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    ranks_per_host: int = 8,
    profile: CostProfile | str | os.PathLike[str] | None = None,
    rank: int = 0,
    timeout: float = 600.0,
) -> Report:
    """Play one rank of a job of any size without data, and report its traffic and memory.

    `fn` runs in another process, as in `simulate`, with "meta" as the default device. It cannot
    read values that depend on weights. If it raises, the same exception is raised here.

    Args:
        fn: The job, which is called as `fn(mesh)`.
        mesh_shape: The number of ranks, or the size of each mesh axis.
        mesh_dim_names: One name for each axis. Two or more axes default to "x", "y", "z".
        ranks_per_host: How many consecutive ranks share a host.
        profile: A `CostProfile`, a preset's name or a file. By default `TSHARD_PROFILE`, or else
            "h100-nvlink".
        rank: The rank to play. The first one has the largest shards.
        timeout: Seconds until the process is killed and its stack reported.

    Returns:
        A report like that of `explain`, with `peak_bytes` too.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: If the mesh, the rank, the profile or another option is not valid.

    Example:
        ```python
        def step(mesh):
            model = tshard.shard_module(nn.Linear(4096, 4096), mesh, {}, fully_shard=0)
            model(torch.randn(8, 4096)).sum().backward()

        print(tshard.dry_run(step, 512).peak_bytes)
        ```
    """
    shape, names = check_job("dry_run", fn, mesh_shape, mesh_dim_names, timeout)
    Topology(shape)  # Refuses a size that would take all memory.
    if type(rank) is not int or not 0 <= rank < math.prod(shape):
        raise ValueError(f"A mesh of shape {shape} has no rank {rank!r}.")
    if type(ranks_per_host) is not int or ranks_per_host < 1:
        raise ValueError(f"ranks_per_host must be a positive int, not {ranks_per_host!r}.")
    links = find_profile(profile or os.environ.get("TSHARD_PROFILE") or H100_NVLINK)
    job = functools.partial(_play, fn, shape, names, rank, links, ranks_per_host)
    return ranks.run(
        job, 1, probe=lambda: None, timeout=timeout, device_type="meta", share_gpu=False, env={}
    )[0]


# The rest runs in the rank.


def _play(
    fn: Callable[[DeviceMesh], object],
    shape: tuple[int, ...],
    names: tuple[str, ...] | None,
    rank: int,
    profile: CostProfile,
    ranks_per_host: int,
) -> Report:
    """Run the job as one rank of a fake process group, whose collectives send nothing."""
    c10d.init_fake_group(rank, math.prod(shape))
    try:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        reset_rank()
        current_world().assume_cluster(mesh, profile, ranks_per_host)
        with Substitutes(), torch.device("meta"), Bookkeeper() as books, explain() as report:
            fn(mesh)
        report.peak_bytes = books.memory.peak
        return report
    finally:
        dist.destroy_process_group()
