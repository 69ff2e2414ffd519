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
    """One way to run an op: the layouts that its operands need, and those that its results get.

    Attributes:
        input_specs: The layout that each operand is brought to before the op runs on the shards.
        output_specs: The layout of each result.
        costs: For each operand, the seconds that it takes from each of its producer's alternatives.
        cost: Seconds in all from the cheapest of those, with the op's own exchange of statistics.

    Example:
        ```python
        best = op_strategy(torch.ops.aten.mm.default, left, right).best
        print(best.input_specs, best.output_specs, best.cost)
        ```
    """

    input_specs: tuple[Spec, ...]
    output_specs: tuple[Spec, ...]
    costs: tuple[tuple[float, ...], ...] = ()
    cost: float = 0.0
    exchange_axes: tuple[int, ...] = ()  # Along these, the op gathers row statistics.
    exchange_cost: float = 0.0  # That gather's part of `cost`.
    choices: tuple[Choice, ...] = ()  # Per mesh axis.
    part: Part | None = None  # The rule that it came from, and the tensors that this covers.

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(describe(spec.placements) for spec in specs)
            for specs in (self.input_specs, self.output_specs)
        )
        return f"{inputs} -> {outputs}  ({self.cost * 1e6:.1f} us)" if inputs else outputs


class StrategyType(ABC):
    """The base class of `OpStrategy` and `TupleStrategy`, which `op_strategy` returns.

    It holds the alternatives for one value of a program: a tensor, or a list of them.

    Example:
        ```python
        for strategy in op_strategy(torch.ops.aten.split.Tensor, spec, 2).cheapest():
            print(strategy)
        ```
    """

    @abstractmethod
    def cheapest(self) -> list[Strategy]:
        """The cheapest alternative of each tensor."""

    def __repr__(self) -> str:
        return str(self)


class OpStrategy(StrategyType):
    """The alternative strategies for one op.

    It can stand for the op's first result in a later call of `op_strategy`.

    Args:
        alternatives: The strategies, which it keeps as a tuple of that name.

    Raises:
        ValueError: If there are none.

    Example:
        ```python
        product = op_strategy(torch.ops.aten.mm.default, left, right)
        print(op_strategy(torch.ops.aten.relu.default, product).best)
        ```
    """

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
    """The strategies for a list of tensors that an op takes or returns, one child for each.

    Args:
        children: Each element's alternatives, which it keeps as a tuple of that name.

    Example:
        ```python
        first, second = op_strategy(torch.ops.aten._foreach_neg.default, [a, b]).children
        ```
    """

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
