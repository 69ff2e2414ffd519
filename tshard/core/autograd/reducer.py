"""When gradients travel: together, and during backward where the last step shows that this pays.

A gradient that is a pending sum settles when it is read. If that happened after `k` backward passes
last time, it is sent off during the `k`th. A wrong guess costs time and never a value.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial

from torch.utils.weak import WeakIdKeyDictionary

from tshard._torch import autograd
from tshard.comm.mesh import Lane, Mesh
from tshard.core import captures
from tshard.core.tensor import ShardedTensor
from tshard.core.value import BUCKET_BYTES, Value, batches, started
from tshard.propagation.spec import Spec
from tshard.transfer.eager import Flight, transfer_of

# The last bucket has no compute to hide behind, and each one costs a latency.
_BUCKETS = 16
_LEAST_BYTES = 1 << 20
_MOST_IN_FLIGHT = 2


class _Bucket(dict[Value, None]):
    """An ordered set, which its members keep alive."""


class _Rhythm:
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


class Queue:
    """The gradients of one mesh that are on their way, or that wait to settle together."""

    def __init__(self) -> None:
        self._rhythms = WeakIdKeyDictionary()
        self._in_flight: deque[Callable[[], object]] = deque()  # Each waits for one.
        self._pass = -1
        self._waiting: Callable[[], _Bucket | None] = lambda: None
        self._due: list[Value] = []
        self._due_bytes = self._total_bytes = 0
        self._bucket_bytes = _LEAST_BYTES

    def send_off(self, value: Value, target: Spec) -> Value:
        """Start the move and let backward go on. Each one in flight holds a whole gradient."""
        self._join_pass()
        self._wait()
        cause = "bringing a gradient to its parameter's layout"
        arriving = started(value, target, cause, Lane.GRADIENTS)
        self._in_flight.append(arriving.freshen)
        return arriving

    def add(self, leaf: ShardedTensor, root: Value) -> None:
        self._join_pass()
        bucket = self._waiting() or _Bucket()
        self._waiting = weakref.ref(bucket)
        _leave_bucket(root)
        root.bucket, bucket[root] = bucket, None
        rhythm = self._rhythms.get(leaf) or self._rhythms.setdefault(leaf, _Rhythm())
        rhythm.count(root)
        root.on_settled = rhythm.note_read
        size = root.spec.largest_shard_bytes
        self._total_bytes += size
        is_plain = root.pending is None and root.terms is None and captures.state.current is None
        if rhythm.passes == rhythm.usual and is_plain:
            self._due.append(root)
            self._due_bytes += size
            if self._due_bytes >= self._bucket_bytes:
                self._send_due()

    def _join_pass(self) -> None:
        if self._pass != autograd.backward_pass_id():
            self._pass, self._waiting = autograd.backward_pass_id(), lambda: None
            autograd.after_backward(self._end_pass)

    def _end_pass(self) -> None:
        self._send_due()
        self._wait()
        self._bucket_bytes = min(max(self._total_bytes // _BUCKETS, _LEAST_BYTES), BUCKET_BYTES)
        self._total_bytes = 0

    def _send_due(self) -> None:
        due, self._due, self._due_bytes = dict.fromkeys(self._due), [], 0
        for roots in batches(root for root in due if root.spec.partial_axes):
            self._wait(_MOST_IN_FLIGHT)
            moves = [(root.sent_spec(), root.spec.without_terms()) for root in roots]
            terms = [root.local for root in roots]
            flight = Flight(transfer_of(*moves), terms, "summing gradients", Lane.GRADIENTS)
            known = [(root, root.spec, root.version) for root in roots]
            self._in_flight.append(partial(_arrive, flight, known))

    def _wait(self, most: int = 0) -> None:
        while len(self._in_flight) > most:
            self._in_flight.popleft()()


def _arrive(flight: Flight, known: list[tuple[Value, Spec, int]]) -> None:
    """The terms stayed where they were, so a hook may have read or changed them meanwhile."""
    for (root, spec, version), shard in zip(known, flight.finish(), strict=True):
        if root.spec is spec and root.version == version:
            _leave_bucket(root)
            root.hold(spec.without_terms(), shard)


def _leave_bucket(root: Value) -> None:
    if root.bucket is not None:
        root.bucket.pop(root, None)
        root.bucket = None


@lru_cache(maxsize=64)
def queue_of(mesh: Mesh) -> Queue:
    return Queue()
