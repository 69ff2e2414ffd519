"""Files fail on one rank at a time. These helpers make all ranks of the job fail together."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from tshard.comm.agreement import gather_objects
from tshard.comm.mesh import mesh_like

_T = TypeVar("_T")
StrPath = str | os.PathLike[str]


class CheckpointError(RuntimeError):
    """Raised on every rank, when files are missing or damaged, or do not fit the model."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gathered(item: _T) -> list[_T]:
    """Every rank's item. None returns before all have called."""
    if not dist.is_initialized():
        return [item]
    size = dist.get_world_size()
    device, _, _ = dist.get_backend_config().partition(":")  # As in "cuda:nccl".
    return gather_objects(item, mesh_like(device, [size], range(size), ()), "a checkpoint")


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
