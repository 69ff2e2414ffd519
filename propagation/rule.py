"""A sharding rule: which dims of an op's tensors are the same thing.

Rules are written for one mesh axis, in factor notation such as `mk,kn->mn`. To shard a factor is
to shard it alike in every tensor that has it. An operand without it is replicated, and a result
without it is left partial.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from tshard.propagation.placements import REDUCE_OPS, REPLICATE, SUM, Partial, Placement, Shard

# A dim is a row-major product: a letter is a factor that may be sharded, an int is a run of that
# size that may not. So "k" is one factor, (3, "k") is three groups of it, and "" is never sharded.
Dim = Sequence[str | int]
Dims = Sequence[Dim]

ADDITIVE = ("sum", "avg")


class Linear(NamedTuple):
    """An entry of a rule's `linear`, which lets pending reductions pass through the op.

    If these operands are partial and the rest replicated, the results are partial too.

    Attributes:
        operands: The indices of the tensor operands that must all be partial together.
        reduce_ops: The reductions that pass. By default, "sum" and "avg".

    Example:
        ```python
        Rule(["ab", "ab"], ["ab"], linear=[Linear((0, 1))])  # As for addition.
        ```
    """

    operands: tuple[int, ...]
    reduce_ops: tuple[str, ...] = ADDITIVE


class Choice(NamedTuple):
    """One way to run an op along one mesh axis."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    factor: str | None = None


class Place(NamedTuple):
    """Where a factor lies in a tensor: its dim, and the sizes outside and inside it there."""

    dim: int
    outer: int
    inner: int


class EinsumDims(NamedTuple):
    """The letters of a two-operand einsum, by their part in the product."""

    batch: str
    contracting: str
    left_only: str
    right_only: str


