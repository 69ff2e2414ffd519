"""Conversion to and from torch's DTensor. Where both have the layout, they share memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from tshard._torch import c10d
from tshard._torch.autograd import Context, Function
from tshard.comm.mesh import mesh_of
from tshard.core.from_shards import from_local
from tshard.core.layouts import as_placements
from tshard.core.redistribution import gradient_for, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.propagation.placements import REPLICATE, Partial, Placement, Shard
from tshard.propagation.spec import Shape, Spec
from tshard.propagation.topology import Topology

if TYPE_CHECKING:  # Importing it takes a second.
    from torch.distributed.tensor import DTensor

_COMMON_REDUCTIONS = ("sum", "avg", "max", "min", "product")


def to_dtensor(tensor: ShardedTensor) -> DTensor:
    """Convert a `ShardedTensor` to one of torch's DTensors with the same values.

    Gradients flow through it. If DTensor has the same layout, the two share memory. Otherwise all
    ranks must call this, since the data moves: `groups` and `unit` become a plain `Shard`, and a
    pending norm is carried out.

    Args:
        tensor: The tensor.

    Returns:
        A `torch.distributed.tensor.DTensor` on the same mesh.

    Raises:
        TypeError: If `tensor` is not a `ShardedTensor`.

    Example:
        ```python
        theirs = tshard.to_dtensor(tshard.ones(8, 4, device_mesh=mesh, placements=[Shard(0)]))
        ```
    """
    if not isinstance(tensor, ShardedTensor):
        raise TypeError(f"to_dtensor takes a ShardedTensor, not a {type(tensor).__name__}")
    result: DTensor = _ToDTensor.apply(tensor)
    return result


def from_dtensor(tensor: DTensor) -> ShardedTensor:
    """Convert one of torch's DTensors to a `ShardedTensor` with the same values.

    Gradients flow through it. If tshard has the same layout, the two share memory. Otherwise all
    ranks must call this, since a placement that tshard lacks becomes `Replicate()`.

    Args:
        tensor: A `torch.distributed.tensor.DTensor`.

    Returns:
        A `ShardedTensor` on the same mesh.

    Raises:
        TypeError: If `tensor` is not one of torch's DTensors.

    Example:
        ```python
        state = {name: tshard.from_dtensor(p) for name, p in fsdp_model.named_parameters()}
        ```
    """
    from torch.distributed.tensor import DTensor

    if not isinstance(tensor, DTensor):
        raise TypeError(f"from_dtensor takes a torch DTensor, not a {type(tensor).__name__}")
    result: ShardedTensor = _FromDTensor.apply(tensor)
    return result


class _ToDTensor(Function):
    @staticmethod
    def forward(ctx: Context, tensor: ShardedTensor) -> DTensor:
        from torch.distributed.tensor import DTensor

        spec = spec_of(tensor)
        placements = _their_layout(spec)
        ours = _our_layout(placements, mesh_of(tensor.device_mesh), spec.shape)
        tensor = tensor.redistribute(None, ours)
        return DTensor.from_local(
            to_local(tensor),
            tensor.device_mesh,
            placements,
            shape=tensor.shape,
            stride=tensor.stride(),
        )

    @staticmethod
    def backward(ctx: Context, gradient: Any) -> Tensor:
        return from_dtensor(gradient) if hasattr(gradient, "placements") else gradient


class _FromDTensor(Function):
    @staticmethod
    def forward(ctx: Context, tensor: DTensor) -> ShardedTensor:
        from torch.distributed import tensor as theirs

        mesh, shape = mesh_of(tensor.device_mesh), tuple(tensor.shape)
        placements = list(tensor.placements)
        ours = _our_layout(placements, mesh, shape)
        if ours is None:
            known = (theirs.Shard, theirs.Partial)
            placements = [p if type(p) in known else theirs.Replicate() for p in placements]
            tensor = tensor.redistribute(placements=placements)
            ours = _our_layout(placements, mesh, shape)
        local = tensor.to_local()
        local = local.wait() if hasattr(local, "wait") else local
        result = from_local(local, tensor.device_mesh, ours, False, shape, tensor.stride(), None)
        ctx.spec = spec_of(result)
        return result

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> Tensor:
        return to_dtensor(gradient_for(ctx.spec, gradient))


def _their_layout(spec: Spec) -> list[Any]:
    """The DTensor placements that come closest to a spec's."""
    from torch.distributed import tensor as theirs

    def plain(placement: Placement) -> Any:
        if isinstance(placement, Shard):
            return theirs.Shard(placement.dim)
        if isinstance(placement, Partial) and placement.reduce_op in _COMMON_REDUCTIONS:
            return theirs.Partial(placement.reduce_op)
        return theirs.Replicate()

    layout = [plain(placement) for placement in spec.placements]
    for dim in range(spec.ndim):
        # Two axes on one dim may be FSDP2's strided shard. Keep that if it converts back exactly.
        if len(axes := spec.axes_of(dim)) == 2:
            nested = list(layout)
            nested[axes[0]] = c10d.strided_shard(dim, spec.mesh.shape[axes[1]])
            ours = _our_layout(nested, spec.mesh, spec.shape)
            if ours and all(ours[axis] is spec.placements[axis] for axis in axes):
                layout = nested
    return layout


def _our_layout(placements: list[Any], mesh: Topology, shape: Shape) -> list[Placement] | None:
    """DTensor's placements as tshard's, or None if one has no equal here.

    Besides the plain placements, this knows FSDP2's strided shard: shards of tensor parallel
    shards.
    """
    from torch.distributed import tensor as theirs

    plain = (theirs.Shard, theirs.Replicate, theirs.Partial)
    layout = list(as_placements([p if type(p) in plain else REPLICATE for p in placements], mesh))
    for axis, placement in enumerate(placements):
        if type(placement) in plain:
            continue
        groups, dim = c10d.split_factor(placement), getattr(placement, "dim", None)
        others = [a for a, p in enumerate(placements) if a != axis and getattr(p, "dim", -1) == dim]
        if groups is None or dim is None or len(others) != 1:
            return None
        (outer,) = others
        fits = outer > axis and mesh.shape[outer] == groups and type(placements[outer]) in plain
        if not fits or not shape[dim] or shape[dim] % (groups * mesh.shape[axis]):
            return None
        layout[axis] = Shard(dim, groups=groups)
        layout[outer] = Shard(dim, unit=shape[dim] // groups)
    return layout
