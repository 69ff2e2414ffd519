"""The one owner of a mesh's gradient reductions during backward.

It limits how many are in flight, and tells its participants when backward ends or fails. What
travels together is their policy: a parameter group (parallel/fsdp), or a bucket (buckets.py).
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

from tshard._torch import autograd

# Each holds whole gradients. With two, one can be packed while the other is on the wire.
_MOST_IN_FLIGHT = 2


class Participant(Protocol):
    def end_backward(self) -> None:
        """Called once all of backward's nodes have run."""

    def abort_backward(self) -> None:
        """Called instead if backward raised. It must not wait for other ranks."""


class GradientReducer:
    """Get a mesh's with `mesh.own(GradientReducer)`."""

    def __init__(self) -> None:
        self.participants: list[Participant] = []  # Of the running backward, as they joined.
        self.pass_id = -1  # Of the backward pass in which the first of them did.
        self._in_flight: deque[Callable[[], object]] = deque()  # Each waits for one reduction.
        self._on_failure: weakref.finalize[[], object] | None = None
        self.owed: deque[Callable[[], None]] = deque()  # Sends that a failed backward left out.

    def join(self, participant: Participant) -> None:
        """Call during backward. Passes nested in it, as a reentrant checkpoint's, count as part."""
        if not self.participants:
            self.pass_id = autograd.backward_pass_id()

            def at_end() -> None:
                self._end()

            # Autograd runs no callback after an error, but it does let go of them.
            self._on_failure = weakref.finalize(at_end, self._abort)
            self._on_failure.atexit = False
            autograd.after_backward(at_end)
        if participant not in self.participants:
            self.participants.append(participant)

    def make_room(self) -> None:
        """Call before packing a reduction."""
        self.wait(_MOST_IN_FLIGHT - 1)

    def add(self, wait: Callable[[], object]) -> None:
        self._in_flight.append(wait)

    def wait(self, most_left: int = 0) -> None:
        while len(self._in_flight) > most_left:
            self._in_flight.popleft()()

    def recover(self) -> None:
        """Call outside backward: finish what a failed one has left."""
        if self._on_failure is not None:
            self._on_failure()
        while self.owed:
            self.owed.popleft()()
        self.wait()

    def _end(self) -> None:
        while self.participants:  # If one raises, it and the rest are aborted.
            self.participants[0].end_backward()
            del self.participants[0]
        self.wait()
        if self._on_failure is not None:
            self._on_failure.detach()

    def _abort(self) -> None:
        while self.participants:
            self.participants.pop().abort_backward()
