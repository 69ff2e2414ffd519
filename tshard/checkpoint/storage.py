"""torch.distributed.checkpoint's writer and reader, as a save and a load need them.

That package takes a second to import, so this module is imported on first use.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.futures import Future

from tshard.checkpoint.folder import Index
from tshard.checkpoint.job import CheckpointError


class Writer(dcp.FileSystemWriter):
    """Lets `dcp.save` decide which rank writes what, and keeps the writing for later.

    The writing then needs no process group, so a thread can do it after they are destroyed.
    """

    def __init__(self, data: Path, copies: bool) -> None:
        # Copying ahead would use GPU 0's stream from a background save's thread.
        options: dict[str, Any] = {"per_thread_copy_ahead": 0} if copies else {}
        super().__init__(data, **options)
        self._copies = copies
        self._source: dcp.SavePlanner | None = None

    def plan(self, doing: str, state: dict[str, Any]) -> None:
        """Every rank calls this. With `copies`, the state is free to change afterwards."""
        _run(doing, dcp.save, state, storage_writer=self)

    def write_own_files(self) -> list[Any]:
        source, self._source = self._source, None  # The copies are freed once they are written.
        assert source is not None
        written: list[Any] = super().write_data(self._plan, source).wait()
        return written

    def write_index(self, written_by_rank: list[list[Any]]) -> None:
        """The first rank calls this."""
        super().finish(self._index, written_by_rank)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        self._plan = plan
        self._source = _Copies(plan, planner) if self._copies else planner
        nothing: Future[list[Any]] = Future()
        nothing.set_result([])
        return nothing

    def finish(self, metadata: Index, results: list[list[Any]]) -> None:
        self._index = metadata


class _Copies(dcp.DefaultSavePlanner):
    """Host copies of just the items that this rank writes. Other objects are pickled already."""

    def __init__(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> None:
        super().__init__()
        self._items: dict[object, Tensor | io.BytesIO] = {}
        for item in plan.items:
            data = planner.resolve_data(item)
            copy = data.detach().to("cpu", copy=True) if isinstance(data, Tensor) else data
            self._items[item.index] = copy

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        return self._items[write_item.index]


class _Reader(dcp.FileSystemReader):
    """Takes an index that has been read already, where torch's would unpickle the file."""

    def __init__(self, path: Path, index: Index) -> None:
        super().__init__(path)
        self._index = index

    def read_metadata(self, *args: object, **kwargs: object) -> Index:
        return self._index


class _KeepsPickles(dcp.DefaultLoadPlanner):
    """Keeps the bytes of what is not a tensor, where torch's would unpickle them."""

    def __init__(self) -> None:
        super().__init__()
        self.pickled: dict[str, bytes] = {}

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.pickled[read_item.dest_index.fqn] = value.read()


def read(doing: str, path: Path, index: Index, part: dict[str, Any]) -> dict[str, bytes]:
    """Fill the tensors of a flat state dict, and return its other entries still pickled."""
    planner = _KeepsPickles()
    _run(doing, dcp.load, part, storage_reader=_Reader(path, index), planner=planner)
    return planner.pickled


def _run(
    doing: str, function: Callable[..., object], state: dict[str, Any], **options: object
) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled", module="torch.distributed")
    try:
        function(state, no_dist=not dist.is_initialized(), **options)
    except dcp.CheckpointException as error:  # Torch raises it on every rank, as a BaseException.
        who, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"cannot {doing} on rank {who}: {cause}") from cause
