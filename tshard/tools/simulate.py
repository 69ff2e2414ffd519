"""Run a distributed function on this machine, without torchrun."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tshard.comm.mesh import current_world
from tshard.tools import ranks

T = TypeVar("T")


def simulate(
    fn: Callable[[DeviceMesh], T],
    mesh_shape: int | Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    timeout: float = 600.0,
    device_type: str | None = None,
    share_gpu: bool = False,
) -> list[T]:
    """Run every rank of a job on this machine, each in a process of its own.

    `fn`, what it refers to and its results travel by value. Every rank starts from
    `torch.manual_seed(0)`, and what it prints appears here. If a rank raises, the same exception is
    raised here, with that rank's traceback as its cause.

    Args:
        fn: The job, which is called as `fn(mesh)`. It may be a lambda, a closure or a function from
            a notebook.
        mesh_shape: The number of ranks, or the size of each mesh dim.
        mesh_dim_names: One name per mesh dim. Two or more dims default to "x", "y", "z".
        timeout: Seconds until unfinished ranks are killed and their stacks reported.
        device_type: "cpu" (gloo) or "cuda" (NCCL). By default CUDA if every rank gets a GPU.
        share_gpu: Let several ranks use one GPU. This has not been tried on a GPU.

    Returns:
        What `fn` returned on each rank, in rank order.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: If the mesh or an option is not valid, or there are too few GPUs for "cuda".

    Example:
        ```python
        def rows_held(mesh):
            return len(tshard.zeros(5, device_mesh=mesh, placements=[Shard(0)]).to_local())

        tshard.simulate(rows_held, 2)  # [3, 2]
        ```
    """
    shape, names = check_job("simulate", fn, mesh_shape, mesh_dim_names, timeout)
    return run_on_mesh(
        fn, shape, names, timeout=timeout, device_type=device_type, share_gpu=share_gpu, env={}
    )


def run_on_mesh(
    fn: Callable[[DeviceMesh], T],
    shape: tuple[int, ...],
    names: tuple[str, ...] | None,
    *,
    timeout: float,
    device_type: str | None,
    share_gpu: bool,
    env: Mapping[str, str],
) -> list[T]:
    """Call `fn(mesh)` on pooled ranks and return their results in rank order."""
    size = math.prod(shape)
    device_type = _choose_device(device_type, size, share_gpu)
    return ranks.run(
        functools.partial(_call_with_mesh, fn, device_type, shape, names),
        size,
        probe=_meet_on_every_group,
        timeout=timeout,
        device_type=device_type,
        share_gpu=share_gpu,
        env=env,
    )


def check_job(
    tool: str, fn: object, shape: int | Sequence[int], names: Sequence[str] | None, timeout: float
) -> tuple[tuple[int, ...], tuple[str, ...] | None]:
    if not callable(fn):
        raise TypeError(f"{tool} takes a function of the mesh first, not {fn!r}.")
    if not timeout > 0:
        raise ValueError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    return check_mesh(shape, names)


def check_mesh(
    shape: int | Sequence[int], names: Sequence[str] | None
) -> tuple[tuple[int, ...], tuple[str, ...] | None]:
    """Validate a mesh shape and its dim names. Two or more dims default to x, y, z, dim3..."""
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"A mesh shape is a positive int or a tuple of them, not {shape!r}.")
    if names is None:
        defaults = tuple("xyz"[dim] if dim < 3 else f"dim{dim}" for dim in range(len(sizes)))
        return sizes, defaults if len(sizes) > 1 else None
    if isinstance(names, str) or not len(set(names)) == len(names) == len(sizes):
        raise ValueError(f"Give a tuple of one distinct name per dim of {sizes}, not {names!r}.")
    return sizes, tuple(names)


def _choose_device(device_type: str | None, size: int, share_gpu: bool) -> str:
    if device_type not in (None, "cpu", "cuda"):
        raise ValueError(f"The device type must be 'cpu', 'cuda' or None, not {device_type!r}.")
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    fits = gpus >= (1 if share_gpu else size)
    if device_type == "cuda" and not fits:
        raise ValueError(f"{size} CUDA ranks need a GPU each, but there are {gpus}. Use 'cpu'.")
    return device_type or ("cuda" if fits else "cpu")


# The rest runs in the ranks.

_meshes: dict[object, DeviceMesh] = {}


def _call_with_mesh(
    fn: Callable[[DeviceMesh], T],
    device_type: str,
    shape: tuple[int, ...],
    names: tuple[str, ...] | None,
) -> T:
    if (shape, names) not in _meshes:
        _meshes[shape, names] = init_device_mesh(device_type, shape, mesh_dim_names=names)
    reset_rank()
    return fn(_meshes[shape, names])


def reset_rank() -> None:
    """Undo what earlier jobs most often leave behind."""
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(0)
    current_world().forget_clusters()


def _meet_on_every_group() -> None:
    """Hangs if a failed job has left a collective half done."""
    dist.barrier()
    for mesh in _meshes.values():
        for group in mesh.get_all_groups():
            dist.barrier(group)
