"""The path of every eager op: signature, cached plan, local op, wrap.

This is the hot path. The common case has room for one dict lookup, the local call and one wrap.
"""

from __future__ import annotations

import cmath
import threading
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tshard.comm.agreement import CHECKS_EVERY_OP
from tshard.comm.mesh import Mesh
from tshard.core import audit, captures, mirrors, rank_check
from tshard.core.autograd import leaf_hooks
from tshard.core.dispatch.cached_plan import CachedExecution, Form
from tshard.core.dispatch.execution import Args, Kwargs
from tshard.core.dispatch.handlers import Handler, handler_for
from tshard.core.dispatch.local_batch import scalars_are_shared
from tshard.core.dispatch.op_plan import OpPlan, plan_on_wholes, plan_op
from tshard.core.dispatch.split_call import mesh_of_call, run_in_parts, writes_twice
from tshard.core.tensor import ShardedTensor, wrap, wrap_alias
from tshard.core.value import Value
from tshard.kernels.boxes import extent
from tshard.local.site import Deferred
from tshard.propagation import registry
from tshard.propagation.call import Call, InvalidCall, leaves, map_leaves
from tshard.propagation.rules.lists import each_pointwise
from tshard.propagation.rules.pointwise import pointwise
from tshard.propagation.schemas import Op
from tshard.propagation.spec import Spec

MOST_PLANS = 4096


class _OpInfo(NamedTuple):
    op: Op  # Kept alive, because its id is the key.
    handler: Handler | None
    ignores_numbers: bool  # Its plan does not depend on the values of its scalars.


_infos: dict[int, _OpInfo] = {}
plans: dict[tuple[object, ...], CachedExecution] = {}
_evicting = threading.Lock()
registry.on_change.extend([plans.clear, _infos.clear])

_NUMBERS = {int, float, bool, complex}
_PLAIN = {*_NUMBERS, Tensor, list, tuple, type(None)}  # They skip a slow `isinstance`.
_NO_KWARGS: Kwargs = {}
_FRESH, _VIEW, _WHOLE, _IN_PLACE = Form.FRESH, Form.VIEW, Form.WHOLE, Form.IN_PLACE
_SEVERAL, _SEVERAL_WRITES = Form.SEVERAL, (Form.LIST_IN_PLACE, Form.SEVERAL_WRITES)
_audit, _captures, _default_dtype = audit.state, captures.state, torch.get_default_dtype


def _describe(op: Op) -> _OpInfo:
    ignores_numbers = registry.find_rule(op) in (pointwise, each_pointwise)
    info = _infos[id(op)] = _OpInfo(op, handler_for(op), ignores_numbers)
    return info


