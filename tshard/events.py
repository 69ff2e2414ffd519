"""What the runtime tells anyone who is watching. With nobody watching it builds no events."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch

from tshard.propagation.steps import Step
from tshard.propagation.topology import Topology


class Traffic(NamedTuple):
    """One collective, as this rank takes part in it."""

    collective: str
    mesh: Topology
    axes: tuple[int, ...]
    nbytes: int  # Sent to other ranks.
    steps: tuple[Step, ...]  # The moves that it serves. None for statistics and checks.
    cause: Any


observers: list[Callable[[Traffic], None]] = []

# Why the next collective runs: the `OpPlan` of an op, or a few words.
cause: Any = None


@contextmanager
def watch() -> Iterator[list[Traffic]]:
    """Collect the collectives that run inside the block."""
    seen: list[Traffic] = []
    observer = seen.append
    observers.append(observer)
    try:
        yield seen
    finally:
        observers.remove(observer)


_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside tshard and torch, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    return frame, level
