"""`redistribute`, `to_local` and `from_local` in a graph, with the gradients of eager mode."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tshard._torch import dynamo
from tshard.comm.mesh import Mesh, mesh_of
from tshard.compiling import sizes
from tshard.compiling.sizes import Sizes, Untraceable
from tshard.compiling.transfer import Held, copy_of, move
from tshard.compiling.value import Traced, value_of, whole, wrap
from tshard.core import joining
from tshard.core.conversions import (
    gradient_layout,
    gradient_spec,
    packed,
    target_of,
    terms_averaged,
)
from tshard.core.layouts import as_placements, make_spec
from tshard.core.tensor import ShardedTensor, mesh_in
from tshard.propagation.spec import Spec
from tshard.propagation.transfers import detour

_ready: set[Mesh] = set()
named_meshes: dict[str, Mesh] = {}


@cache
def name_of(mesh: Mesh) -> str:
    """Graphs hold this rank's coordinate and the names of its groups."""
    members = mesh.coordinate is not None
    groups = [mesh.device_mesh.get_group(axis).group_name for axis in mesh.axes if members]
    name = repr((mesh.device_type, mesh.shape, mesh.ranks, mesh.names, mesh.coordinate, groups))
    named_meshes[name] = mesh
    return name


def prepared(mesh: Mesh) -> Mesh:
    """Make all its groups now: a graph that comes from a cache names them, but makes none."""
    if mesh.coordinate is None:
        raise Untraceable(
            f"on a rank outside the {mesh}",
            "call the function only where device_mesh.get_coordinate() is not None",
        )
    if mesh not in _ready:
        with dynamo.untraced():
            for chosen in range(1, 2**mesh.ndim):
                axes = tuple(axis for axis in mesh.axes if chosen >> axis & 1)
                if all(mesh.shape[axis] > 1 for axis in axes):
                    mesh.group(axes)
        _ready.add(mesh)
    return mesh


def _mesh_of(device_mesh: Any) -> Mesh:
    with dynamo.untraced():
        return prepared(mesh_of(dynamo.real_object(device_mesh)))


