"""Moving between layouts, and between sharded and plain tensors, with gradients.

A gradient is a whole value like any other, in whatever layout. So the gradient of one term of a
pending sum is the whole gradient of that sum.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.device_mesh import DeviceMesh

from tshard import events
from tshard.comm.mesh import Mesh, mesh_of
from tshard.core import checking
from tshard.core.layouts import as_placements, make_spec
from tshard.core.tensor import ShardedTensor, mesh_in, spec_of, wrap
from tshard.core.value import Value, settled
from tshard.propagation.placements import REPLICATE, Partial, Placement, Shard
from tshard.propagation.spec import Shape, Spec, dense_strides, stride_order
from tshard.propagation.transfers import detour
from tshard.transfer import Transfer, in_order, transfer_of


@lru_cache(maxsize=1024)
def packed(spec: Spec) -> Spec:
    """The spec of a copy: without gaps, and with its dims nested in the same order."""
    return spec.replace(strides=dense_strides(spec.shape, stride_order(spec.strides)))


def redistribute(
    tensor: ShardedTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Any = None,
    async_op: bool = False,
    dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> ShardedTensor:
    spec: Any = tensor._value.spec
    mesh = spec.mesh
    if device_mesh is not None and device_mesh is not mesh.device_mesh:
        mesh = mesh_of(device_mesh)
    target = target_of(spec, mesh, as_placements(placements, mesh), dtype)
    if checking.enabled:
        checking.before(f"redistribute to {target}", [tensor], mesh)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Redistribute.apply(tensor, target, async_op, backward_dtype)  # type: ignore[no-any-return, no-untyped-call]
    return wrap(moved(tensor._value, target, async_op))


@lru_cache(maxsize=1024)
def target_of(
    spec: Spec, mesh: Mesh, placements: tuple[Placement, ...], dtype: torch.dtype | None
) -> Spec:
    """What `redistribute` makes of a spec."""
    if mesh_in(spec).axes_within(mesh) is None:
        raise ValueError(
            f"redistribute cannot move {spec} from a {spec.mesh} to an unrelated {mesh}; "
            "call full_tensor() and distribute that"
        )
    dtype, strides = dtype or spec.dtype, spec.strides
    return make_spec(
        "redistribute", mesh, spec.shape, placements, dtype, strides, spec.is_parameter
    )


def moved(value: Value, target: Spec, async_op: bool = False) -> Value:
    """The value in another layout: itself if it has that already, and else a copy."""
    if value.fragile:
        value.freshen()
    if value.spec.mesh is not target.mesh:
        value = lifted(value, mesh_in(target))
    spec, local = value.spec, value.local
    if spec.placements == target.placements and spec.dtype is target.dtype:
        return value
    events.cause = "redistribute"
    target, before, transfer = _route(spec, target)
    if before:
        return Value(target, transfer(before([local]), donate=True)[0])
    if async_op:
        return Value.later(target, local, transfer.start(local))
    return Value(target, transfer([local])[0])


@lru_cache(maxsize=1024)
def _route(source: Spec, target: Spec) -> tuple[Spec, Transfer | None, Transfer]:
    """The copy's spec, the transfer to a detour if it needs one, and the transfer from there."""
    target = packed(target)
    whole = detour(source, target)
    before = transfer_of((source, whole)) if whole else None
    return target, before, transfer_of((whole or source, target))


def lifted(value: Value, mesh: Mesh, to_write: bool = False) -> Value:
    """A value on a slice of `mesh`, seen as replicated along the other axes."""
    spec = (settled(value) if to_write else value.freshen()).spec
    axes = mesh_in(spec).axes_within(mesh)
    assert axes is not None
    own = dict(zip(axes, spec.placements, strict=True))
    wider = spec.replace(mesh=mesh, placements=[own.get(axis, REPLICATE) for axis in mesh.axes])
    if not spec.partial_axes:
        return value.view(wider, value.local)
    # Settling counts axes on one mesh, so the two cannot share a root.
    return Value(packed(wider), fit(value.local.clone(), packed(wider)))


def fit(local: Tensor, spec: Spec) -> Tensor:
    """A shard with the strides that its spec promises."""
    geometry = _geometry(spec)
    return in_order(local, *geometry) if geometry else local.new_empty(0)


@lru_cache(maxsize=1024)
def _geometry(spec: Spec) -> tuple[Shape, Shape, torch.dtype] | None:
    here = mesh_in(spec).coordinate
    return None if here is None else (spec.local_shape(here), spec.local_strides(here), spec.dtype)


def laid_out_like(whole: Tensor, like: Spec) -> ShardedTensor:
    """A plain tensor in the layout of `like` if the shapes agree, and else replicated."""
    spec = packed(Spec(like.mesh, whole.shape, None, whole.dtype, whole.stride()))
    value = Value(spec, fit(whole.detach(), spec))
    if spec.shape == like.shape:
        value = moved(value, spec.with_placements(like.replicated(like.partial_axes).placements))
    return wrap(value)


