"""Moving between layouts, and between sharded and plain tensors, with gradients.

A gradient is a whole value like any other, in whatever layout. So the gradient of one term of a
pending sum is the whole gradient of that sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import torch
from torch import Tensor

from tshard._torch import dynamo
from tshard._torch.autograd import Context, Function
from tshard.comm.agreement import CHECKS_EVERY_OP
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core import mirrors, rank_check
from tshard.core.layouts import Placements, as_placements, make_spec
from tshard.core.tensor import ShardedTensor, spec_of, value_of, wrap
from tshard.core.value import Maker, Value, settled, started
from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import REPLICATE, Layout, Partial, Placement, Shard
from tshard.propagation.spec import Spec, packed
from tshard.propagation.transfers import detour
from tshard.transfer import sizes

_AVERAGE = Partial("avg")


def redistribute(
    tensor: ShardedTensor,
    mesh: Mesh | None = None,
    placements: Placements = None,
    async_op: bool = False,
    dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> ShardedTensor:
    value = value_of(tensor)
    mesh = mesh or mesh_in(value.spec)
    target = target_of(value.spec, mesh, as_placements(placements, mesh), dtype)
    if CHECKS_EVERY_OP and not value.is_traced:
        rank_check.before(f"redistribute to {target}", [tensor], mesh)
    if value.is_traced or is_differentiated(tensor):
        result: ShardedTensor = _Redistribute.apply(tensor, target, async_op, backward_dtype)
        return result
    return wrap(moved(value, target, async_op))


def is_differentiated(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


@lru_cache(maxsize=1024)
def target_of(spec: Spec, mesh: Mesh, placements: Layout, dtype: torch.dtype | None) -> Spec:
    """What `redistribute` makes of a spec."""
    if mesh_in(spec).axes_within(mesh) is None:
        raise ValueError(
            f"redistribute cannot move {spec} from a {spec.mesh} to an unrelated {mesh}; "
            "call full_tensor() and distribute that"
        )
    kept = spec.strides, spec.is_parameter
    target = packed(
        make_spec("redistribute", mesh, spec.shape, placements, dtype or spec.dtype, *kept)
    )
    return target.replace(sum_dtype=spec.sum_dtype) if target.dtype is spec.dtype else target


def moved(value: Value, target: Spec, async_op: bool = False) -> Value:
    """A fresh value in another layout: itself if it has that already, and else a copy."""
    if value.spec.mesh is not target.mesh:
        value = lifted(value, mesh_in(target))
    spec = value.spec
    # A graph's input is settled only inside it, so an alias would come out pending.
    may_alias = not value.is_traced or (value.root or value).terms is None
    if spec.placements == target.placements and spec.dtype is target.dtype and may_alias:
        return value
    target = packed(target)
    halfway = detour(spec, target) if target.partial_axes else None
    if halfway:
        value = value.maker(halfway, value.moved_shard(halfway, "redistribute"))
    elif async_op and not value.is_traced:  # In a graph the compiler decides when to wait.
        return started(value, target, "redistribute")
    shards = value.transfer([value], [target], "redistribute", donate=halfway is not None)
    return value.maker(target, shards[0])


def lifted(value: Value, mesh: Mesh, to_write: bool = False) -> Value:
    """A value on a slice of `mesh`, seen as replicated along the other axes."""
    root = value.root or value
    spec = (settled(value) if to_write else value).spec
    axes = mesh_in(spec).axes_within(mesh)
    assert axes is not None
    own = dict(zip(axes, spec.placements, strict=True))
    wider = spec.replace(mesh=mesh, placements=[own.get(axis, REPLICATE) for axis in mesh.axes])
    if spec.partial_axes:  # Settling counts axes on one mesh, so the two cannot share a root.
        return value.maker(packed(wider), value.fit(value.local.clone(), packed(wider)))
    root.may_reopen = root.terms is not None  # For the same reason the view cannot follow it.
    view = value.view(wider, value.local, value.offset)
    view.anchor = None
    return view


def laid_out_like(tensor: Tensor, like: Spec) -> ShardedTensor:
    """A plain tensor in the layout of `like` if the shapes agree, and else replicated."""
    if isinstance(tensor, ShardedTensor):
        return tensor
    spec = packed(Value.whole(tensor, mesh_in(like)).spec)
    value = Value(spec, Value.fit(tensor.detach(), spec))
    if spec.shape == like.shape:
        value = moved(value, spec.with_placements(like.without_terms().placements))
    return wrap(value)


def resized_like(tensor: Tensor, like: Spec) -> ShardedTensor:
    """As `laid_out_like`, but a tensor that only grew or shrank along its dims is cut alike too."""
    if tensor.ndim == like.ndim and not isinstance(tensor, ShardedTensor):
        with suppress(LayoutError):  # Its groups or units no longer divide it.
            like = Spec(like.mesh, tensor.shape, like.placements, like.dtype)
    return laid_out_like(tensor, like)


def on_mesh(gradient: Tensor, mesh: Mesh, maker: Maker = Value) -> ShardedTensor:
    """A gradient on `mesh`, even if it is plain, or comes from a larger one or a rank's batch."""
    if mesh.local_axes and is_ranks_own(gradient, mesh):
        return _as_term(gradient, mesh, maker)
    if not isinstance(gradient, ShardedTensor):
        return join(gradient, Spec(mesh, sizes.hints(gradient.shape), None, gradient.dtype), maker)
    spec = gradient._value.spec
    axes = None if spec.mesh is mesh else mesh.axes_within(mesh_in(spec))
    if axes is None:
        return gradient
    kept = spec_of(gradient).replicated([a for a in range(spec.mesh.ndim) if a not in axes])
    narrow = kept.replace(mesh=mesh, placements=[kept.placements[axis] for axis in axes])
    local = to_local(redistribute(gradient, None, kept.placements))
    return join(local, packed(narrow.replace(sum_dtype=None)), maker)


