"""Where a tensor that all ranks share meets one of a rank's own batch, it is gathered first.

The result is then that rank's own, too. So is its gradient, which is averaged where it reaches a
shared tensor again. That is also right for plain tensors that happen to be equal on all ranks.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from tshard._torch import dynamo
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.autograd import leaf_hooks
from tshard.core.dispatch.execution import Args, Kwargs
from tshard.core.redistribution import is_ranks_own, lifted, moved
from tshard.core.tensor import ShardedTensor, value_of, wrap
from tshard.core.value import Value
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.schemas import Op, schema_of
from tshard.propagation.spec import Spec, packed


class _OptimizerStep:
    is_running = False


optimizer_step = _OptimizerStep()


def scalars_are_shared() -> bool:
    """Whether a plain 0-d tensor is an optimizer's rate or scale, and so the same on all ranks.

    Anywhere else it may be a rank's own loss. A compiled step runs no hook that would tell.
    """
    is_in_step = optimizer_step.is_running or dynamo.is_making_graph()
    return is_in_step and not torch.is_grad_enabled()


def _is_shared(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor) and bool(mesh_in(tensor._value.spec).local_axes)


def meets_own_batch(op: Op, args: Args, kwargs: Kwargs) -> bool:
    tensors = list(leaves((args, kwargs), Tensor))
    shared = [t._value.spec for t in tensors if isinstance(t, ShardedTensor) and _is_shared(t)]
    if not shared:
        return False
    schema = schema_of(op)
    given = dict(zip(schema.arguments, args, strict=False)) | kwargs
    if any(map(_is_shared, leaves([given.get(name) for name in schema.written], Tensor))):
        return False  # As when a state dict is loaded: what is written counts as replicated.
    own = [tensor for tensor in tensors if is_ranks_own(tensor, mesh_in(shared[0]))]
    is_state = all(spec.ndim and not spec.is_parameter for spec in shared)
    return any(tensor.ndim or not (is_state and scalars_are_shared()) for tensor in own)


def run_on_own_batch(op: Op, args: Args, kwargs: Kwargs) -> object:
    def gathered(tensor: ShardedTensor) -> Tensor:
        if not _is_shared(tensor):
            return tensor
        value = value_of(tensor)
        mesh = mesh_in(value.spec)
        value = moved(value, value.spec.without_terms().replicated(mesh.local_axes)).freshen()
        if not is_sharded_inside(value.spec):
            return value.local
        with dynamo.untraced():
            spec = inner_spec(value.spec)
        return wrap(value.maker(spec, value.local))

    args, kwargs = map_leaves(gathered, (args, kwargs), ShardedTensor)
    return op(*args, **kwargs)


@lru_cache(maxsize=1024)
def is_sharded_inside(spec: Spec) -> bool:
    mesh = mesh_in(spec)
    return any(mesh.shape[axis] > 1 and axis in mesh.inner_axes for axis in spec.shard_axes)


@lru_cache(maxsize=1024)
def inner_spec(spec: Spec) -> Spec:
    """What one program holds of a tensor, as it sees that."""
    mesh = mesh_in(spec)
    assert mesh.coordinate is not None
    shape = spec.replicated(mesh.inner_axes).local_shape(mesh.coordinate)
    layout = [spec.placements[axis] for axis in mesh.inner_axes]
    inner = spec.replace(mesh=mesh.inner(), shape=shape, placements=layout)
    return inner if shape == spec.shape else packed(inner)


def move_to_variant(leaf: ShardedTensor, mesh: Mesh) -> None:
    """Put a leaf on the same ranks with other local axes."""
    value = value_of(leaf)
    if value.spec.mesh is not mesh:
        wider = lifted(value, mesh, to_write=True)
        leaf._value = Value(wider.spec, wider.local)
        leaf._value.exposed = True
        leaf_hooks.watch_leaf(leaf)
