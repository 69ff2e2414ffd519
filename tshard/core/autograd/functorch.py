"""`redistribute`, `from_local` and `to_local` under forward-mode differentiation and torch.func.

All three are linear, so one function serves as its own tangent, and its transpose as its gradient.
Plain autograd has its own in conversions.py, because torch calls this kind far more slowly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import autograd, objects
from tshard._torch.autograd import Context, Function
from tshard.comm.mesh import mesh_in, mesh_of
from tshard.core import from_shards, redistribution
from tshard.core.layouts import Placements, as_placements
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.propagation.placements import REPLICATE, Placement, Shard
from tshard.propagation.spec import Spec, packed

Kind = Literal["move", "join", "part"]
_TRANSPOSES: dict[Kind, Kind] = {"move": "move", "join": "part", "part": "join"}


class _Map(NamedTuple):
    """Moves a tensor to `spec`, joins shards into that, or takes this rank's part of that."""

    kind: Kind
    spec: Spec
    gradient_spec: Spec
    scale: float = 1
    gradient_scale: float = 1

    def __call__(self, tensor: Tensor) -> Tensor:
        spec, mesh = self.spec, mesh_in(self.spec)
        if self.kind == "join":
            local = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor
            result: Tensor = redistribution.join(local.clone(), packed(spec))
        else:
            sharded = redistribution.on_mesh(tensor, mesh)
            moved = redistribution.redistribute(sharded, mesh, spec.placements, dtype=spec.dtype)
            result = (moved if self.kind == "move" else redistribution.to_local(moved)).clone()
        return result if self.scale == 1 else result * self.scale

    def transposed(self) -> _Map:
        kind = _TRANSPOSES[self.kind]
        return _Map(kind, self.gradient_spec, self.spec, self.gradient_scale, self.scale)

    def batched(self, size: int) -> _Map:
        def widened(spec: Spec) -> Spec:
            layout = _renumbered(spec, {dim: dim + 1 for dim in range(spec.ndim)})
            return Spec(spec.mesh, (size, *spec.shape), layout, spec.dtype)

        return self._replace(spec=widened(self.spec), gradient_spec=widened(self.gradient_spec))


def _renumbered(spec: Spec, dims: dict[int, int]) -> list[Placement]:
    layout = list(spec.placements)
    for axis, old in enumerate(layout):
        if isinstance(old, Shard):
            layout[axis] = (
                Shard(dims[old.dim], old.groups, old.unit) if old.dim in dims else REPLICATE
            )
    return layout


class _Linear(Function):
    """It takes its map in a `partial`, since torch.func would take a tuple apart."""

    @staticmethod
    def forward(tensor: Tensor, held: partial[Tensor]) -> Tensor:
        return held(tensor)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, partial[Tensor]], output: Tensor) -> None:
        ctx.map = inputs[1].func

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        return _apply(ctx.map.transposed(), gradient), None

    @staticmethod
    def jvp(ctx: Context, tangent: Tensor, _: None) -> Tensor:
        return _apply(ctx.map, tangent)

    @staticmethod
    def vmap(
        info: Context, dims: tuple[int, None], tensor: Tensor, held: Context
    ) -> tuple[Tensor, int]:
        return _apply(held.func.batched(info.batch_size), tensor.movedim(dims[0], 0)), 0


def _apply(linear: _Map, tensor: Tensor) -> ShardedTensor:
    result: ShardedTensor = _Linear.apply(tensor, partial(linear))  # type: ignore[arg-type, misc]
    return result


def shown_spec(tensor: Tensor) -> Spec | None:
    """The spec of a sharded tensor, or of torch.func's wrapper around one."""
    inner, dims = autograd.unwrapped(tensor)
    if not isinstance(inner, ShardedTensor):
        return None
    spec = spec_of(inner)
    layout = _renumbered(spec, {old: new for new, old in enumerate(dims)})
    return Spec(spec.mesh, tensor.shape, layout, spec.dtype)


def _spec(tensor: Tensor) -> Spec:
    spec = shown_spec(tensor)
    assert spec is not None
    return spec


def redistribute(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> ShardedTensor:
    spec = _spec(tensor)
    mesh = mesh_of(device_mesh) if device_mesh else mesh_in(spec)
    target = redistribution.target_of(spec, mesh, as_placements(placements, mesh), forward_dtype)
    return _apply(_Map("move", target, spec.without_terms()), tensor)


def to_local(tensor: Tensor, *, grad_placements: Placements = None) -> Tensor:
    spec = _spec(tensor)
    scale = 1 if grad_placements else redistribution.terms_averaged(spec)
    gradient_spec = redistribution.gradient_spec(spec, grad_placements)
    return _apply(_Map("part", spec, gradient_spec, 1, scale), tensor)


def full_tensor(tensor: Tensor, *, grad_placements: Placements = None) -> Tensor:
    return to_local(redistribute(tensor), grad_placements=grad_placements)


def from_local(
    local: Tensor,
    device_mesh: DeviceMesh | None,
    placements: Placements,
    run_check: bool,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
    grad_placements: Placements,
) -> ShardedTensor:
    if not isinstance(local, Tensor) or shown_spec(local):
        raise TypeError(f"from_local takes a plain tensor, not {local!r}")
    with autograd.outside_transforms():
        like = torch.empty(local.shape, dtype=local.dtype, device="meta")
        spec = spec_of(
            from_shards.from_local(like, device_mesh, placements, run_check, shape, stride, None)
        )
    if local.requires_grad:
        redistribution.require_summed(spec)
    count = 1 if grad_placements else redistribution.terms_averaged(spec)
    gradient_spec = redistribution.gradient_spec(spec, grad_placements)
    return _apply(_Map("join", spec, gradient_spec, 1, 1 / count), local)


class _IfSharded:
    """A member that a tensor has only if it is torch.func's wrapper around a sharded one."""

    def __init__(self, get: Callable[[Tensor], object]) -> None:
        self.get = get

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, tensor: Tensor | None, owner: type) -> object:
        if tensor is None:
            return None  # Torch reads every member of its class, and skips what it cannot call.
        if not (autograd.is_transforming() and shown_spec(tensor)):
            raise AttributeError(f"'{owner.__name__}' object has no attribute '{self.name}'")
        return self.get(tensor)


class MembersOfWrappers:
    """Inside torch.func every tensor is of torch's own class, so that class needs these."""

    __slots__ = ()
    placements = _IfSharded(lambda tensor: _spec(tensor).placements)
    device_mesh = _IfSharded(lambda tensor: mesh_in(_spec(tensor)).device_mesh)
    redistribute = _IfSharded(lambda tensor: partial(redistribute, tensor))
    to_local = _IfSharded(lambda tensor: partial(to_local, tensor))
    full_tensor = _IfSharded(lambda tensor: partial(full_tensor, tensor))


def install() -> None:
    objects.add_base_to_tensor(MembersOfWrappers)