def _as_sharded(gradient: Tensor, mesh: Mesh) -> ShardedTensor:
    if isinstance(gradient, ShardedTensor):
        return gradient
    spec = Spec(mesh, gradient.shape, None, gradient.dtype)
    return _FromLocal.apply(gradient, spec, None)  # type: ignore[no-any-return, no-untyped-call]


def on_mesh(gradient: Tensor, mesh: Mesh) -> ShardedTensor:
    """A gradient on `mesh`, even if it is plain or comes from a larger one."""
    gradient = _as_sharded(gradient, mesh)
    spec = spec_of(gradient)
    axes = None if spec.mesh is mesh else mesh.axes_within(mesh_in(spec))
    if axes is None:
        return gradient
    kept = spec.replicated([axis for axis in range(spec.mesh.ndim) if axis not in axes])
    narrow = kept.replace(mesh=mesh, placements=[kept.placements[axis] for axis in axes])
    local = to_local(redistribute(gradient, None, kept.placements))
    return _FromLocal.apply(local, packed(narrow), None)  # type: ignore[no-any-return, no-untyped-call]


def gradient_for(source: Spec, gradient: Tensor, dtype: torch.dtype | None = None) -> Any:
    """Bring a gradient to its tensor's layout. Where that replicates, a sum may stay pending."""
    gradient = on_mesh(gradient, mesh_in(source))
    spec = spec_of(gradient)
    layout = tuple(gradient_layout(source, spec))
    if layout == spec.placements and dtype is None:
        return gradient
    return redistribute(gradient, None, layout, dtype=dtype)


def gradient_layout(source: Spec, gradient: Spec) -> list[Placement]:
    return [
        own if isinstance(own, Shard) else its if isinstance(its, Partial) else REPLICATE
        for own, its in zip(source.placements, gradient.placements, strict=True)
    ]


class _Redistribute(Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: ShardedTensor, target: Spec, async_op: bool, dtype: torch.dtype | None
    ) -> ShardedTensor:
        ctx.source, ctx.dtype = spec_of(tensor), dtype
        value = moved(tensor._value, target, async_op)
        # Autograd refuses writes to a view made here, but would not see those to a hidden alias.
        return tensor.view_as(tensor) if value is tensor._value else wrap(value)  # type: ignore[return-value]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient_for(ctx.source, gradient, ctx.dtype), None, None, None


def to_local(tensor: ShardedTensor, grad_placements: Any = None) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        return _ToLocal.apply(tensor, grad_placements)  # type: ignore[no-any-return, no-untyped-call]
    return _lend(tensor._value)


def _lend(value: Value) -> Tensor:
    if value.fragile:
        value.freshen()
    (value.root or value).exposed = True
    return value.local.detach()


def terms_averaged(spec: Spec) -> int:
    return spec.mesh.count([a for a in spec.partial_axes if spec.placements[a].is_partial("avg")])


def gradient_spec(spec: Spec, placements: Any) -> Spec:
    if placements is None:
        return packed(spec.replicated(spec.partial_axes))
    given = as_placements(placements, spec.mesh)
    return packed(make_spec("grad_placements", spec.mesh, spec.shape, given, spec.dtype))


class _ToLocal(Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor, grad_placements: Any) -> Tensor:
        local = _lend(tensor._value)
        spec = tensor._value.spec
        ctx.spec = gradient_spec(spec, grad_placements)
        ctx.scale = 1 if grad_placements else terms_averaged(spec)
        return local

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if isinstance(gradient, ShardedTensor):
            gradient = gradient.full_tensor()
        return join(gradient if ctx.scale == 1 else gradient * ctx.scale, ctx.spec), None


class _FromLocal(Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec, grad_placements: Any) -> ShardedTensor:
        ctx.spec, ctx.grad_placements, ctx.like = spec, grad_placements, (local.shape, local.device)
        return join(local.detach(), spec)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        spec, (shape, device) = ctx.spec, ctx.like
        if any(spec.placements[axis].family.reduce_op != "sum" for axis in spec.partial_axes):
            raise RuntimeError(
                f"from_local has no gradient for the terms of {spec}; "
                "stack them with Shard(0) and reduce that tensor instead"
            )
        if spec.mesh.coordinate is None:
            return gradient.new_zeros(()).to_local().new_zeros(shape, device=device), None, None  # type: ignore[attr-defined]
        placements = gradient_spec(spec, ctx.grad_placements).placements
        local = to_local(redistribute(on_mesh(gradient, spec.mesh), None, placements))
        count = 1 if ctx.grad_placements else terms_averaged(spec)
        return (local if count == 1 else local / count).to(device), None, None


def join(local: Tensor, spec: Spec, grad_placements: Any = None) -> ShardedTensor:
    if local.requires_grad and torch.is_grad_enabled():
        return _FromLocal.apply(local, spec, grad_placements)  # type: ignore[no-any-return, no-untyped-call]
    value = Value(spec, fit(local.detach(), spec))
    value.exposed = True
    return wrap(value)
