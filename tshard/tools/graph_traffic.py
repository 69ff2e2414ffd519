"""The collectives of compiled graphs, which never pass through the runtime's own code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from tshard import events
from tshard._torch import c10d
from tshard.comm.mesh import current_world

# The compiler turns some into forms that work in place, or write to a given buffer.
_KINDS = {
    "all_gather_into_tensor": "all_gather",
    "all_gather_into_tensor_out": "all_gather",
    "all_reduce": "all_reduce",
    "all_reduce_": "all_reduce",
    "all_to_all_single": "all_to_all",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_tensor_out": "reduce_scatter",
}

_observers: list[Callable[[events.Transmission], None]] = []


@contextmanager
def watching(observer: Callable[[events.Transmission], None]) -> Iterator[None]:
    """Tell the observer of each functional collective that a graph runs inside the block."""
    with ExitStack() as stack:
        if not _observers:
            stack.enter_context(c10d.before_functional_collectives(_KINDS, _announce))
        _observers.append(observer)
        stack.callback(_observers.remove, observer)
        yield


def _announce(name: str, sent: Tensor, *args: Any) -> None:
    """Report a collective, and the bytes that this rank sends. An all-reduce counts as a ring."""
    found = current_world().find_group(getattr(args[-1], "group_name", args[-1]))
    if found is None:  # Some other library's.
        return
    (mesh, axes), kind = found, _KINDS[name]
    ranks = mesh.count(axes)
    if kind == "all_to_all":
        nbytes = sent.nbytes - sent.nbytes * args[1][mesh.position(axes)] // max(len(sent), 1)
    elif kind == "all_gather":
        nbytes = sent.nbytes * (ranks - 1)
    else:
        nbytes = sent.nbytes * (2 if kind == "all_reduce" else 1) * (ranks - 1) // ranks
    cause = "part of a compiled graph; run it eagerly to see each op, layout and line"
    for observer in _observers:
        observer(events.Transmission(kind, mesh, axes, nbytes, (), cause))
