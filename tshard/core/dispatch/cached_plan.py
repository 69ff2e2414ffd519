"""The short form of each cached plan, which lets `dispatch.run` skip the general execution."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor

from tshard.core import scalars
from tshard.core.dispatch.execution import Args, Execution, Kwargs
from tshard.core.dispatch.op_plan import OpPlan
from tshard.core.tensor import ShardedTensor, wrap
from tshard.core.value import Value
from tshard.propagation.call import Call, leaves
from tshard.propagation.spec import Spec
from tshard.transfer.eager import transfer_of


class Form(Enum):
    """All but the last two send nothing, so `dispatch.run` carries them out itself."""

    FRESH = auto()  # One new result.
    SEVERAL = auto()  # A list or tuple of new results.
    VIEW = auto()
    WHOLE = auto()  # Replicated operands, and whatever new results the op gives.
    IN_PLACE = auto()
    LIST_IN_PLACE = auto()  # A foreach op that writes to its first list.
    GENERAL = auto()
    SEVERAL_WRITES = auto()


class CachedExecution(Execution):
    """Adds what the short forms need."""

    spec: Spec  # Of the first result, as are the `strides` of its shard and its `shift`.
    strides: tuple[int, ...]
    shift: int
    all_strides: list[tuple[int, ...]]  # Of each result's shard.
    local_moves: Sequence[tuple[int, Any]] = ()  # By argument. Only `FRESH` has any.
    _last: tuple[object, Spec] | None = None  # The geometry and spec of a whole result.

    def __init__(self, plan: OpPlan, reads_deferred: bool) -> None:
        super().__init__(plan)
        call, here = plan.call, self.mesh.coordinate
        self.form = Form.SEVERAL_WRITES if len(call.written) > 1 else Form.GENERAL
        self._scalars = [
            i for i, spec in enumerate(call.operands) if scalars.is_pending_scalar(spec)
        ]
        self._gives_scalar = here is not None and scalars.reduces_to_scalar(call, self.outputs)
        if self._scalars or self._gives_scalar:
            return
        if plan.settles_in_forward or plan.is_copy or reads_deferred or here is None:
            return
        if plan.moved:
            self.local_moves = self._find_local_moves()
            if not self.local_moves:
                return
        if call.written:
            schema = call.schema
            if call.written == (0,) and schema.returned == schema.arguments[:1]:
                self.form = Form.IN_PLACE
            elif schema.name.startswith("_foreach_") and schema.written == schema.arguments[:1]:
                self.form = Form.LIST_IN_PLACE
        elif plan.selection is None:
            self.form = Form.GENERAL if call.schema.is_view else Form.WHOLE
        elif isinstance(call.result_tree, Spec):
            self.spec, self.strides = self.outputs[0], self.outputs[0].local_strides(here)
            if call.schema.is_view:
                self.shift = call.shifts[0]
                if self.spec.dtype is call.operands[0].dtype:
                    self.form = Form.VIEW
            elif not self.spec.dtype.is_complex:  # Else it might be lazily conjugated.
                self.form = Form.FRESH
        elif _gives_only_new_reals(call):
            self.form = Form.SEVERAL
            self.all_strides = [spec.local_strides(here) for spec in self.outputs]

    def run(self, args: Args, kwargs: Kwargs, shards: list[Any], local_kwargs: Kwargs) -> Any:
        if self._scalars:
            operands = [self._operand(i, args, kwargs) for i in self._scalars]
            if any([*map(scalars.settle_if_reduced, operands)]):
                return NotImplemented
        result = super().run(args, kwargs, shards, local_kwargs)
        if self._gives_scalar and result is not NotImplemented:
            scalars.reduce_now([tensor._value for tensor in leaves(result, ShardedTensor)])
        return result

    def _find_local_moves(self) -> list[tuple[int, Any]]:
        """Empty unless the op has one new result, and moves only operands that are replicated."""
        plan, call = self.plan, self.call
        if plan.selection is None or call.written or call.schema.is_view or self._dense:
            return []
        is_real = not any(spec.dtype.is_complex for spec in (*call.operands, *call.results))
        if not (is_real and isinstance(call.result_tree, Spec)):
            return []
        moves = []
        for i in plan.moved:
            (place, position), source = self.slots[i], call.operands[i]
            if not (source.is_replicated and isinstance(place, int) and position is None):
                return []
            moves += [(place, move) for _, move in transfer_of((source, plan.targets[i])).stages]
        return moves

    def wrap_several(self, shards: Sequence[Any]) -> object:
        results: list[Tensor | None] = []
        for local, spec, strides in zip(shards, self.outputs, self.all_strides, strict=True):
            if local is None:
                results.append(None)
            elif spec.shard_axes and local.stride() == strides and local.dtype is spec.shard_dtype:
                results.append(wrap(Value(spec, local)))
            else:
                results.append(wrap(self.result(local, len(results))))
        return results if isinstance(self.call.result_tree, list) else tuple(results)

    def wrap_like_last(self, whole: Any) -> Any:
        """Few ops give results of changing shapes, so the last one's spec nearly always fits."""
        if self._last and self._last[0] == (whole.shape, whole.stride(), whole.dtype):
            return wrap(Value(self._last[1], whole))
        result = self.wrap_whole(whole)
        is_simple = type(result) is ShardedTensor and not result.is_complex()
        if is_simple and self.call.op.namespace == "aten":  # Whose results keep their type.
            self._last = (whole.shape, whole.stride(), whole.dtype), result._value.spec
        return result


def _gives_only_new_reals(call: Call) -> bool:
    tree = call.result_tree
    is_new = not (call.schema.is_view or any(call.schema.returned))
    if not (is_new and isinstance(tree, (list, tuple)) and tree):
        return False
    return all(isinstance(spec, Spec) and not spec.dtype.is_complex for spec in tree)
