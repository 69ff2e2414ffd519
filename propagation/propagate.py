"""Strategies for a call: all of them, or the one that eager mode runs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.choices import all_choices, combine
from tshard.propagation.policy import shortlist
from tshard.propagation.precision import with_sum_dtype
from tshard.propagation.registry import parts_of
from tshard.propagation.rule import Part, Rule
from tshard.propagation.schemas import Op
from tshard.propagation.spec import Spec, shard_on
from tshard.propagation.strategies import OpStrategy, Strategy, StrategyType, TupleStrategy
from tshard.propagation.transfers import joint_cost

# Results that stand for the parameter they were made from.
_PARAMETER_COPIES = ("_to_copy",)
_RESHAPES = ("_unsafe_view", "squeeze", "view")


class Selection(NamedTuple):
    """The strategy that eager mode runs for a whole call, as `select_strategy` returns it.

    Attributes:
        input_specs: The layouts that the operands are brought to.
        output_specs: The layouts in which the results are left.
        cost: The predicted seconds of communication.
        considered: The winners, and the alternatives that lost.

    Example:
        ```python
        selection = select_strategy(torch.ops.aten.mm.default, left, right)
        selection.output_specs[0].placements
        ```
    """

    input_specs: tuple[Spec, ...]
    output_specs: tuple[Spec, ...]
    cost: float
    considered: StrategyType

    def __str__(self) -> str:
        return str(Strategy(self.input_specs, self.output_specs, cost=self.cost))


def op_strategy(op: Op, *args: Any, **kwargs: Any) -> StrategyType:
    """List every strategy of an op, with what each costs from the operands' layouts.

    An op without a rule has the one strategy that replicates everything.

    Args:
        op: One overload, such as `torch.ops.aten.mm.default`.
        *args: Its arguments, with each tensor as a `Spec` or as its producer's `OpStrategy`. A list
            of tensors may be a `TupleStrategy`.
        **kwargs: Its keyword arguments, in the same form.

    Returns:
        An `OpStrategy`, or a `TupleStrategy` for a foreach op or one that returns a list.

    Raises:
        ValueError: If there is no tensor among the arguments, or they lie on different meshes.
        RuntimeError: If the op refuses these shapes or dtypes.

    Example:
        ```python
        mesh = Topology(4)
        left, right = Spec(mesh, (8, 16), [Shard(1)]), Spec(mesh, (16, 4), [Shard(0)])
        len(op_strategy(torch.ops.aten.mm.default, left, right))  # 4
        ```
    """
    tree = map_leaves(lambda t: list(t.children), (args, kwargs), TupleStrategy)
    tree = map_leaves(OpStrategy.of, tree, Spec)
    # Any one of a producer's alternatives gives the shape and dtype that the rule needs.
    call = Call(op, *map_leaves(lambda s: s.alternatives[0].output_specs[0], tree, OpStrategy))
    layouts = [
        [alternative.output_specs[0] for alternative in producer.alternatives]
        for producer in leaves(tree, OpStrategy)
    ]
    parts = parts_of(call) or [whole_part(call)]
    children = [
        enumerate_part(part, [layouts[i] for i in part.operands], _results(call, part))
        for part in parts
    ]
    if _is_per_element(call, parts):
        return TupleStrategy(children)
    if isinstance(call.result_tree, list):
        return TupleStrategy([children[0].result(i) for i in range(len(call.results))])
    return children[0]


def rule_strategy(rule: Rule, operands: Sequence[Spec], results: Sequence[Spec]) -> OpStrategy:
    """List every strategy of a rule that belongs to no op.

    Args:
        rule: The rule.
        operands: The spec of each operand, in the layout in which it arrives.
        results: The spec of each result. Their placements do not matter.

    Returns:
        The strategies, each with its cost from the operands' layouts.

    Example:
        ```python
        matrix = Spec(Topology(2), (8, 8))
        print(rule_strategy(Rule.einsum("mk,kn->mn"), [matrix, matrix], [matrix]))
        ```
    """
    part = Part(rule, tuple(range(len(operands))), tuple(range(len(results))))
    return enumerate_part(part, [[spec] for spec in operands], results)


def enumerate_part(
    part: Part, layouts: Sequence[Sequence[Spec]], results: Sequence[Spec]
) -> OpStrategy:
    """Every valid combination of one choice for each mesh axis.

    `layouts` has, for each operand, all the layouts in which it may arrive.
    """
    axes = range(layouts[0][0].mesh.ndim)
    per_axis = [all_choices(part.rule, axis, layouts, results) for axis in axes]
    found = (combine(part, choices, layouts, results) for choices in itertools.product(*per_axis))
    return OpStrategy([strategy for strategy in found if strategy])


def whole_part(call: Call) -> Part:
    """The rule that every op has: shard nothing."""
    inputs, outputs = ([[""] * s.ndim for s in specs] for specs in (call.operands, call.results))
    rule = Rule(inputs, outputs)
    return Part(rule, tuple(range(len(call.operands))), tuple(range(len(call.results))))


def select_strategy(op: Op, *args: object, **kwargs: object) -> Selection:
    """Find the strategy that eager mode would run for an op on tensors like these.

    Eager mode considers only strategies that follow the operands' layouts, so this may differ from
    the `best` of `op_strategy`. An op without a rule has all its operands replicated.

    Args:
        op: One overload, such as `torch.ops.aten.mm.default`.
        *args: Its arguments, with a `Spec` for each tensor.
        **kwargs: Its keyword arguments, in the same form.

    Returns:
        The layouts of the operands and results, and the cost of reaching them.

    Raises:
        ValueError: If there is no `Spec` among the arguments, or they lie on different meshes.
        RuntimeError: If the op refuses these shapes or dtypes.

    Example:
        ```python
        mesh = Topology(4)
        left, right = Spec(mesh, (8, 16), [Shard(1)]), Spec(mesh, (16, 4), [Shard(0)])
        select_strategy(torch.ops.aten.mm.default, left, right).output_specs  # A pending sum.
        ```
    """
    call = Call(op, args, kwargs)
    return select(call, parts_of(call) or [whole_part(call)])


def select(call: Call, parts: Sequence[Part], wanted: Spec | None = None) -> Selection:
    """Eager mode's selection for a call. `wanted` is a layout to follow for the first result."""
    children = [
        shortlist(
            part,
            [call.operands[i] for i in part.operands],
            _results(call, part),
            in_place=part.operands[0] in call.written,
            wanted=wanted,
        )
        for part in parts
    ]
    return assemble(call, TupleStrategy(children) if _is_per_element(call, parts) else children[0])


