"""Run a distributed function on this machine, without torchrun."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch.distributed.device_mesh import DeviceMesh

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
    """Call `fn(mesh)` in one local process per rank, and return the results in rank order.

    `fn`, what it refers to and its results travel by value. Every rank starts from
    `torch.manual_seed(0)`, and what it prints appears here. If a rank raises, the same exception is
    raised here, with that rank's traceback as its cause.

    Args:
        fn: Any callable, including a lambda, a closure or a function from a notebook.
        mesh_shape: The number of ranks, or the size of each mesh dim.
        mesh_dim_names: One name per mesh dim. Two or more dims default to "x", "y", "z".
        timeout: Seconds until unfinished ranks are killed and their stacks reported.
        device_type: "cpu" (gloo) or "cuda" (NCCL). By default CUDA if every rank gets a GPU.
        share_gpu: Let several ranks use one GPU. This has not been tried on a GPU.
    """
    if not callable(fn):
        raise TypeError(f"simulate takes a function of the mesh first, not {fn!r}.")
    if not timeout > 0:
        raise ValueError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    shape, names = ranks.check_mesh(mesh_shape, mesh_dim_names)
    return ranks.run_on_mesh(
        fn, shape, names, timeout=timeout, device_type=device_type, share_gpu=share_gpu, env={}
    )
