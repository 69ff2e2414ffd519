"""Timing, capturing and reporting for test_kernels.py."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tshard.kernels import backend, move


class Stopwatch:
    """A clock that runs only during timed calls: CUDA events on a GPU, else CPU time."""

    def __init__(self, device):
        self.elapsed = 0.0
        # Zeroing this empties the L2 cache, and keeps the GPU busy while the host queues a call.
        self.flush = (
            torch.empty(2**31, dtype=torch.uint8, device=device) if device != "cpu" else None
        )

    def now(self):
        return self.elapsed

    def seconds(self, call):
        if self.flush is None:
            start = time.process_time()
            call()
            return time.process_time() - start
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.flush.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def median(self, call, rounds, benchmark=None):
        """`benchmark` is pytest-benchmark's fixture, with `now` as its timer."""
        times = []

        def timed():
            times.append(self.seconds(call))
            self.elapsed += times[-1]

        for _ in range(2):
            call()
        if benchmark is not None:
            benchmark.pedantic(timed, rounds=rounds)
        while len(times) < rounds:
            timed()
        return statistics.median(times)


class Pass(NamedTuple):
    """One local pass over memory, which can be run again."""

    name: str
    nbytes: int
    run: Callable[[], object]


def _nbytes(values):
    return sum(
        min(t.nbytes, t.untyped_storage().nbytes())
        for t in tree_leaves(values)
        if isinstance(t, torch.Tensor)
    )


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.passes, self.paused = [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # The subclass comes back with its local ops.
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        if op is torch.ops._c10d_functional.all_reduce.default:  # It sums a clone in place.
            self.passes.append(Pass("clone", 2 * args[0].nbytes, args[0].clone))
        if self.paused or op.namespace != "aten" or op.is_view or "empty" in name:
            return result
        if name != "_unsafe_view" and outputs and all(map(_has_memory, outputs)):
            only_written = name in ("copy_", "fill_", "zero_") or name.startswith("new_")
            nbytes = _nbytes(args[only_written:]) + _nbytes(outputs)
            self.passes.append(Pass(name, nbytes, partial(op, *args, **(kwargs or {}))))
        return result


def _has_memory(tensor):
    return type(tensor) is torch.Tensor and not tensor.is_meta


def local_passes(call):
    """What `call` does to memory outside its collectives: torch's ops and tshard's moves."""
    capture, original = _Capture(), move._Move.__call__

    def again(kernel, sources, targets, scale):  # Allocates, as torch's ops do.
        fresh = [t.new_empty_strided(t.shape, t.stride()) for t in targets]
        original(kernel, sources, fresh, scale)

    def noted(kernel, sources, targets, scale=1.0):
        with backend.record() as launches, mock.patch.object(capture, "paused", True):
            original(kernel, sources, targets, scale)
        run = partial(again, kernel, sources, targets, scale)
        capture.passes += [Pass(n.name, n.bytes_read + n.bytes_written, run) for n in launches]

    call()  # Planning runs ops of its own, once.
    with mock.patch.object(move._Move, "__call__", noted), capture:
        call()
    return capture.passes


def in_turn(calls):
    calls = list(calls)

    def run():
        with torch.no_grad():
            for call in calls:
                call()

    return run


class Report:
    """Markdown tables, filled cell by cell in any order. The file is always up to date."""

    def __init__(self, path, heading, notes):
        self.path, self.heading, self.notes, self.tables = path, heading, notes, {}
        path.parent.mkdir(exist_ok=True)

    def add(self, table, row, **cells):
        cells = {name.replace("_", " "): value for name, value in cells.items()}
        self.tables.setdefault(table, {}).setdefault(row, {}).update(cells)
        self.path.write_text(self.text())

    def text(self):
        lines = [self.heading]
        for title, rows in self.tables.items():
            columns = list(dict.fromkeys(name for cells in rows.values() for name in cells))
            lines += ["", f"## {title}", "", self.notes[title], ""]
            lines += ["| | " + " | ".join(columns) + " |", "|---" * (len(columns) + 1) + "|"]
            for row, cells in rows.items():
                values = (cells.get(name, "") for name in columns)
                shown = (f"{v:.2f}" if isinstance(v, float) else str(v) for v in values)
                lines.append(f"| {row} | " + " | ".join(shown) + " |")
        return "\n".join(lines) + "\n"
