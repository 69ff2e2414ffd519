"""What the host remembers about a tensor must stay true however often a CUDA graph is replayed.

A graph reads and writes fixed buffers behind the host's back. So a pending reduction that crosses
its edge keeps its terms where they are, and is settled anew after each replay.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary, WeakSet

import torch

from tshard._torch import cuda_graphs
from tshard.core.value import Value, in_flight
from tshard.kernels import tables


class Capture:
    """The roots that one graph has met."""

    def __init__(self) -> None:
        self.roots: WeakKeyDictionary[Value, None] = WeakKeyDictionary()
        self.pending: list[Value] = []

    def meet(self, value: Value, is_new: bool = False) -> None:
        """Call before reading a value, and after making one."""
        root = value.root or value
        if root.is_traced or root in self.roots or not root.local.is_cuda:
            return
        self.roots[root] = None
        root.in_cuda_graph = True
        root.version += 1  # Forget a reduce-scatter that ran outside the graph.
        if root.pending is not None:
            self.pending.append(root)
        if not is_new:
            root.may_reopen = False
            _keep_terms(root)


def _keep_terms(root: Value) -> None:
    if root.terms is None and root.spec.partial_axes:
        root.terms = root.spec, root.local
        state.kept.add(root)
    if root.terms is not None:
        root.exposed = root.may_reopen = True


def _reopen(root: Value) -> None:
    assert root.terms is not None
    root.hold(*root.terms)
    root.version += 1


class _State(cuda_graphs.Listener):
    def __init__(self) -> None:
        self.current: Capture | None = None
        self.replays = 0  # Of graphs that hold sharded tensors.
        self.kept: WeakSet[Value] = WeakSet()  # The roots that have `terms`.

    def begin(self, graph: torch.cuda.CUDAGraph | None) -> None:
        for value in list(in_flight):
            value.freshen()
        for root in self.kept:
            _reopen(root)
        self.current = Capture()

    def end(self) -> cuda_graphs.OnReplay | None:
        capture, self.current = self.current, None
        if capture is None or not capture.roots:
            return None
        for value in (*capture.pending, *in_flight):
            value.freshen()
        for root in capture.roots:
            root.may_reopen = False
            _keep_terms(root)
        kept = WeakSet(root for root in capture.roots if root.terms is not None)
        held = tables.hand_over()
        gradients = [root.gradient for root in kept if root.gradient is not None]
        buckets = {id(each.bucket): list(each.bucket) for each in gradients if each.bucket}

        def on_replay(
            held: object = held,
        ) -> None:  # The graph keeps this function, and so its tables.
            self.replays += 1
            for root in kept:
                _reopen(root)
            for members in buckets.values():
                bucket = dict.fromkeys(members)
                for member in members:
                    member.as_gradient().bucket = bucket

        on_replay()
        return on_replay


state = _State()
cuda_graphs.listen(state)
