"""The fastest strategies for a graph that fit in memory.

A one-axis mesh or a small graph is solved outright. Otherwise the joint program is too large, so
each round solves one axis exactly while the others stay put, or several axes that act as one,
until no round can improve. The time limit ends it once some plan fits, or no round finds one.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tshard.propagation.graph.graph import Node
from tshard.propagation.graph.solver import cheapest, lightest, require_scipy
from tshard.propagation.graph.space import Assignment, Groups, Options, Space
from tshard.propagation.strategies import Strategy

OPTIMAL = "optimal"
BEST_PER_AXIS = "optimal along each mesh axis"
TIMED_OUT = "the best found before the time limit"

# Up to this size of the program, as `Space.count_pairs` counts it, all axes are solved at once.
_MOST_JOINT_PAIRS = 60_000
# Up to this size the least memory is found exactly, and above it to within half a percent.
_MOST_EXACT_MEMORY_PAIRS = 10_000
_PEAKS_PER_ROUND = 3  # How many memory constraints one solution's peaks may add.
_PROGRESS = 0.999  # A round that leaves more of the time than this calls for no further one.


class MemoryBudgetError(ValueError):
    """No plan fits the memory budget that `make_plan` was given.

    Attributes:
        least: The smallest budget for which a plan was found, in bytes for each rank.

    Example:
        ```python
        try:
            plan = tshard.make_plan(model, mesh, inputs, memory_budget=budget)
        except tshard.MemoryBudgetError as error:
            print(f"It needs {error.least:,} bytes.")
        ```
    """

    def __init__(self, message: str, least: int) -> None:
        super().__init__(message)
        self.least = least

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.least)


class Candidate(NamedTuple):
    """A strategy for every variable, with the step's predicted seconds and peak bytes."""

    assignment: Assignment
    seconds: float
    peak: int


def _best(candidates: Sequence[Candidate], budget: float) -> Candidate:
    """The fastest that fits, or else the smallest."""
    return min(candidates, key=lambda found: (max(found.peak, budget), found.seconds))


