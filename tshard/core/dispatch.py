"""The path of every op: signature, cached plan, local op, wrap.

This is the hot path. The common case has room for one dict lookup, the local call and one wrap.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tshard.core import checking, gradients
from tshard.core.op_plan import plan_op
from tshard.core.shardwise import Form, OpPlan
from tshard.core.tensor import ShardedTensor, mesh_in, wrap, wrap_alias
from tshard.core.value import Value
from tshard.propagation import registry
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.rules.lists import each_pointwise
from tshard.propagation.rules.pointwise import pointwise
from tshard.propagation.schemas import Op, schema_of
from tshard.propagation.spec import Spec

MOST_PLANS = 4096

Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]


class _OpInfo(NamedTuple):
    op: Op  # Kept alive, because its id is the key.
    handler: Handler | None
    ignores_numbers: bool  # Its plan does not depend on the values of its scalars.


_infos: dict[int, _OpInfo] = {}
plans: dict[tuple[Any, ...], OpPlan] = {}
registry.on_change.extend([plans.clear, _infos.clear])

_NUMBERS = {int, float, bool, complex}
_NO_KWARGS: dict[str, Any] = {}
_FRESH, _VIEW, _WHOLE, _IN_PLACE = Form.FRESH, Form.VIEW, Form.WHOLE, Form.IN_PLACE


def _describe(op: Op) -> _OpInfo:
    from tshard.core.special import handler_for  # Its handlers call back into this module.

    ignores_numbers = registry.find_rule(op) in (pointwise, each_pointwise)
    info = _infos[id(op)] = _OpInfo(op, handler_for(op), ignores_numbers)
    return info


def dispatch(
    cls: Any, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    _, handler, ignores_numbers = _infos.get(id(op)) or _describe(op)
    if checking.enabled and cls is not None:
        return _checked(op, args, kwargs or _NO_KWARGS)
    if handler is not None:
        return handler(op, args, kwargs or _NO_KWARGS)
    return run(op, args, kwargs, ignores_numbers)


def run(
    op: Op,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    ignores_numbers: bool = False,
    wanted: Spec | None = None,
) -> Any:
    """Run an op by its plan. `wanted` is a layout in which its result would be most useful."""
    key: list[Any] = [id(op), wanted]
    local_args = _scan(args, key, ignores_numbers)
    local_kwargs = _NO_KWARGS
    if kwargs:
        key += kwargs
        local_kwargs = dict(zip(kwargs, _scan(kwargs.values(), key, ignores_numbers), strict=True))
    plan = plans.get(tuple(key))
    if plan is None:
        plan = plan_op(op, args, kwargs or _NO_KWARGS, wanted)
        if len(plans) >= MOST_PLANS:
            del plans[next(iter(plans))]
        plans[tuple(key)] = plan

    form = plan.form
    if form is _FRESH:
        local = plan.local_op(*local_args, **local_kwargs)
        spec = plan.spec
        if local.stride() == plan.strides and local.dtype is spec.dtype:
            return wrap(Value(spec, local))
        return plan.wrap_result(local, 0)
    if form is _VIEW and (base := args[0])._value.mirror is None:
        local = plan.local_op(*local_args, **local_kwargs)
        return wrap_alias(base._value.view(plan.spec, local), base)
    if form is _WHOLE:
        return plan.wrap_whole(plan.local_op(*local_args, **local_kwargs))
    if form is _IN_PLACE:
        plan.local_op(*local_args, **local_kwargs)
        if type(args[0]) is ShardedTensor:
            args[0]._value.note_write()
        return args[0]
    result = plan.run(args, kwargs or _NO_KWARGS, local_args, local_kwargs)
    # An operand's layout changed, so another plan applies now.
    return run(op, args, kwargs, ignores_numbers, wanted) if result is NotImplemented else result


def _scan(items: Any, key: list[Any], ignores_numbers: bool) -> list[Any]:
    """Add all that a plan may depend on to `key`, and return the items with shards for tensors."""
    local_items = []
    for item in items:
        kind = type(item)
        if kind is ShardedTensor:
            value = item._value
            if value.fragile:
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
            item = _scan(item, key, ignores_numbers)
        elif isinstance(item, Tensor):
            if item.requires_grad:
                gradients.watch_plain(item)
            is_strided = item.layout == torch.strided and not item.is_nested
            key.append((kind, item.shape, item.stride(), item.dtype) if is_strided else Tensor)
        else:
            key.append(kind if kind is torch.Generator else item)
        local_items.append(item)
    return local_items


def _checked(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = list(leaves((args, kwargs), Tensor))
    mesh = mesh_in(next(leaves(tensors, ShardedTensor))._value.spec)
    shown = map_leaves(lambda _: "_", (*args, *kwargs.values()), (Tensor, torch.Generator))
    call = f"{op}{map_leaves(lambda device: device.type, shown, torch.device)}"
    # What is about to be viewed, overwritten or only measured may be uninitialised.
    schema = schema_of(op)
    overwrites = (
        schema.name in ("copy", "fill", "zero") or torch.Tag.nondeterministic_seeded in op.tags
    )
    measures = schema.name.endswith("_like") or schema.name.startswith("new_")
    skipped = tensors[:1] if overwrites or measures or schema.is_view else []
    skipped += leaves([kwargs[name] for name in schema.outs], Tensor)
    checking.before(call, tensors, mesh, unread=skipped)
    return checking.together(call, mesh, lambda: dispatch(None, op, (), args, kwargs))
