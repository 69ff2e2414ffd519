"""When a joined batch's gradients travel: together, and during backward if that pays.

A gradient that is a pending sum settles when it is read. If that happened after `k` backward passes
last time, it is sent off during the `k`th. A wrong guess costs time and never a value.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

from torch.utils.weak import WeakIdKeyDictionary

from tshard.comm.mesh import Lane, mesh_in
from tshard.core import captures
from tshard.core.autograd.reducer import GradientReducer
from tshard.core.tensor import ShardedTensor
from tshard.core.value import BUCKET_BYTES, Value, batches, started
from tshard.propagation.spec import Spec
from tshard.transfer.eager import Flight, transfer_of

# The last bucket has no compute to hide behind, so with 16 about 94% can be hidden. Each one costs
# a latency, which below a megabyte outweighs its bytes.
_BUCKETS = 16
_LEAST_BYTES = 1 << 20


class _Bucket(dict[Value, None]):
    """An ordered set, which its members keep alive."""


class AccumulationCount:
    """How many backward passes add up in one leaf's gradient before it is read."""

    def __init__(self) -> None:
        self.passes = self.usual = 0
        self._last: tuple[Callable[[], Value | None], int] = (lambda: None), 0

    def count(self, root: Value) -> None:
        goes_on = self._last[0]() is root and self._last[1] + 1 == root.version
        self.passes = self.passes + 1 if goes_on else 1
        self._last = weakref.ref(root), root.version

    def note_read(self) -> None:
        self.usual = self.passes


class Buckets:
    """The gradients of one mesh that wait to settle together. Get it with `mesh.own(Buckets)`."""

    def __init__(self) -> None:
        self._counts = WeakIdKeyDictionary()  # By leaf.
        self._waiting: Callable[[], _Bucket | None] = lambda: None
        self._due: list[Value] = []
        self._due_bytes = self._total_bytes = 0
        self._bucket_bytes = _LEAST_BYTES

    def send_off(self, value: Value, target: Spec) -> Value:
        """Start the move and let backward go on. Each one in flight holds a whole gradient."""
        reducer = self._join(value)
        reducer.wait()
        cause = "bringing a gradient to its parameter's layout"
        arriving = started(value, target, cause, Lane.GRADIENTS)
        reducer.add(arriving.freshen)
        return arriving

    def add(self, leaf: ShardedTensor, root: Value) -> None:
        """Take a leaf's gradient, a pending sum to which this pass has just added."""
        self._join(root)
        bucket = self._waiting() or _Bucket()
        self._waiting = weakref.ref(bucket)
        _leave_bucket(root)
        record = root.as_gradient()
        record.bucket, bucket[root] = bucket, None
        count = self._counts.get(leaf) or self._counts.setdefault(leaf, AccumulationCount())
        count.count(root)
        record.on_settled = count.note_read
        size = root.spec.largest_shard_bytes
        self._total_bytes += size
        is_plain = root.pending is None and root.terms is None and captures.state.current is None
        if count.passes == count.usual and is_plain:
            self._due.append(root)
            self._due_bytes += size
            if self._due_bytes >= self._bucket_bytes:
                self._send_due()

    def end_backward(self) -> None:
        self._send_due()
        self._bucket_bytes = min(max(self._total_bytes // _BUCKETS, _LEAST_BYTES), BUCKET_BYTES)
        self.abort_backward()

    def abort_backward(self) -> None:
        self._waiting, self._due = lambda: None, []
        self._due_bytes = self._total_bytes = 0

    def _join(self, value: Value) -> GradientReducer:
        reducer = mesh_in(value.spec).own(GradientReducer)
        reducer.join(self)
        return reducer

    def _send_due(self) -> None:
        due, self._due, self._due_bytes = dict.fromkeys(self._due), [], 0
        for roots in batches(root for root in due if root.spec.partial_axes):
            reducer = mesh_in(roots[0].spec).own(GradientReducer)
            reducer.make_room()
            moves = [(root.sent_spec(), root.spec.without_terms()) for root in roots]
            terms = [root.local for root in roots]
            flight = Flight(transfer_of(*moves), terms, "summing gradients", Lane.GRADIENTS)
            known = [(root, root.spec, root.version) for root in roots]
            reducer.add(partial(_arrive, flight, known))


def _arrive(flight: Flight, known: list[tuple[Value, Spec, int]]) -> None:
    """The terms stayed where they were, so a hook may have read or changed them meanwhile."""
    for (root, spec, version), shard in zip(known, flight.finish(), strict=True):
        if root.spec is spec and root.version == version:
            _leave_bucket(root)
            root.hold(spec.without_terms(), shard)


def _leave_bucket(root: Value) -> None:
    record = root.as_gradient()
    if record.bucket is not None:
        record.bucket.pop(root, None)
        record.bucket = None
