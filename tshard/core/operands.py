"""What eager mode and torch.compile do alike with an op's operands and results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tshard.propagation.call import Call
from tshard.propagation.placements import REPLICATE
from tshard.propagation.rules.pointwise import is_pointwise, is_random_fill
from tshard.propagation.schemas import decomposition
from tshard.propagation.spec import Spec

Args = Sequence[Any]
Kwargs = dict[str, Any]

_TAKE_GAPS = ("addmm", "baddbmm", "bmm", "cat", "mm", "stack")


def runs_as_is(call: Call, wanted: Spec | None) -> bool:
    """Whole operands need no rule and no meta kernel, unless strides or random numbers matter."""
    is_whole = wanted is None and all(spec.is_replicated for spec in call.operands)
    return is_whole and not (call.schema.is_view or is_random_fill(call.op))


def useful_decomposition(call: Call) -> Callable[..., Any] | None:
    """For an op without a rule. A random op's decomposition may draw other numbers."""
    is_random = torch.Tag.nondeterministic_seeded in call.op.tags
    is_sharded = any(spec.shard_axes for spec in call.operands)
    return decomposition(call.op) if is_sharded and not (is_random or call.schema.outs) else None


def axes_to_settle(call: Call, operand: int, target: Spec) -> tuple[int, ...]:
    """Reductions to carry out for every alias, rather than on a copy for this op alone."""
    source = call.operands[operand]
    if source is not target and (operand in call.written or call.schema.is_view):
        return source.partial_axes
    axes = tuple(axis for axis in source.partial_axes if target.placements[axis] is REPLICATE)
    return () if len(target.shard_axes) > len(source.shard_axes) else axes


def takes_gaps(call: Call) -> bool:
    """A narrowed view has gaps, and some kernels count on their absence from the whole."""
    return is_pointwise(call.op) or call.schema.name in _TAKE_GAPS


def returned_arguments(call: Call, args: Args, kwargs: Kwargs) -> Any:
    """The result of an op that returns the tensors that it wrote to."""
    given = dict(zip(call.schema.arguments, args, strict=False)) | kwargs
    written = [given[name] for name in call.schema.returned if name]
    return written[0] if len(written) == 1 else tuple(written)


def wrap_results(call: Call, result: Any, wrap_one: Callable[[Any, int], Tensor]) -> Any:
    """Apply `wrap_one` to each shard that an op gave, and to its index in `call.results`."""
    if result is None:
        return None
    tree = call.result_tree
    if isinstance(tree, Spec):
        return wrap_one(result, 0)
    items, index = [], 0
    for expected, item in zip(tree, result, strict=True):
        if isinstance(expected, Spec):
            item = None if item is None else wrap_one(item, index)
            index += 1
        items.append(None if expected is None else item)
    return items if isinstance(tree, list) else tuple(items)
