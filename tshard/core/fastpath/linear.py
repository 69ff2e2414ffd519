"""`linear` in one trip to Python, where torch would make twelve with its backward.

It is a cache in front of the engine, which plans the ops that torch breaks `linear` into. If none
of those moves anything, the shards' own `linear` gives the same shard.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from tshard._torch import autograd, subclass
from tshard._torch.autograd import Context, Function
from tshard.comm.mesh import mesh_in
from tshard.core.dispatch.eager import MOST_PLANS
from tshard.core.dispatch.op_plan import plan_op, repeating_axes
from tshard.core.fastpath import arithmetic
from tshard.core.tensor import ShardedTensor, value_of, wrap
from tshard.core.value import Value
from tshard.propagation import registry
from tshard.propagation.call import Call, InvalidCall, to_meta
from tshard.propagation.schemas import Op
from tshard.propagation.spec import Spec

aten = torch.ops.aten
_VIEW, _T, _MM = aten.view.default, aten.t.default, aten.mm.default
_linear = torch.nn.functional.linear
_spec, _shard, _requires_grad = map(attrgetter, ("spec", "local", "requires_grad"))


class _Result(NamedTuple):
    spec: Spec
    strides: tuple[int, ...]  # Of its shard.

    def holding(self, shard: Tensor) -> ShardedTensor:
        spec, strides = self
        fits = shard.stride() == strides and shard.dtype is spec.shard_dtype
        return wrap(Value(spec, shard if fits else Value.fit(shard, spec)))


@lru_cache(MOST_PLANS)
def _after(op: Op, *args: object) -> Spec | None:
    """The result's spec, if every rank just runs the op on its shards."""
    if None in args or op in registry.user_rules:
        return None
    try:
        plan = plan_op(Call(op, [[*arg] if type(arg) is tuple else arg for arg in args], {}))
    except InvalidCall:
        return None
    if plan.moved or plan.selection is None or repeating_axes(plan):
        return None
    result = plan.selection.output_specs[0]
    return result if all(spec.is_even for spec in (*plan.targets, result)) else None


def _rows(spec: Spec) -> Spec | None:
    if not (spec.numel and spec.shape[-1] > 1 and to_meta(spec).is_contiguous()):
        return None
    return spec if spec.ndim == 2 else _after(_VIEW, spec, (-1, spec.shape[-1]))


def _result(rows: Spec | None, shape: tuple[int, ...]) -> _Result | None:
    spec = rows if len(shape) == 2 else _after(_VIEW, rows, shape)
    here = mesh_in(spec).coordinate if spec else None
    return _Result(spec, spec.local_strides(here)) if spec and here is not None else None


@lru_cache(MOST_PLANS)
def _plan_forward(x: Spec, weight: Spec, *bias: Spec) -> _Result | None:
    if any(spec.mesh is not x.mesh or spec.dtype is not x.dtype for spec in (weight, *bias)):
        return None
    is_plain = x.dtype.is_floating_point and not mesh_in(x).local_axes
    if not (is_plain and x.ndim >= weight.ndim == 2 and _rows(weight)):
        return None
    if any(spec.shape != weight.shape[:1] for spec in bias):
        return None
    product = _after(aten.addmm.default if bias else _MM, *bias, _rows(x), _after(_T, weight))
    return _result(product, (*x.shape[:-1], weight.shape[0]))


@lru_cache(MOST_PLANS)
def _plan_backward(gradient: Spec, x: Spec, weight: Spec) -> tuple[_Result | None, ...]:
    rows = _rows(gradient) if gradient.mesh is x.mesh else None
    of_x, of_weight = _after(_MM, rows, weight), _after(_MM, _after(_T, rows), _rows(x))
    return _result(of_x, x.shape), _result(of_weight, weight.shape)


registry.on_change.extend(cache.cache_clear for cache in (_after, _plan_forward, _plan_backward))


def linear(usual: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: object = None) -> Tensor:
    is_ours = type(x) is type(weight) is ShardedTensor and type(bias) in (ShardedTensor, type(None))
    if not is_ours or arithmetic.are_off() or subclass.changes_products():
        return usual(x, weight, bias)
    tensors: Any = (x, weight) if bias is None else (x, weight, bias)
    values = [*map(value_of, tensors)]
    result = _plan_forward(*map(_spec, values))
    if result is None:
        return usual(x, weight, bias)
    if not (is_grad_enabled() and any(map(_requires_grad, tensors))):
        return result.holding(_linear(*map(_shard, values)))
    if autograd.current_pack_hook() is not None:  # A recomputation must save what forward did.
        return usual(x, weight, bias)
    found: Tensor = _Linear.apply((result, values), *tensors)
    return found


class _Linear(Function):
    @staticmethod
    def forward(ctx: Context, planned: tuple[_Result, list[Value]], *tensors: Tensor) -> Tensor:
        result, values = planned
        x, weight = tensors[:2]
        ctx.save_for_backward(
            x if weight.requires_grad else None, weight if x.requires_grad else None
        )
        ctx.specs = values[0].spec, values[1].spec
        ctx.set_materialize_grads(False)
        return result.holding(_linear(*map(_shard, values)))

    @staticmethod
    def backward(ctx: Context, gradient: Any) -> tuple[Tensor | None, ...]:
        wanted = autograd.wanted_gradients(ctx)
        if gradient is None:
            return (None,) * (1 + len(wanted))
        x, weight = ctx.saved_tensors
        found = None
        if type(gradient) is ShardedTensor and not (is_grad_enabled() or arithmetic.are_off()):
            found = _on_shards(gradient, x, weight, ctx.specs, wanted)
        return None, *(found or _op_by_op(gradient, x, weight, wanted))


def _on_shards(
    gradient: ShardedTensor, x: Any, weight: Any, specs: tuple[Spec, Spec], wanted: list[bool]
) -> list[Tensor | None] | None:
    value = value_of(gradient)
    saved = [None if tensor is None else value_of(tensor) for tensor in (x, weight)]
    now = [each.spec if each else spec for each, spec in zip(saved, specs, strict=True)]
    of_x, of_weight = _plan_backward(value.spec, *now)
    if of_x is None or of_weight is None or subclass.changes_products():
        return None
    found: list[Tensor | None] = [None] * len(wanted)
    if wanted[0] and saved[1]:
        found[0] = of_x.holding(value.local.matmul(saved[1].local))
    if wanted[1] and saved[0]:
        rows = value.local.flatten(0, -2)
        found[1] = of_weight.holding(rows.t().mm(saved[0].local.flatten(0, -2)))
    if any(wanted[2:]):
        found[2] = gradient.flatten(0, -2).sum(0)
    return found


def _op_by_op(gradient: Tensor, x: Any, weight: Any, wanted: list[bool]) -> list[Tensor | None]:
    """In torch's own order, since a rank under a dispatch mode must send what the others do."""
    rows = gradient.flatten(0, -2)
    steps = lambda: rows.mm(weight), lambda: rows.t().mm(x.flatten(0, -2)), lambda: rows.sum(0)
    found = {i: steps[i]() for i in ((0, 1, 2) if wanted[2:] else (1, 0)) if wanted[i]}
    if 0 in found:
        found[0] = found[0].reshape(*gradient.shape[:-1], -1)
    return [found.get(i) for i in range(len(wanted))]


def install() -> None:
    subclass.catch_for_subclasses(aten.linear.default, linear)
