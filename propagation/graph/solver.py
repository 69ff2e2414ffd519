"""Picks one option per variable, at the least sum of tables over one or two variables.

The integer program has a column for each option and for each pair of options, which gives HiGHS
a tight relaxation. Two things shrink it first, and lose nothing: variables that only link two
others are minimised out, and columns that the relaxation shows to be too dear are left out.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_GAP = 1e-7  # How far from the optimum, as a fraction of it, the solver may stop.
_QUICK_GAP = 3e-3  # The same for the first solution, which is found whatever the time.
# At first only columns whose reduced cost is within this fraction of the relaxation's bound are
# kept.
_FIRST_SLACK = 0.01
_INFEASIBLE, _OUT_OF_TIME = 2, 1  # Scipy's codes.


class Tables(dict[tuple[int, ...], np.ndarray]):
    """A sum of terms. Each key lists, in rising order, the variables that index its table."""

    def add(self, variables: tuple[int, ...], table: np.ndarray) -> None:
        if len(variables) == 2 and variables[0] == variables[1]:
            variables, table = variables[:1], table.diagonal()
        elif len(variables) == 2 and variables[0] > variables[1]:
            variables, table = variables[::-1], table.T
        self[variables] = self[variables] + table if variables in self else table


class Answer(NamedTuple):
    picks: list[int] | None  # None if there is no solution.
    is_optimal: bool


def require_scipy() -> None:
    try:
        import scipy.optimize  # noqa: F401
    except ImportError as error:
        raise ImportError("searching for a plan needs scipy: pip install scipy") from error


def cheapest(
    sizes: Sequence[int], cost: Tables, loads: Sequence[Tables], limit: float, deadline: float
) -> Answer:
    """Minimise `cost` with each load within `limit`.

    It finds a good solution whatever the time, and improves that until the monotonic `deadline`.
    """
    cost = Tables(cost)
    removed = _eliminate(sizes, cost, kept={v for load in loads for key in load for v in key})
    answer = _Program(sizes, [cost, *loads]).cheapest(limit, deadline)
    if answer.picks is not None:
        for variable, neighbours, best in reversed(removed):
            answer.picks[variable] = int(best[tuple(answer.picks[n] for n in neighbours)])
    return answer


def lightest(sizes: Sequence[int], loads: Sequence[Tables], gap: float, deadline: float) -> Answer:
    """The picks that make the largest load least, to within the fraction `gap`, if time allows."""
    return _Program(sizes, [Tables(), *loads]).lightest(gap, deadline)


def _eliminate(
    sizes: Sequence[int], cost: Tables, kept: set[int]
) -> list[tuple[int, tuple[int, ...], np.ndarray]]:
    """Take variables out of `cost`. Gives each one's best option for its neighbours' options."""
    adjacent: dict[int, set[int]] = defaultdict(set)
    for key, table in list(cost.items()):
        if len(key) == 2 and 1 in table.shape:  # A variable with one option links nothing.
            cost.add((key[table.shape[0] == 1],), cost.pop(key).ravel())
        elif len(key) == 2:
            adjacent[key[0]].add(key[1])
            adjacent[key[1]].add(key[0])
    removed, gone = [], set(kept)
    pending = list(range(len(sizes)))
    while pending:
        variable = pending.pop()
        if variable in gone or len(adjacent[variable]) > 2:
            continue
        gone.add(variable)
        neighbours = tuple(sorted(adjacent[variable]))
        # Sum the variable's tables into [*neighbours' options, own options], then minimise it out.
        joint = cost.pop((variable,), np.zeros(sizes[variable]))
        for other in neighbours:
            table = (
                cost.pop((other, variable)) if other < variable else cost.pop((variable, other)).T
            )
            joint = joint[..., None, :] + table
            adjacent[other] |= set(neighbours)
            adjacent[other] -= {other, variable}
        if neighbours:
            cost.add(neighbours, joint.min(axis=-1))
        removed.append((variable, neighbours, joint.argmin(axis=-1)))
        pending += neighbours
    return removed


class _Program:
    """The 0-1 program in the form that scipy's HiGHS takes: a cost, choice rows and load rows."""

    def __init__(self, sizes: Sequence[int], sums: Sequence[Tables]) -> None:
        """`sums` are the cost, and then the loads."""
        from scipy import sparse

        keys = {key for tables in sums for key in tables}
        self._count, self._variables = len(sizes), sorted({v for key in keys for v in key})
        singles: list[tuple[int, ...]] = [(variable,) for variable in self._variables]
        pairs = sorted(key for key in keys if len(key) == 2)
        columns: dict[tuple[int, ...], np.ndarray] = {}
        self._columns = columns
        width = 1  # The first column is the largest load.
        for key in (*singles, *pairs):
            shape = [sizes[variable] for variable in key]
            columns[key] = np.arange(width, width + math.prod(shape)).reshape(shape)
            width += math.prod(shape)
        self._integers = np.zeros(width)
        self._integers[1 : 1 + sum(sizes[variable] for variable in self._variables)] = 1

        # Each variable takes one option, and a pair's columns add up to those of either variable.
        lines: list[tuple[Any, Any]] = [(columns[key], None) for key in singles]
        for key in pairs:
            for variable, table in zip(key, (columns[key], columns[key].T), strict=True):
                lines += zip(table, columns[variable,], strict=True)
        entries = [(row, column, 1) for row, (line, _) in enumerate(lines) for column in line]
        entries += [(row, total, -1) for row, (_, total) in enumerate(lines) if total is not None]
        rows, places, signs = np.array(entries, dtype=np.int32).reshape(-1, 3).T
        self._choose = sparse.csc_array((signs, (rows, places)), shape=(len(lines), width))
        self._totals = np.array([float(total is None) for _, total in lines])

        dense = np.zeros((len(sums), width))
        for row, tables in enumerate(sums):
            for key, table in tables.items():
                dense[row, columns[key]] = table if row else table - table.min()
        # HiGHS's tolerances are absolute, so both are brought to a range that suits them.
        self._cost = dense[0] * 1e4 / (dense[0].max() or 1)
        self._unit = max(dense[1:].max(initial=0) / 1e5, 1)
        self._loads = dense[1:] / self._unit

    def lightest(self, gap: float, deadline: float) -> Answer:
        self._cost[0], self._loads[:, 0] = 1, -1
        options = {"mip_rel_gap": gap, "time_limit": max(deadline - time.monotonic(), 1e-3)}
        found = self._run(np.ones(len(self._cost), dtype=bool), 0, options)
        return Answer(
            None if found.x is None else self._picks(found.x), found.status != _OUT_OF_TIME
        )

    def cheapest(self, limit: float, deadline: float) -> Answer:
        """Solve the linear relaxation, then the integer program on ever more of its columns."""
        from scipy.optimize import linprog

        if not self._variables:
            return Answer([0] * self._count, True)
        limit = (limit + 0.5) / self._unit
        limits = np.full(len(self._loads), limit)
        relaxed = linprog(self._cost, self._loads, limits, self._choose, self._totals)
        if relaxed.status == _INFEASIBLE:
            return Answer(None, True)
        # A solution that uses a column costs at least the bound plus that column's excess.
        bound, excess = 0.0, np.zeros(len(self._cost))
        if relaxed.success:
            bound, excess = relaxed.fun, relaxed.lower.marginals
        slack = _FIRST_SLACK * bound + 1e-3
        while (best := self._run(excess <= slack, limit, {"mip_rel_gap": _QUICK_GAP})).x is None:
            if slack >= excess.max():
                return Answer(None, True)
            slack *= 4
        if best.fun - bound <= _GAP * bound + 1e-6:
            return Answer(self._picks(best.x), True)
        while (seconds := deadline - time.monotonic()) > 0:
            slack = min(4 * slack, best.fun - bound + 1e-3)
            found = self._run(excess <= slack, limit, {"mip_rel_gap": _GAP, "time_limit": seconds})
            if found.x is not None and found.fun < best.fun:
                best = found
            if found.status != _OUT_OF_TIME and slack >= best.fun - bound:
                return Answer(self._picks(best.x), True)
        return Answer(self._picks(best.x), False)

    def _run(self, kept: np.ndarray, limit: float, options: dict[str, float]) -> Any:
        """Solve with just the `kept` columns."""
        from scipy.optimize import Bounds, LinearConstraint, milp

        constraints = [LinearConstraint(self._choose[:, kept], self._totals, self._totals)]
        if len(self._loads):
            constraints.append(LinearConstraint(self._loads[:, kept], -np.inf, limit))
        result = milp(
            self._cost[kept],
            constraints=constraints,
            integrality=self._integers[kept],
            bounds=Bounds(0, np.where(np.flatnonzero(kept), 1, np.inf)),
            options=options,
        )
        if result.x is not None:
            solution = np.zeros(len(kept))
            solution[kept] = result.x
            result.x = solution
        return result

    def _picks(self, solution: np.ndarray) -> list[int]:
        picks = [0] * self._count
        for variable in self._variables:
            picks[variable] = int(solution[self._columns[variable,]].argmax())
        return picks