def on_whole_mesh(tensor: Tensor, mesh: Mesh) -> ShardedTensor:
    """A plain tensor, or one on a slice of `mesh`, as replicated along the other axes."""
    found = on_mesh(tensor, mesh)
    its = mesh_in(spec_of(found))
    if its is mesh:
        return found
    own = dict(zip(its.axes_within(mesh) or (), found.placements, strict=True))
    return redistribute(found, mesh, [own.get(axis, REPLICATE) for axis in mesh.axes])


def is_ranks_own(tensor: Tensor, mesh: Mesh) -> bool:
    """Whether a tensor may differ along the mesh's local axes."""
    if not isinstance(tensor, ShardedTensor):
        return True
    its = mesh_in(tensor._value.spec)
    return not its.local_axes and its.shape != mesh.shape


def _as_term(gradient: Tensor, mesh: Mesh, maker: Maker) -> ShardedTensor:
    layout: list[Placement] = [REPLICATE] * mesh.ndim
    if isinstance(gradient, ShardedTensor):
        inner = spec_of(gradient := on_mesh(gradient, mesh.inner())).without_terms()
        for axis, placement in zip(mesh.inner_axes, inner.placements, strict=True):
            layout[axis] = placement
        local = to_local(redistribute(gradient, None, inner.placements))
    else:
        local = gradient.to_dense()
    return join(
        local, terms_of(Spec(mesh, sizes.hints(gradient.shape), layout, local.dtype)), maker
    )


@lru_cache(maxsize=1024)
def terms_of(spec: Spec) -> Spec:
    """Each rank's own gradient of a tensor that the local axes replicate is one to average."""
    axes = mesh_in(spec).local_axes
    pairs = enumerate(spec.placements)
    return spec.with_placements([_AVERAGE if a in axes and p is REPLICATE else p for a, p in pairs])


def gradient_for(
    source: Spec, gradient: Tensor, dtype: torch.dtype | None = None, maker: Maker = Value
) -> ShardedTensor:
    """Bring a gradient to its tensor's layout. Where that replicates, a sum may stay pending."""
    gradient = on_mesh(gradient, mesh_in(source), maker)
    spec = value_of(gradient).spec
    layout = gradient_layout(source, spec)
    if layout == spec.placements and dtype is None:
        return gradient
    return redistribute(gradient, None, layout, dtype=dtype)


def gradient_layout(source: Spec, gradient: Spec) -> Layout:
    return tuple(
        own if isinstance(own, Shard) else its if isinstance(its, Partial) else REPLICATE
        for own, its in zip(source.placements, gradient.placements, strict=True)
    )


class _Redistribute(Function):
    @staticmethod
    def forward(
        ctx: Context, tensor: ShardedTensor, target: Spec, async_op: bool, dtype: torch.dtype | None
    ) -> Tensor:
        value = value_of(tensor)
        ctx.source, ctx.dtype, ctx.maker = value.spec, dtype, value.maker
        result = moved(value, target, async_op)
        # Autograd refuses writes to a view made here, but would not see those to a hidden alias.
        return torch.ops.aten.alias(tensor) if result is value else wrap(result)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient_for(ctx.source, gradient, ctx.dtype, ctx.maker), None, None, None


def redistribute_all(
    tensors: Sequence[ShardedTensor], layouts: Sequence[Layout]
) -> list[ShardedTensor]:
    """As `redistribute` on one mesh, but they share collectives, and so do their gradients."""
    results, moves = list(tensors), {}
    for i, (tensor, layout) in enumerate(zip(tensors, layouts, strict=True)):
        spec = value_of(tensor).spec
        target = target_of(spec, mesh_in(spec), layout, None)
        if spec.placements != target.placements and not target.partial_axes:
            moves[i] = target
        else:  # Its gradient must come back in this layout, too.
            results[i] = redistribute(tensor, None, layout)
    if moves:
        found = _RedistributeAll.apply([*moves.values()], *(tensors[i] for i in moves))
        for i, tensor in zip(moves, found, strict=True):
            results[i] = tensor
    return results