class Search:
    """Coordinate descent over the mesh axes, with an integer program for each round.

    The memory limit is enforced lazily: a position of the graph gets its constraint only once some
    solution has peaked there. `report` is told of progress, in words.
    """

    def __init__(
        self, space: Space, time_limit: float, report: Callable[[str], None] = lambda _: None
    ) -> None:
        require_scipy()
        self._space, self._report = space, report
        self._deadline, self._timed_out = time.monotonic() + time_limit, False
        self._axes = axes = tuple(a for a, size in enumerate(space.graph.mesh.shape) if size > 1)
        pairs = space.count_pairs()
        self._is_joint = len(axes) < 2 or pairs <= _MOST_JOINT_PAIRS
        self._rounds: list[Groups] = [tuple((axis,) for axis in axes)]
        if not self._is_joint:
            self._rounds = [((axis,),) for axis in reversed(axes)]
            self._rounds += [(axes[first:],) for first in range(len(axes) - 1)]
        # The last bytes take the longest.
        self._memory_gap = 0 if pairs <= _MOST_EXACT_MEMORY_PAIRS else 0.005
        self._start = self._judge(space.completed())
        # Memory is limited only at positions that have been peaks, which keeps the program small.
        self._peaks: set[int] = set()

    def run(self, budget: float = math.inf) -> tuple[dict[Node, Strategy], str]:
        """The strategies, and how good they are known to be."""
        best = self._start if self._is_joint else self._first_guess(budget)
        best = self._descend(best, budget)
        if best.peak > budget:
            least = self._smallest()
            if self._timed_out:
                least = _best([least, best], 0)
            if least.peak > budget:
                late = ", as far as the time limit let the search go" if self._timed_out else ""
                raise MemoryBudgetError(
                    f"no plan fits in {budget:,.0f} bytes per rank; the least that fits is "
                    f"{least.peak:,} bytes{late}. Raise the budget, or use more ranks or a "
                    "smaller batch",
                    least.peak,
                )
            best = self._descend(least, budget)
        status = OPTIMAL if self._is_joint else BEST_PER_AXIS
        return self._space.expand(best.assignment), TIMED_OUT if self._timed_out else status

    def _first_guess(self, budget: float) -> Candidate:
        """The best mix of what all axes give as one, and of what they give one after another."""
        mesh = self._space.graph.mesh
        found = [self._fastest([self._start], (self._axes,), budget)]
        alike = len({(mesh.shape[axis], mesh.links[axis]) for axis in self._axes}) == 1
        for order in [self._axes[::-1], self._axes][: 1 if alike else 2]:
            if self._is_over(_best(found, budget), budget):
                break
            best = self._start
            for done, axis in enumerate(order, 1):
                # The axes still to come can divide the memory further.
                best = self._fastest([best], ((axis,),), budget * mesh.count(order[done:]))
            found.append(best)
        return self._fastest(found, (), budget)

    def _descend(self, best: Candidate, budget: float) -> Candidate:
        """Run the rounds, and run the others again after each one that improves the plan."""
        pending = list(self._rounds)
        while pending and not self._is_over(best, budget):
            free = pending.pop(0)
            before, best = best, self._fastest([best], free, budget, self._deadline)
            if best.peak < before.peak > budget or best.seconds < before.seconds * _PROGRESS:
                # A round that frees all axes does not depend on where it starts.
                again = [r for r in self._rounds if sum(map(len, r)) < len(self._axes)]
                pending += [other for other in again if other not in (free, *pending)]
        return best

    def _is_over(self, best: Candidate, budget: float) -> bool:
        is_over = best.peak <= budget and time.monotonic() > self._deadline
        self._timed_out |= is_over
        return is_over

    def _fastest(
        self, around: Sequence[Candidate], free: Groups, budget: float, deadline: float = 0
    ) -> Candidate:
        """The fastest nearby that fits, if any does. With no deadline, one that is nearly so."""
        space, best, limit = self._space, _best(around, budget), budget
        options = space.options([candidate.assignment for candidate in around], free)
        sizes, times = list(map(len, options)), space.time_tables(options)
        if budget < math.inf:
            self._watch(space.usage(best.assignment), best.peak - 1)
        until = 0.0  # Quick answers will do until they stop showing new peaks.
        while True:
            self._report(
                f"so far {best.seconds * 1e3:,.3f} ms a step, {best.peak / 2**20:,.1f} MiB"
            )
            loads = [space.memory_tables(options, position) for position in sorted(self._peaks)]
            picks, is_optimal = cheapest(sizes, times, loads, limit, until)
            if picks is None:
                return best
            found = self._picked(options, picks)
            best = _best([best, found], budget)
            if found.peak > budget:
                if not self._watch(space.usage(found.assignment), budget):
                    limit -= 2 * (found.peak - limit)  # The solver's tolerance let too much pass.
            elif is_optimal or until == deadline:
                self._timed_out |= bool(deadline) and not is_optimal
                return best
            else:
                until = deadline

    def _smallest(self) -> Candidate:
        """The plan with the least peak memory that the rounds find.

        It does not depend on the budget, so a budget of this size is met, given time.
        """
        best, pending = self._start, self._rounds[::-1]
        self._peaks.clear()
        while pending and not self._is_late():
            free = pending.pop(0)
            before, best = best, self._shrink(best, free)
            if best.peak < before.peak:
                pending += [other for other in self._rounds if other not in (free, *pending)]
        return best

    def _shrink(self, best: Candidate, free: Groups) -> Candidate:
        """One round of `_smallest`: lower the peak by changing only the `free` axes."""
        space = self._space
        options = space.options([best.assignment], free)
        sizes, times = list(map(len, options)), space.time_tables(options)
        self._watch(space.usage(best.assignment), best.peak - 1)
        while not self._is_late():
            self._report(f"looking for the least memory, so far {best.peak / 2**20:,.1f} MiB")
            peaks = sorted(self._peaks)
            loads = [space.memory_tables(options, position) for position in peaks]
            picks, is_optimal = lightest(sizes, loads, self._memory_gap, self._deadline)
            if picks is None or not is_optimal:
                self._timed_out = True
                return best if picks is None else _best([best, self._picked(options, picks)], 0)
            bound = space.usage(self._picked(options, picks).assignment)[peaks].max()
            bound *= 1 + self._memory_gap
            if best.peak <= bound:
                return best
            # Fast plans waste little, so few new peaks turn up.
            found = self._picked(options, cheapest(sizes, times, loads, bound, 0).picks or picks)
            best = _best([best, found], 0)
            if not self._watch(space.usage(found.assignment), bound):
                break
        return best

    def _is_late(self) -> bool:
        is_late = time.monotonic() > self._deadline
        self._timed_out |= is_late
        return is_late

    def _picked(self, options: Options, picks: Sequence[int]) -> Candidate:
        return self._judge([each[pick] for each, pick in zip(options, picks, strict=True)])

    def _watch(self, usage: np.ndarray, allowed: float) -> bool:
        """From now on, limit the highest peaks above `allowed` too. False if none is new."""
        before = len(self._peaks)
        # The local maxima of the usage that are over the limit, highest first.
        rises = np.diff(usage, prepend=-1, append=-1)
        tops = np.flatnonzero((rises[:-1] > 0) & (rises[1:] <= 0) & (usage > allowed))
        tops = tops[np.argsort(-usage[tops], kind="stable")]
        self._peaks.update(tops[:_PEAKS_PER_ROUND].tolist())
        return len(self._peaks) > before

    def _judge(self, assignment: Assignment) -> Candidate:
        space = self._space
        return Candidate(assignment, space.seconds(assignment), int(space.usage(assignment).max()))