def dispatch(
    cls: type | None, op: Op, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    if len(types) > 1 and any(hasattr(kind, "dispatches_first") for kind in types):
        return NotImplemented
    _, handler, ignores_numbers = _infos.get(id(op)) or _describe(op)
    if _captures.current is not None:
        for tensor in leaves((args, kwargs), ShardedTensor):
            _captures.current.meet(tensor._value)
    elif CHECKS_EVERY_OP and cls is not None:
        return rank_check.checked(
            op, args, kwargs or {}, lambda: dispatch(None, op, (), args, kwargs)
        )
    elif _audit.current is not None:
        _audit.current.note_op(op, args, kwargs)
    if handler is not None:
        return handler(run, op, args, kwargs or _NO_KWARGS)
    return run(op, args, kwargs or _NO_KWARGS, None, ignores_numbers)


def run(
    op: Op, args: Args, kwargs: Kwargs, wanted: Spec | None = None, ignores_numbers: bool = False
) -> Any:
    """Run an op by its plan. `wanted` is a layout in which its result would be most useful."""
    key: list[object] = [id(op), wanted, _default_dtype()]
    shards = _scan(args, key, ignores_numbers, True)
    local_kwargs = _NO_KWARGS
    if kwargs:
        key += kwargs
        local_kwargs = dict(zip(kwargs, _scan(kwargs.values(), key, ignores_numbers), strict=True))
    execution = plans.get(tuple(key))
    if execution is None:
        mesh = mesh_of_call(op, args, kwargs)
        if mesh is None:
            return run_in_parts(op, args, kwargs)
        execution = CachedExecution(_plan(op, args, kwargs, mesh, wanted), Deferred in key)
        with _evicting:
            if len(plans) >= MOST_PLANS:
                del plans[next(iter(plans))]
            plans[tuple(key)] = execution

    form = execution.form
    if form is _FRESH:
        for place, move in execution.local_moves:
            shards[place] = move(shards[place], True)
        local = execution.function(*shards, **local_kwargs)
        spec = execution.spec
        if local.stride() == execution.strides and local.dtype is spec.shard_dtype:
            return wrap(Value(spec, local))
        return wrap(execution.result(local, 0))
    if form is _VIEW and not (base := args[0]._value).is_mirror:
        local = execution.function(*shards, **local_kwargs)
        return wrap_alias(base.view(execution.spec, local, base.offset + execution.shift), args[0])
    if form is _WHOLE:
        return execution.wrap_like_last(execution.function(*shards, **local_kwargs))
    if form is _IN_PLACE:
        execution.function(*shards, **local_kwargs)
        if isinstance(args[0], ShardedTensor):
            mirrors.note_writes((args[0]._value,))
        return args[0]
    if form is _SEVERAL:
        return execution.wrap_several(execution.function(*shards, **local_kwargs))
    if form in _SEVERAL_WRITES and writes_twice(op, args):
        return run_in_parts(op, args, kwargs, one_by_one=True)
    if form is Form.LIST_IN_PLACE:
        execution.function(*shards, **local_kwargs)
        mirrors.note_writes([t._value for t in args[0] if isinstance(t, ShardedTensor)])
        return None
    result = execution.run(args, kwargs, shards, local_kwargs)
    # An operand's layout changed, so another plan applies now.
    return run(op, args, kwargs, wanted, ignores_numbers) if result is NotImplemented else result


def _scan(
    items: Iterable[Any], key: list[object], ignores_numbers: bool, may_defer: bool = False
) -> list[object]:
    """Add all that a plan may depend on to `key`, and return the items with shards for tensors."""
    local_items = []
    for item in items:
        kind = type(item)
        if kind is ShardedTensor or (kind not in _PLAIN and isinstance(item, ShardedTensor)):
            value = item._value
            if value.needs_refresh:
                if value.deferred is not None and may_defer:
                    key.append(Deferred)
                else:
                    value.freshen()
            key.append(value.spec)
            item = value.local
        elif kind in _NUMBERS:
            if not ignores_numbers:
                key.append(item if kind is int else (kind, item))
            elif item and cmath.isfinite(item):
                key.append(kind)
            else:  # Scaling by one of these is not linear.
                key.append((kind, not item))
        elif kind is list or kind is tuple:
            key.append((len(item),))
            item = (_scan_long if len(item) > 8 else _scan)(item, key, ignores_numbers)
        elif item is not None and isinstance(item, Tensor):
            if item.requires_grad:
                leaf_hooks.watch_plain(item)
            if not item.ndim:
                key.append(scalars_are_shared())
            key.append((kind, item.shape, item.stride(), item.dtype) if _is_strided(item) else kind)
        else:
            key.append(kind if kind is torch.Generator else item)
        local_items.append(item)
    return local_items


def _scan_long(items: Sequence[Any], key: list[object], ignores_numbers: bool) -> list[object]:
    """As `_scan`, with no Python loop over an optimizer's lists."""
    kinds = {*map(type, items)}
    if kinds == {ShardedTensor}:
        values = [*map(attrgetter("_value"), items)]
        if not any(map(attrgetter("needs_refresh"), values)):
            key += map(attrgetter("spec"), values)
            return [*map(attrgetter("local"), values)]
    elif kinds == {float} and ignores_numbers and all(items) and cmath.isfinite(sum(items)):
        key += [float] * len(items)
        return [*items]
    return _scan(items, key, ignores_numbers)


def _plan(op: Op, args: Args, kwargs: Kwargs, mesh: Mesh, wanted: Spec | None) -> OpPlan:
    call = Call(op, *map_leaves(lambda tensor: _spec_for(tensor, mesh), (args, kwargs), Tensor))
    if not all(map(_is_strided, leaves((args, kwargs), Tensor))):
        return plan_on_wholes(call)
    try:
        return plan_op(call, wanted)
    except InvalidCall:
        _try_on_zeros(call, next(leaves((args, kwargs), ShardedTensor)).device)
        return plan_on_wholes(call)


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _spec_for(tensor: Tensor, mesh: Mesh) -> Spec:
    if isinstance(tensor, ShardedTensor):
        return tensor._value.spec
    if hasattr(tensor, "placements"):
        raise TypeError("a torch DTensor cannot meet a ShardedTensor; convert with from_dtensor")
    if not _is_strided(tensor):
        return Spec(mesh, (), None, tensor.dtype)
    return Spec(mesh, tensor.shape, None, tensor.dtype, tensor.stride())


def _try_on_zeros(call: Call, device: torch.device) -> None:
    """Raise torch's own error before communicating. Some meta kernels are just too strict."""

    def zeros(spec: Spec) -> Tensor:
        size = extent(spec.shape, spec.strides) if spec.numel else 0
        memory = torch.zeros(size, dtype=spec.dtype, device=device if spec.ndim else "cpu")
        return memory.as_strided(spec.shape, spec.strides)

    args, kwargs = map_leaves(zeros, (call.args, call.kwargs), Spec)
    try:
        call.op(*args, **kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        error.args = (f"{error}\nThis was in {call}",)
        raise error from None