class _RedistributeAll(Function):
    @staticmethod
    def forward(ctx: Context, targets: list[Spec], *tensors: ShardedTensor) -> tuple[Tensor, ...]:
        values = [*map(value_of, tensors)]
        ctx.sources = [(value.spec, value.maker) for value in values]
        ctx.set_materialize_grads(False)
        shards = values[0].transfer(values, targets, "attention along sharded positions")
        moved = zip(values, targets, shards, strict=True)
        results = [wrap(value.maker(spec, shard)) for value, spec, shard in moved]
        pairs = zip(results, tensors, strict=True)
        ctx.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given, layouts = [], []
        for gradient, (source, maker) in zip(gradients, ctx.sources, strict=True):
            if gradient is not None:
                given.append(on_mesh(gradient, mesh_in(source), maker))
                layouts.append(gradient_layout(source, value_of(given[-1]).spec))
        moved = iter(redistribute_all(given, layouts))
        return None, *(None if gradient is None else next(moved) for gradient in gradients)


def to_local(tensor: ShardedTensor, grad_placements: Placements = None) -> Tensor:
    if tensor._value.is_traced or is_differentiated(tensor):
        local: Tensor = _ToLocal.apply(tensor, grad_placements)
        return local
    local = _lend(tensor)
    mirrors.note_loan(tensor._value, local)
    return local


def _lend(tensor: ShardedTensor) -> Tensor:
    local = value_of(tensor).lend(tensor)
    return local if local.dtype is tensor.dtype else local.to(tensor.dtype)


def terms_averaged(spec: Spec) -> int:
    """The divisor of a term's gradient. Along local axes the mean is taken later, at the leaf."""
    averaged = [axis for axis in spec.partial_axes if spec.placements[axis].is_partial("avg")]
    return spec.mesh.count([axis for axis in averaged if axis not in mesh_in(spec).local_axes])


def gradient_spec(spec: Spec, placements: Placements) -> Spec:
    if placements is None:
        return packed(spec.without_terms())
    given = as_placements(placements, spec.mesh)
    return packed(make_spec("grad_placements", spec.mesh, spec.shape, given, spec.dtype))


class _ToLocal(Function):
    @staticmethod
    def forward(ctx: Context, tensor: ShardedTensor, grad_placements: Placements) -> Tensor:
        local, spec = _lend(tensor), spec_of(tensor)
        ctx.spec, ctx.maker = gradient_spec(spec, grad_placements), tensor._value.maker
        ctx.spec = ctx.spec if grad_placements else terms_of(ctx.spec)
        ctx.scale = 1 if grad_placements else terms_averaged(spec)
        return local

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        if isinstance(gradient, ShardedTensor):
            gradient = gradient.full_tensor()
        gradient = gradient if ctx.scale == 1 else gradient * ctx.scale
        return join(gradient, ctx.spec, ctx.maker), None


def join(
    local: Tensor, spec: Spec, maker: Maker = Value, grad_placements: Placements = None
) -> ShardedTensor:
    """The tensor of which `local` is this rank's shard."""
    if maker is not Value or is_differentiated(local):
        tensor: ShardedTensor = _FromLocal.apply(local, spec, maker, grad_placements)
        return tensor
    return _joined(local, spec, maker)


def _joined(local: Tensor, spec: Spec, maker: Maker) -> ShardedTensor:
    if maker is not Value:
        dynamo.keep_collectives_in_forward()  # Backward may meet no other op on sharded tensors.
    fit = Value.fit if maker is Value else sizes.fit
    value = maker(spec, fit(local.detach(), spec))
    value.exposed = value.is_borrowed = True
    return wrap(value)


def require_summed(spec: Spec) -> None:
    if any(isinstance(p, Partial) and p.family.reduce_op != "sum" for p in spec.placements):
        raise RuntimeError(
            f"from_local has no gradient for the terms of {spec}; "
            "stack them with Shard(0) and reduce that tensor instead"
        )


class _FromLocal(Function):
    @staticmethod
    def forward(
        ctx: Context, local: Tensor, spec: Spec, maker: Maker, grad_placements: Placements
    ) -> Tensor:
        ctx.spec, ctx.maker, ctx.grad_placements = spec, maker, grad_placements
        ctx.like = local.shape, local.device
        return _joined(local, spec, maker)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        spec, (shape, device) = ctx.spec, ctx.like
        require_summed(spec)
        if spec.mesh.coordinate is None:
            return torch.zeros(shape, dtype=spec.dtype, device=device), None, None, None
        placements = gradient_spec(spec, ctx.grad_placements).placements
        local = to_local(redistribute(on_mesh(gradient, spec.mesh, ctx.maker), None, placements))
        count = 1 if ctx.grad_placements else terms_averaged(spec)
        return (local if count == 1 else local / count).to(device), None, None, None