def assemble(call: Call, considered: StrategyType) -> Selection:
    """Put the cheapest alternative of each part of a call together."""
    inputs: dict[int, Spec] = {}
    outputs: dict[int, Spec] = {}
    unread: list[int] = []
    winners = considered.cheapest()
    for winner in winners:
        assert winner.part is not None
        inputs.update(zip(winner.part.operands, winner.input_specs, strict=True))
        for result, spec in zip(winner.part.results, winner.output_specs, strict=True):
            outputs[result] = with_sum_dtype(call, winner.input_specs, spec)
        unread += [winner.part.operands[i] for i in winner.part.rule.unread]
    # An operand that gives only its shape stays where it is.
    input_specs = tuple(spec if i in unread else inputs[i] for i, spec in enumerate(call.operands))
    output_specs = tuple(outputs[i] for i in range(len(outputs)))
    if stands_for_parameter(call):
        output_specs = tuple(spec.replace(is_parameter=True) for spec in output_specs)
    elif call.schema.name in _RESHAPES:
        output_specs = (_noting_merges(input_specs[0], output_specs[0]),)
    cost = joint_cost(list(zip(call.operands, input_specs, strict=True)))
    return Selection(
        input_specs, output_specs, cost + sum(w.exchange_cost for w in winners), considered
    )


def _noting_merges(source: Spec, result: Spec) -> Spec:
    """Mark the axes that shard dim 0 only because a view merged a later dim into it.

    The rows of `[1, S/n, H]` would else look just like a sharded batch, to which parameters yield.
    """
    merged = [
        axis
        for axis in result.axes_of(0)
        if shard_on(result, axis).groups == 1
        and not source.placements[axis].is_shard(0)
        and source.ndim > result.ndim
    ]
    return result.replace(merged_axes=merged) if merged else result


def stands_for_parameter(call: Call) -> bool:
    """Whether the result is a view or a cast of a parameter, and so counts as one in `policy`."""
    schema = call.schema
    return call.operands[0].is_parameter and (schema.is_view or schema.name in _PARAMETER_COPIES)


def _results(call: Call, part: Part) -> list[Spec]:
    return [call.results[i] for i in part.results]


def _is_per_element(call: Call, parts: Sequence[Part]) -> bool:
    return len(parts) > 1 or call.schema.name.startswith("_foreach_")
