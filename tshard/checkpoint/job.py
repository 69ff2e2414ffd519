"""Files fail on one rank at a time. These helpers make all ranks of the job fail together."""

from __future__ import annotations

import os
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tshard._torch.c10d import Group
from tshard.comm.agreement import gather_objects
from tshard.comm.meetings import meet
from tshard.comm.mesh import mesh_like

_T = TypeVar("_T")
StrPath = str | os.PathLike[str]

own_group: ContextVar[Group | None] = ContextVar("own_group", default=None)


class CheckpointError(RuntimeError):
    """Raised on every rank, when files are missing, damaged or unsafe, or do not fit the model.

    The message names the file, key or class at fault, and the rank if not all of them failed.

    Example:
        ```py
        try:
            step = tshard.load_checkpoint(folder, model, optimizer)["step"]
        except tshard.CheckpointError:
            step = tshard.load_checkpoint(older_folder, model, optimizer)["step"]
        ```
    """


def rank() -> int:
    if (group := own_group.get()) is not None:
        return int(group.rank())
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    if (group := own_group.get()) is not None:
        return int(group.size())
    return dist.get_world_size() if dist.is_initialized() else 1


def background_group() -> Group | None:
    """A group of all ranks for another thread, whose collectives must not mix with training's."""
    return _background_group_of(dist.group.WORLD) if dist.is_initialized() else None


@lru_cache(maxsize=1)
def _background_group_of(world: Group) -> Group:
    """Made without `new_group`, so that `destroy_process_group` does not know of it.

    Once its ranks are connected it needs no store, whose host may exit first.
    """
    c10d: Any = dist  # Its stubs lack these two classes.
    store = c10d.PrefixStore(
        f"tshard-save-{gathered(uuid.uuid4().hex)[0]}", world.get_group_store()
    )
    group = c10d.ProcessGroupGloo(store, rank(), size(), dist.default_pg_timeout)
    _gather_through(group, None)  # Gloo can be set to connect on first use.
    return group


def _gather_through(group: Group, item: _T) -> list[_T]:
    """As `all_gather_object`, which takes only groups that torch has registered."""

    def all_gather(tensor: torch.Tensor) -> list[torch.Tensor]:
        rows = [torch.empty_like(tensor) for _ in range(group.size())]
        group.allgather([rows], [tensor]).wait()
        return rows

    content = pickle.dumps(item)
    longest = max(map(int, all_gather(torch.tensor([len(content)], device="cpu"))))
    padded = torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)
    return [pickle.loads(row.numpy().tobytes()) for row in all_gather(padded)]


@contextmanager
def talking_through(group: Group | None) -> Iterator[None]:
    token = own_group.set(group)
    try:
        yield
    finally:
        own_group.reset(token)


def gathered(item: _T) -> list[_T]:
    """Every rank's item. None returns before all have called."""
    if (group := own_group.get()) is not None:
        return _gather_through(group, item)
    if not dist.is_initialized():
        return [item]
    device, _, _ = dist.get_backend_config().partition(":")  # As in "cuda:nccl".
    everyone = mesh_like(device, [size()], range(size()), ())
    meet(everyone, everyone.axes, "files", "saving or loading")
    return gather_objects(item, everyone, "a checkpoint", meets_first=False)


def on_every_rank(doing: str, function: Callable[[], _T]) -> _T:
    """Run a function that does not communicate, and wait for the other ranks to do so."""
    failure, report = None, ""
    try:
        result = function()
    except Exception as error:
        failure, is_ours = error, isinstance(error, CheckpointError)
        report = str(error) if is_ours else f"{type(error).__name__}: {error}"
    reports = gathered(report)
    for who, report in enumerate(reports):
        if report:
            where = "" if len(set(reports)) == 1 else f" on rank {who}"
            raise CheckpointError(f"cannot {doing}{where}: {report}") from failure
    return result


def on_first_rank(doing: str, function: Callable[[], _T]) -> _T | None:
    return on_every_rank(doing, lambda: function() if rank() == 0 else None)


def local_path(path: StrPath) -> Path:
    if "://" in os.fspath(path):  # `Path` would take it for a folder named "s3:".
        raise CheckpointError(f"{path} is a URL; give a path on a mounted file system")
    return Path(path).expanduser()


def flush(path: Path) -> None:
    """Put a file, or a folder's entries, on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def some(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
