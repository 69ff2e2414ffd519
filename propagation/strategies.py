"""The alternatives for running an op on a whole mesh."""

from __future__ import annotations

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tshard.propagation.placements import describe
from tshard.propagation.rule import Choice, Part
from tshard.propagation.spec import Spec


@dataclass(frozen=True)
class Strategy:
    """Bring the operands to `input_specs`, run the op on the shards, and get `output_specs`."""

    input_specs: tuple[Spec, ...]
    output_specs: tuple[Spec, ...]
    # For each operand, the seconds that it takes from each of its producer's alternatives.
    costs: tuple[tuple[float, ...], ...] = ()
    # Seconds in all from the cheapest of those, with the op's own exchange of statistics.
    cost: float = 0.0
    exchange_axes: tuple[int, ...] = ()
    exchange_cost: float = 0.0
    choices: tuple[Choice, ...] = ()  # Per mesh axis.
    part: Part | None = None

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(describe(spec.placements) for spec in specs)
            for specs in (self.input_specs, self.output_specs)
        )
        return f"{inputs} -> {outputs}  ({self.cost * 1e6:.1f} us)" if inputs else outputs


class StrategyType(ABC):
    """The alternatives for one value of a program: a tensor, or a list of them."""

    @abstractmethod
    def cheapest(self) -> list[Strategy]:
        """The cheapest alternative of each tensor."""

    def __repr__(self) -> str:
        return str(self)


class OpStrategy(StrategyType):
    """The alternatives for one op."""

    def __init__(self, alternatives: Sequence[Strategy]) -> None:
        self.alternatives = tuple(alternatives)
        if not self.alternatives:
            raise ValueError("an OpStrategy needs at least one alternative")

    @classmethod
    def of(cls, *specs: Spec) -> OpStrategy:
        """An input of the program, which may arrive in any of these layouts."""
        return cls([Strategy((), (spec,)) for spec in specs])

    @property
    def best(self) -> Strategy:
        """The cheapest alternative; among equals, the first."""
        return min(self.alternatives, key=lambda strategy: strategy.cost)

    def cheapest(self) -> list[Strategy]:
        return [self.best]

    def result(self, index: int) -> OpStrategy:
        """The same alternatives, as the producer of just one of the op's results."""
        return OpStrategy(
            [replace(s, output_specs=(s.output_specs[index],)) for s in self.alternatives]
        )

    def __len__(self) -> int:
        return len(self.alternatives)

    def __str__(self) -> str:
        return _nest("OpStrategy", self.alternatives)


class TupleStrategy(StrategyType):
    """One child per element, for a list that an op takes or returns."""

    def __init__(self, children: Sequence[OpStrategy]) -> None:
        self.children = tuple(children)

    def cheapest(self) -> list[Strategy]:
        return [child.best for child in self.children]

    def __len__(self) -> int:
        return len(self.children)

    def __str__(self) -> str:
        return _nest("TupleStrategy", self.children)


def _nest(title: str, items: Sequence[object]) -> str:
    return "\n".join([f"{title}:", *(textwrap.indent(str(item), "  ") for item in items)])