def _parse(equation: str) -> tuple[list[str], list[str]]:
    """The letters of each operand, and of each result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow or not all(c.isalpha() or c in ",_" for c in left + right):
        raise ValueError(f"{equation!r} is not an equation such as 'mk,kn->mn'")
    return left.split(","), right.split(",")


def classify_einsum(equation: str) -> EinsumDims:
    """Sort the dims of a two-operand einsum by where they appear.

    Args:
        equation: An equation with an explicit result, such as "bmk,bkn->bmn".

    Returns:
        A named tuple of four strings of letters. `batch` are in both operands and the result,
            `contracting` are not in the result, and `left_only` and `right_only` are in the result
            and one operand.

    Raises:
        ValueError: If the equation is malformed, or has not two operands and one result.

    Example:
        ```python
        classify_einsum("bmk,bkn->bmn")  # batch="b", contracting="k", left_only="m", ...
        ```
    """
    inputs, outputs = _parse(equation)
    if len(inputs) != 2 or len(outputs) != 1:
        raise ValueError(f"{equation!r} must have two operands and one result")
    left, right, result = set(inputs[0]), set(inputs[1]), set(outputs[0])
    groups = (left & right & result, (left | right) - result, result - right, result - left)
    return EinsumDims(*("".join(sorted(group)) for group in groups))


@dataclass(frozen=True)
class Rule:
    """How an op may be sharded: which dims of its operands and results are the same thing.

    Each letter is a *factor*. To shard a factor is to shard it alike in every tensor that has it.
    An operand without it is replicated, and a result without it is left partial. A dim is a letter,
    "" if it cannot be sharded, or a sequence of letters and sizes if it is their product.

    Args:
        inputs: The dims of each tensor operand, in order.
        outputs: The dims of each tensor result, in order.
        sizes: The size of each factor that shares a dim with another.
        reduction: How the ranks' results combine along a factor that they lack.
        linear: The sets of operands whose pending reductions pass through the op.
        addends: Operands that are added to a partial sum, and so must count once, as a bias.
        unread: Operands that give only their shape.
        exchanged: Factors along which the op's local form exchanges row statistics, as softmax's
            does. Its results are then not partial.
        independent: By a result's index, the factors that it lacks but does not depend on.

    Raises:
        ValueError: If a factor appears twice in one tensor.

    Example:
        ```python
        Rule(["n", "mk", "kn"], ["mn"], addends=[0])  # bias + left @ right
        ```
    """

    inputs: Sequence[Dims]
    outputs: Sequence[Dims]
    sizes: Mapping[str, int] = field(default_factory=dict)
    reduction: Partial = SUM
    linear: Sequence[Linear] = ()
    addends: Sequence[int] = ()
    unread: Sequence[int] = ()
    exchanged: str = ""
    independent: Mapping[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for dims in (*self.inputs, *self.outputs):
            names = [name for dim in dims for name in dim if isinstance(name, str)]
            if len(set(names)) != len(names):
                raise ValueError(f"{self}: a factor may appear only once in a tensor")

    @classmethod
    @lru_cache(maxsize=256)
    def einsum(cls, equation: str, linear: bool = False, reduction: Partial = SUM) -> Rule:
        """Make a rule from an equation in einsum's notation.

        Args:
            equation: Such as "mk,kn->mn". A `_` is a dim that cannot be sharded.
            linear: Whether the op is linear in all its operands together, as addition is.
            reduction: How the ranks' results combine along a factor that they lack.

        Returns:
            The rule.

        Raises:
            ValueError: If the equation is malformed, or repeats a letter in one tensor.

        Example:
            ```python
            Rule.einsum("ab->a", reduction=Partial("max"))  # As for `amax(1)`.
            ```
        """
        inputs, outputs = (
            [[name.strip("_") for name in tensor] for tensor in side] for side in _parse(equation)
        )
        together = [Linear(tuple(range(len(inputs))))] if linear else []
        return cls(inputs, outputs, reduction=reduction, linear=together)

    @cached_property
    def key(self) -> object:
        """A hashable value that is equal for rules with the same choices of shards."""
        dims = [tuple(map(tuple, dims)) for dims in (*self.inputs, *self.outputs)]
        tables = tuple(self.sizes.items()), tuple(self.independent.items())
        roles = tuple(self.addends), tuple(self.unread), self.exchanged, self.reduction
        return len(self.inputs), *dims, *tables, *roles

    @cached_property
    def places(self) -> list[dict[str, Place]]:
        """For each operand and then each result, where its factors lie."""
        return [self._locate(dims) for dims in (*self.inputs, *self.outputs)]

    def _locate(self, dims: Dims) -> dict[str, Place]:
        places = {}
        for index, dim in enumerate(dims):
            sizes = [self.sizes.get(x, 1) if isinstance(x, str) else x for x in dim]
            for i, name in enumerate(dim):
                if isinstance(name, str):
                    places[name] = Place(index, math.prod(sizes[:i]), math.prod(sizes[i + 1 :]))
        return places

    @property
    def factors(self) -> list[str]:
        return sorted({name for places in self.places for name in places})

    def without(self, factors: str) -> Rule:
        """The same rule, except that the dims which have these factors cannot be sharded."""
        inputs, outputs = (
            [["" if {*dim} & {*factors} else dim for dim in dims] for dims in side]
            for side in (self.inputs, self.outputs)
        )
        rule = replace(self, inputs=inputs, outputs=outputs, exchanged="")
        lost = "".join(  # Factors that shared a dim with them.
            name
            for old, new in zip(self.places, rule.places, strict=True)
            for name in old.keys() - new.keys()
            if name in rule.factors
        )
        return rule.without(lost) if lost else rule

    def replicate(self) -> Choice:
        """The choice that shards nothing."""
        return Choice((REPLICATE,) * len(self.inputs), (REPLICATE,) * len(self.outputs))

    def shard(self, factor: str, groups: int = 1, unit: int = 1) -> Choice:
        """Shard a factor, with `groups` and `unit` counted within that factor."""
        if (cut := (factor, groups, unit)) not in self._choices:
            self._choices[cut] = self._shard(*cut)
        return self._choices[cut]

    @cached_property
    def _choices(self) -> dict[tuple[str, int, int], Choice]:
        return {}

    def _shard(self, factor: str, groups: int, unit: int) -> Choice:
        shards = [
            Shard(place.dim, place.outer * groups, place.inner * unit)
            if (place := places.get(factor))
            else None
            for places in self.places
        ]
        count = len(self.inputs)
        outputs = tuple(
            shard or (REPLICATE if self._ignores(i, factor) else self.reduction)
            for i, shard in enumerate(shards[count:])
        )
        # A bias that every rank added would count once for each rank. As a pending sum it counts
        # once.
        sums = self.reduction in outputs
        inputs = tuple(
            shard or (SUM if sums and i in self.addends else REPLICATE)
            for i, shard in enumerate(shards[:count])
        )
        return Choice(inputs, outputs, factor)

    def _ignores(self, result: int, factor: str) -> bool:
        """Whether a result that lacks the factor is whole on every rank, instead of partial."""
        return factor in self.exchanged or factor in self.independent.get(result, "")

    def pass_through(self, linear: Linear, partial: Partial) -> Choice:
        """The choice that leaves a reduction pending through the op."""
        inputs = (partial if i in linear.operands else REPLICATE for i in range(len(self.inputs)))
        return Choice(tuple(inputs), (partial,) * len(self.outputs))

    def __str__(self) -> str:
        def show(dim: Dim) -> str:
            return f"({'*'.join(map(str, dim))})" if len(dim) > 1 else str(dim[0]) if dim else "_"

        left, right = (
            ",".join("".join(map(show, dims)) for dims in side)
            for side in (self.inputs, self.outputs)
        )
        notes = [f"{left}->{right}"]
        notes += [f"reduces as {self.reduction}"] * (self.reduction is not SUM)
        notes += [f"exchanges along {self.exchanged}"] * bool(self.exchanged)
        notes += [f"adds {list(self.addends)} once"] * bool(self.addends)
        notes += [f"reads only the shape of {list(self.unread)}"] * bool(self.unread)
        notes += [
            f"{'keeps any partial' if ops == REDUCE_OPS else 'linear'} in {list(operands)}"
            for operands, ops in self.linear
        ]
        return "; ".join(notes)


class Part(NamedTuple):
    """A rule for some of a call's operands and results. A foreach op has one per list element."""

    rule: Rule
    operands: tuple[int, ...]
    results: tuple[int, ...]
    kept: int | None = None  # The place in `operands` of one whose layout must not change.
