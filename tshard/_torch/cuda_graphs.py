"""Hearing of each CUDA graph's capture and replays.

Torch's own hooks are new in 2.14, and run too late to put work into the graph. So this wraps three
methods of `torch.cuda.CUDAGraph`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.cuda import CUDAGraph

from tshard import patches

OnReplay = Callable[[], None]


class Listener(Protocol):
    def begin(self, graph: CUDAGraph | None) -> None:
        """Called just before a capture starts, or without its graph if it is open already."""

    def end(self) -> OnReplay | None:
        """Called while the capture is still open. What it returns runs before each replay."""


_listeners: list[Listener] = []
listen = _listeners.append


def _capture_begin(usual: Callable[..., None], graph: CUDAGraph, *args: Any, **kwargs: Any) -> None:
    for listener in _listeners:
        listener.begin(graph)
    try:
        usual(graph, *args, **kwargs)
    except BaseException:
        for listener in _listeners:
            listener.end()
        raise


def _capture_end(usual: Callable[..., None], graph: CUDAGraph) -> None:
    try:
        vars(graph)["_tshard_on_replay"] = [*filter(None, [each.end() for each in _listeners])]
    finally:
        usual(graph)


def _replay(usual: Callable[..., None], graph: CUDAGraph) -> None:
    for callback in vars(graph).get("_tshard_on_replay", ()):
        callback()
    usual(graph)


def install() -> None:
    patches.wrap(CUDAGraph, "capture_begin", _capture_begin)
    patches.wrap(CUDAGraph, "capture_end", _capture_end)
    patches.wrap(CUDAGraph, "replay", _replay)
    if torch.cuda.is_current_stream_capturing():  # The first mesh is used inside a capture.
        for listener in _listeners:
            listener.begin(None)
