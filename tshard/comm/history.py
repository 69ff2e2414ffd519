"""Predicting where a group's next collective comes from, so that a steady step meets nobody.

Ranks that have run the same program have the same history, and so make the same prediction. When
they part, at most one way is the predicted one. Whoever takes another meets first, and finds out.
"""

from __future__ import annotations

from array import array
from collections import Counter

_LONGEST_PERIOD = 1 << 14  # In collectives. What repeats more seldom is met each time.
# A way from one line to the next must have been taken this often. What all ranks ran at the start,
# one may run alone later.
_TRUSTED_AFTER = 2


class CallHistory:
    """The call stacks of one group's latest collectives, as hashes.

    A loop repeats its stacks with some period. The prediction is the stack of one period ago.
    """

    def __init__(self) -> None:
        self._ring = array("q", bytes(8 * _LONGEST_PERIOD))
        self._count = 0
        self._period = 0  # 0 while there is none.
        self._last_seen: dict[int, int] = {}  # For each stack, the count when it last came.
        self._previous = 0
        self._times_taken: Counter[tuple[int, int]] = Counter()  # By a stack and the next.

    def predicts(self, stack: int) -> bool:
        return self._repeats(stack) and self._times_taken[self._previous, stack] >= _TRUSTED_AFTER

    def _repeats(self, stack: int) -> bool:
        earlier = (self._count - self._period) % _LONGEST_PERIOD
        return self._period > 0 and self._ring[earlier] == stack

    def add(self, stack: int) -> None:
        # What surprised us ends an inner loop, so the distance to its like is the outer period.
        if not self._repeats(stack):
            distance = self._count - self._last_seen.get(stack, self._count)
            self._period = distance if distance <= _LONGEST_PERIOD else 0
        self._ring[self._count % _LONGEST_PERIOD] = stack
        self._last_seen[stack] = self._count
        self._times_taken[self._previous, stack] += 1
        self._previous = stack
        self._count += 1
