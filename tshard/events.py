"""What the runtime tells anyone who is watching. With nobody watching it builds no events."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple, TypeVar

import torch

from tshard.propagation.call import Call
from tshard.propagation.placements import describe
from tshard.propagation.propagate import Selection
from tshard.propagation.steps import Step
from tshard.propagation.topology import Topology

T = TypeVar("T")


class OpCause(NamedTuple):
    """An op that needs a collective. Without a selection it has no rule."""

    call: Call
    selection: Selection | None
    exchanges_statistics: bool = False
    swaps_halos: bool = False


Cause = OpCause | str  # Why a collective runs: an op, or a few words.


class Transmission(NamedTuple):
    """One collective, as this rank takes part in it."""

    collective: str
    mesh: Topology
    axes: tuple[int, ...]
    nbytes: int  # Sent to other ranks.
    steps: tuple[Step, ...]  # The moves that it serves. None for statistics and checks.
    cause: Cause


observers: list[Callable[[Transmission], None]] = []
# Each is told "gather" or "decomposition" whenever an op runs without a rule.
fallback_observers: list[Callable[[str, Call], None]] = []
# Each is told the mesh axes along which all ranks compute the same product.
repeat_observers: list[Callable[[Call, tuple[int, ...]], None]] = []
# Each is told which way a block that may run on plain shards runs, and why if on the engine.
block_observers: list[Callable[[torch.nn.Module, str], None]] = []


@contextmanager
def watch() -> Iterator[list[Transmission]]:
    """Collect the collectives that run inside the block."""
    seen: list[Transmission] = []
    observer = seen.append
    observers.append(observer)
    try:
        yield seen
    finally:
        observers.remove(observer)


@contextmanager
def unwatched() -> Iterator[None]:
    """For a check that a steady step does not make, and so no report of a step should show."""
    paused, observers[:] = observers[:], []
    try:
        yield
    finally:
        observers[:] = paused


def announce_fallback(kind: str, call: Call) -> None:
    for observer in fallback_observers:
        observer(kind, call)


def in_profiler(steps: tuple[Step, ...], start: Callable[[], Callable[[], T]]) -> Callable[[], T]:
    """Start a collective, naming both that and the wait for it in torch.profiler."""
    first = steps[0]
    name = f"tshard::{first.collective} {first.source} -> {describe(first.target.placements)}"
    if len(steps) > 1:
        name += f" and {len(steps) - 1} more"
    with torch.profiler.record_function(name):
        finish = start()

    def wait() -> T:
        with torch.profiler.record_function(f"{name} (wait)"):
            return finish()

    return wait


LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside tshard and torch, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_stack() -> list[tuple[str, int]]:
    """The file and line of each frame outside tshard and torch, innermost first."""
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe(1))]
    return [line for line in lines if not line[0].startswith(LIBRARIES)]
