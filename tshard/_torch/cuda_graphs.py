"""Hearing of each CUDA graph's capture and replays.

Torch's own hooks are new in 2.14, and run too late to put work into the graph. So this wraps three
methods of `torch.cuda.CUDAGraph`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

from torch.cuda import CUDAGraph

OnReplay = Callable[[], None]


class Listener(Protocol):
    def begin(self, graph: CUDAGraph) -> None:
        """Called just before a capture starts."""

    def end(self) -> OnReplay | None:
        """Called while the capture is still open. What it returns runs before each replay."""


_listeners: list[Listener] = []
listen = _listeners.append
_begin, _end, _replay = CUDAGraph.capture_begin, CUDAGraph.capture_end, CUDAGraph.replay


@wraps(_begin)
def _capture_begin(graph: CUDAGraph, *args: Any, **kwargs: Any) -> None:
    for listener in _listeners:
        listener.begin(graph)
    try:
        _begin(graph, *args, **kwargs)
    except BaseException:
        for listener in _listeners:
            listener.end()
        raise


@wraps(_end)
def _capture_end(graph: CUDAGraph) -> None:
    try:
        vars(graph)["_tshard_on_replay"] = [*filter(None, [each.end() for each in _listeners])]
    finally:
        _end(graph)


@wraps(_replay)
def _replay_graph(graph: CUDAGraph) -> None:
    for callback in vars(graph).get("_tshard_on_replay", ()):
        callback()
    _replay(graph)


for _wrapper in (_capture_begin, _capture_end, _replay_graph):
    setattr(CUDAGraph, _wrapper.__name__, _wrapper)
