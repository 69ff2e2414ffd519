"""Process groups, device meshes and DTensor's placements."""

from __future__ import annotations

import hashlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import compat
from tshard._torch.dynamo import is_traced, keep_from_dynamo

Group = Any  # A ProcessGroup, whose stubs differ between versions.


@cache
def _options(kind: str, overlaps: bool, root: int | None = None) -> object:
    """NCCL runs a collective that is not `asyncOp` on the caller's stream, and returns no work."""
    options = getattr(torch._C._distributed_c10d, f"{kind}Options")()
    options.asyncOp = overlaps
    if root is not None:
        options.rootRank = root
    return options


def all_reduce(group: Group, overlaps: bool, buffer: Tensor, same: Tensor) -> Any:
    return group.allreduce([buffer], _options("Allreduce", overlaps))


def broadcast(group: Group, overlaps: bool, buffer: Tensor, same: Tensor, source: int) -> Any:
    return group.broadcast([buffer], _options("Broadcast", overlaps, source))


def all_gather(group: Group, overlaps: bool, received: Tensor, sent: Tensor) -> Any:
    return compat.all_gather(group, received, sent, _options("Allgather", overlaps))


def reduce_scatter(group: Group, overlaps: bool, received: Tensor, sent: Tensor) -> Any:
    return compat.reduce_scatter(group, received, sent, _options("ReduceScatter", overlaps))


def all_to_all(
    group: Group, overlaps: bool, received: Tensor, sent: Tensor, *counts: list[int]
) -> Any:
    return compat.all_to_all(group, received, sent, *counts, _options("AllToAll", overlaps))


def run_and_wait(start: Callable[..., Any], group: Group, received: Tensor, sent: Tensor) -> None:
    """Run one of the collectives above on the caller's stream."""
    if (work := start(group, False, received, sent)) is not None:
        work.wait()


def without_the_gil() -> AbstractContextManager[None]:
    """Dynamo's Python dispatcher would keep the GIL while a collective starts, and so deadlock
    with a gloo thread that is freeing the tensors of the one before."""
    guard: AbstractContextManager[None] = torch._C._DisablePythonDispatcher()
    return guard


@contextmanager
def before_functional_collectives(
    names: Iterable[str], observer: Callable[..., None]
) -> Iterator[None]:
    """Call `observer(name, *args)` whenever one of these ops runs on real tensors.

    It passes the call on by redispatching, which releases the GIL: see `without_the_gil`.
    """
    inside = threading.local()  # Some are written in terms of others.
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def watched(name: str) -> Callable[..., object]:
        op = getattr(torch.ops._c10d_functional, name).default

        def run(keys: Any, sent: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_nested, inside.is_set = getattr(inside, "is_set", False), True
            try:
                if not (is_nested or sent.is_meta or is_traced(sent)):
                    observer(name, sent, *args)
                return op.redispatch(keys & below, sent, *args, **kwargs)
            finally:
                inside.is_set = is_nested

        keep_from_dynamo(run)
        return run

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name in (name for name in names if hasattr(torch.ops._c10d_functional, name)):
            library.impl(name, watched(name), "BackendSelect", with_keyset=True)
        yield


def init_fake_group(rank: int, size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)


def root_of(device_mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from, or itself."""
    return device_mesh._get_root_mesh()


def current_mesh() -> DeviceMesh:
    from torch.distributed.device_mesh import _mesh_resources

    return _mesh_resources.get_current_mesh()


def group_names() -> set[str]:
    """Of the process groups that this rank is in."""
    return set(distributed_c10d._world.pg_names.values())


def ranks_of(group: Group) -> Iterable[int]:
    """Empty if the group has been destroyed."""
    return distributed_c10d._world.pg_group_ranks.get(group, {}).keys()


def sequence_number(group: Group) -> int:
    """How many operations the group's back end has started, or 0 if it does not say."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def is_in_collective() -> bool:
    """Whether one of Python's threads is blocked in a function of `torch.distributed`."""
    frames = sys._current_frames().values()
    return any(frame.f_code.co_filename == distributed_c10d.__file__ for frame in frames)


def default_store() -> Any:
    return distributed_c10d._get_default_store()


def innermost_store(store: Any) -> Any:
    """The store that holds the keys, below any `PrefixStore`s."""
    return getattr(store, "_underlying_non_prefix_store", store)


def device_in_use(group: Group, device_type: str) -> torch.device:
    """The device that the process works on, for a thread that has chosen none."""
    if group.bound_device_id is not None:
        return torch.device(group.bound_device_id)
    gpus = range(torch.cuda.device_count() if device_type == "cuda" else 0)
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # Only CUDA builds do.
    with_context = [index for index in gpus if has_context and has_context(index)]
    # A stray call often leaves a context on GPU 0, beside the one that `set_device` made.
    own = [index for index in with_context if index != 0]
    return torch.device(device_type, own[0] if len(own) == 1 else 0)


def _nccl_options_like(options: Any, high_priority: bool) -> Any:
    """The user's settings, without what ties the options to their own group."""
    if not hasattr(options, "is_high_priority_stream"):  # It is another back end.
        return None
    copied = type(options)(high_priority or options.is_high_priority_stream)
    copied.config, copied._timeout = options.config, options._timeout
    return copied


def new_group_among(
    ranks: Sequence[int],
    like: dist.ProcessGroup,
    device: str,
    purpose: str = "",
    high_priority: bool = False,
) -> Group:
    """A process group of `ranks`, in that order, with the back end and options of `like`.

    Only those ranks need to ask for it.

    `new_group` sorts the ranks, and names the group by how many the caller has made before.
    """
    world = distributed_c10d._get_default_group()
    name = f"tshard-{device}-{purpose}-" + hashlib.sha1(repr(list(ranks)).encode()).hexdigest()
    for group, known in distributed_c10d._world.pg_names.items():
        if known == name:
            return group
    backend = dist.get_backend(like)
    options = getattr(like._get_backend(torch.device(device)), "options", None)
    timeout = getattr(options, "_timeout", None) or distributed_c10d._get_default_timeout(backend)
    # With a bound device NCCL would split the world's communicator, which takes every rank.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = distributed_c10d._new_process_group_helper(
            len(ranks),
            list(ranks).index(dist.get_rank()),
            list(ranks),
            backend,
            default_store(),
            name,  # type: ignore[arg-type]
            backend_options=_nccl_options_like(options, high_priority),
            timeout=timeout,
        )
    finally:
        world.bound_device_id = bound
    distributed_c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
    return group


def strided_shard(dim: int, groups: int) -> object:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=groups)


def split_factor(placement: object) -> int | None:
    """The groups of one of DTensor's strided shards."""
    return getattr(placement, "split_factor", None)
