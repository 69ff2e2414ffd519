"""From a call to its plan. This looks only at specs, so every rank and executor gets the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tshard.comm.mesh import Axes, mesh_in
from tshard.local.shapes import trims
from tshard.propagation.call import Call
from tshard.propagation.graph.costs import has_flops
from tshard.propagation.placements import REPLICATE
from tshard.propagation.precision import is_widening_cast
from tshard.propagation.propagate import Selection, select, whole_part
from tshard.propagation.registry import parts_of
from tshard.propagation.rules.pointwise import is_pointwise, is_random_fill
from tshard.propagation.schemas import decomposition
from tshard.propagation.spec import Spec, is_dense

_TAKE_GAPS = ("addmm", "baddbmm", "bmm", "cat", "mm", "stack")


class OpPlan(NamedTuple):
    """How one signature of an op runs: by a rule, by a decomposition, or on whole operands.

    - If there is a `decomposition` and it takes these arguments, that is all.
    - Else, if anything `settles`, the op starts again afterwards with a new plan.
    - Else the operands are `moved` to their `targets`, and the op runs on the shards. Without a
      `selection` the targets are whole, and the results are whatever the op gives.
    """

    call: Call
    selection: Selection | None
    targets: tuple[Spec, ...]
    moved: tuple[int, ...]
    settles: tuple[tuple[int, Axes], ...]
    decomposition: Callable[..., Any] | None = None
    # Later ops share a sum that is settled before a cast. Only gradients gain from waiting.
    settles_in_forward: bool = False
    is_copy: bool = False  # A view whose local form communicates.


def plan_op(call: Call, wanted: Spec | None = None) -> OpPlan:
    """`wanted` is a layout in which the result would be most useful. May raise InvalidCall."""
    if call.schema.outs or _runs_as_is(call, wanted):
        return plan_on_wholes(call)
    try:
        parts = parts_of(call)
        if parts or call.schema.is_view:
            return _plan(call, select(call, parts or [whole_part(call)], wanted))
    except NotImplementedError:  # There is no meta kernel.
        pass
    # A random op's decomposition may draw other numbers.
    is_random = torch.Tag.nondeterministic_seeded in call.op.tags
    may_decompose = any(spec.shard_axes for spec in call.operands) and not is_random
    plan = plan_on_wholes(call)
    return plan._replace(decomposition=decomposition(call.op)) if may_decompose else plan


def plan_on_wholes(call: Call) -> OpPlan:
    return _plan(call, None)


def _plan(call: Call, selection: Selection | None) -> OpPlan:
    operands = call.operands
    targets = selection.input_specs if selection else tuple(s.replicated() for s in operands)
    moved = tuple(i for i, spec in enumerate(operands) if spec is not targets[i])
    settles = tuple((i, axes) for i in moved if (axes := _axes_to_settle(call, i, targets[i])))
    widens = bool(selection and targets[0].partial_axes) and is_widening_cast(call)
    is_copy = call.schema.name == "slice" and trims(call, targets[0])
    if is_copy and operands[0].partial_axes:
        settles = ((0, operands[0].partial_axes),)
    return OpPlan(call, selection, targets, moved, settles, None, widens, is_copy)


def _runs_as_is(call: Call, wanted: Spec | None) -> bool:
    """Whole operands need no rule and no meta kernel, unless strides or random numbers matter."""
    is_whole = wanted is None and all(spec.is_replicated for spec in call.operands)
    is_member = mesh_in(call.operands[0]).coordinate is not None
    return is_whole and is_member and not (call.schema.is_view or is_random_fill(call.op))


def _axes_to_settle(call: Call, operand: int, target: Spec) -> Axes:
    """Reductions to carry out for every alias, rather than on a copy for this op alone."""
    source = call.operands[operand]
    if operand in call.written or call.schema.is_view:
        return source.partial_axes
    axes = tuple(axis for axis in source.partial_axes if target.placements[axis] is REPLICATE)
    return () if len(target.shard_axes) > len(source.shard_axes) else axes


def needs_dense(call: Call, operand: Spec) -> bool:
    """A narrowed view has gaps, and some kernels count on their absence from the whole."""
    takes_gaps = is_pointwise(call.op) or call.schema.name in _TAKE_GAPS
    return is_dense(operand) and not takes_gaps


def repeating_axes(plan: OpPlan) -> Axes:
    """Those along which a product, a convolution or attention divides nothing."""
    mesh = mesh_in(plan.call.operands[0])
    if not has_flops(plan.call) or plan.decomposition:
        return ()
    cut = {axis for spec in plan.targets for axis in spec.shard_axes}
    return tuple(axis for axis in mesh.axes if axis not in cut and mesh.shape[axis] > 1)