def redistribute(
    tensor: ShardedTensor,
    device_mesh: Any = None,
    placements: Any = None,
    async_op: bool = False,
    dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> ShardedTensor:
    """The compiler decides when to wait, so `async_op` changes nothing."""
    spec = value_of(tensor).spec
    mesh = mesh_in(spec) if device_mesh is None else _mesh_of(device_mesh)
    target = target_of(spec, mesh, as_placements(placements, mesh), dtype)
    return _Redistribute.apply(tensor, target, backward_dtype)  # type: ignore[no-any-return, no-untyped-call]


class _Redistribute(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, target: Spec, dtype: torch.dtype | None) -> Tensor:
        value = value_of(tensor).freshen()
        ctx.source, ctx.dtype = value.spec, dtype
        if value.spec.mesh is not target.mesh:
            value = value.lifted(mesh_in(target))
        held = value.shown if value.spec.placements == target.placements else value.now
        if held is value_of(tensor).now and held.spec is target:
            return tensor.view_as(tensor)
        if halfway := detour(held.spec, target):
            held = move(held, packed(halfway))
        return wrap(Traced(copy_of(held, packed(target))))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gradient = _on_mesh(gradient, mesh_in(ctx.source))
        layout = gradient_layout(ctx.source, value_of(gradient).now.spec)
        return redistribute(gradient, None, layout, dtype=ctx.dtype), None, None


def _on_mesh(gradient: Tensor, mesh: Mesh) -> ShardedTensor:
    """A gradient on `mesh`, even if it is plain or comes from a larger one."""
    if not isinstance(gradient, ShardedTensor):
        return _join(gradient, whole(gradient, mesh).spec, gradient.shape)
    spec = value_of(gradient).now.spec
    axes = mesh.axes_within(mesh_in(spec))
    if spec.mesh is mesh or axes is None:
        return gradient
    kept = spec.replicated([axis for axis in range(spec.mesh.ndim) if axis not in axes])
    narrow = kept.replace(mesh=mesh, placements=[kept.placements[axis] for axis in axes])
    return _join(to_local(redistribute(gradient, None, kept.placements)), narrow, gradient.shape)


def to_local(tensor: ShardedTensor, grad_placements: Any = None) -> Tensor:
    return _ToLocal.apply(tensor, grad_placements)  # type: ignore[no-any-return, no-untyped-call]


def full_tensor(tensor: ShardedTensor, grad_placements: Any = None) -> Tensor:
    return to_local(redistribute(tensor), grad_placements)


class _ToLocal(Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor, grad_placements: Any) -> Tensor:
        spec, ctx.shape, shard = value_of(tensor).freshen().shown
        ctx.spec = gradient_spec(spec, grad_placements)
        ctx.scale = 1 if grad_placements else terms_averaged(spec)
        return shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if isinstance(gradient, ShardedTensor):
            gradient = gradient.full_tensor()
        gradient = gradient if ctx.scale == 1 else gradient * ctx.scale
        return _join(gradient, ctx.spec, ctx.shape), None


def _join(local: Tensor, spec: Spec, shape: Sequence[Any], gradient: Any = None) -> ShardedTensor:
    dynamo.keep_collectives_in_forward()  # Backward may meet no other op on sharded tensors.
    spec = packed(spec)
    return _FromLocal.apply(local, spec, sizes.conformed(spec, shape), gradient)  # type: ignore[no-any-return, no-untyped-call]


class _FromLocal(Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec, shape: Sizes, grad_placements: Any) -> Tensor:
        ctx.spec, ctx.grad_placements = spec, grad_placements
        return wrap(Traced(Held(spec, shape, sizes.fit(local.detach(), spec))))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        spec = ctx.spec
        if any(spec.placements[axis].family.reduce_op != "sum" for axis in spec.partial_axes):
            raise RuntimeError(
                f"from_local has no gradient for the terms of {spec}; "
                "stack them with Shard(0) and reduce that tensor instead"
            )
        placements = gradient_spec(spec, ctx.grad_placements).placements
        local = to_local(redistribute(_on_mesh(gradient, spec.mesh), None, placements))
        count = 1 if ctx.grad_placements else terms_averaged(spec)
        return local if count == 1 else local / count, None, None, None


def from_local(local: Tensor, device_mesh: Any, *args: Any) -> ShardedTensor:
    """Dynamo steps through this, and puts a single call in its graph."""
    _allow_in_graph()
    if not dynamo.GRAPHS_HOLD_MESHES:
        device_mesh = _name_for_graph(device_mesh)
    return _from_local(local, device_mesh, *args)


@dynamo.run_while_tracing
def _name_for_graph(device_mesh: Any) -> str:
    return name_of(_mesh_of(device_mesh))


@dynamo.run_while_tracing
def _allow_in_graph() -> None:
    """Not on import, because importing Dynamo takes seconds."""
    torch.compiler.allow_in_graph(_from_local)


def _from_local(
    local: Tensor,
    device_mesh: Any,
    placements: Any,
    run_check: bool,
    shape: Any,
    stride: Any,
    grad_placements: Any,
) -> ShardedTensor:
    if isinstance(device_mesh, str):
        device_mesh = named_meshes[device_mesh].device_mesh
    if isinstance(local, ShardedTensor) or not dynamo.is_traced(local):
        return joining.from_local(
            local, device_mesh, placements, run_check, shape, stride, grad_placements
        )
    if run_check:
        raise Untraceable("from_local(run_check=True)", "pass the whole's shape instead")
    mesh = _mesh_of(device_mesh)
    assert mesh.coordinate is not None
    layout = as_placements(placements, mesh)
    if mesh.device_type != local.device.type:
        local = local.to(mesh.device)
    if shape is None:
        shape = joining.even_whole(local.shape, layout, mesh)
    strides = None if stride is None else sizes.hints(stride)
    spec = make_spec("from_local", mesh, sizes.hints(shape), layout, local.dtype, strides)
    expected = sizes.local_shape(spec, sizes.conformed(spec, shape), mesh.coordinate)
    if tuple(local.shape) != expected:
        raise ValueError(
            f"from_local: the shard of {spec} at mesh coordinate {mesh.coordinate} has shape "
            f"{list(expected)}, not {list(local.shape)}; split the whole as torch.chunk does"
        )
    return _join(local, spec, shape, grad_placements)
