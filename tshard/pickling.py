"""Pickle and `torch.save`.

A replicated tensor is stored as a plain one, which opens anywhere. No rank holds the whole of any
other, so that is refused, unless the user asks for a file for each rank.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from tshard.comm.mesh import mesh_in, mesh_like
from tshard.core.scalars import settle_if_reduced
from tshard.core.tensor import ShardedTensor, users_attributes, value_of, wrap
from tshard.core.value import Value
from tshard.propagation.placements import Partial, Replicate, Shard
from tshard.propagation.spec import Spec, dense_strides, stride_order
from tshard.transfer.eager import in_order

VERSION = 1
_KINDS = {kind.__name__: kind for kind in (Partial, Replicate, Shard)}


_stores_shards = ContextVar("stores_shards", default=False)


@contextmanager
def pickle_shards() -> Iterator[None]:
    """A context in which `torch.save` and pickle store this rank's shard of each tensor.

    Give each rank a file of its own. It opens only on the same rank of the same mesh, so prefer
    `save_checkpoint`, which loads on any.

    Example:
        ```py
        with tshard.pickle_shards():
            torch.save(model.state_dict(), f"model-rank{dist.get_rank()}.pt")
        ```
    """
    token = _stores_shards.set(True)
    try:
        yield
    finally:
        _stores_shards.reset(token)


def reduce(tensor: ShardedTensor, protocol: int) -> object:
    if _stores_shards.get():
        return _reduce_shard(tensor)
    settle_if_reduced(tensor._value)
    value = value_of(tensor)
    mesh = mesh_in(value.spec)
    cut_axes = *value.spec.shard_axes, *value.spec.partial_axes
    if mesh.count(cut_axes) > 1 or mesh.coordinate is None:
        raise TypeError(
            f"this rank holds only a part of {value.spec}, so a file of it would lose the rest. On "
            "every rank, call tshard.save_checkpoint, or save tshard.full_state_dict(model) or "
            "full_tensor(). For a file for each rank, save inside `with tshard.pickle_shards()`"
        )
    plain = value.local.detach().to(tensor.dtype).requires_grad_(tensor.requires_grad)
    if tensor._is_marked_parameter:
        plain = nn.Parameter(plain, tensor.requires_grad)
    vars(plain).update(users_attributes(tensor))
    return plain.__reduce_ex__(protocol)


def _reduce_shard(tensor: ShardedTensor) -> tuple[Any, ...]:
    value = value_of(tensor)
    spec, mesh = value.spec, mesh_in(value.spec)
    fields = {
        "mesh": (mesh.device_type, mesh.shape, mesh.ranks, mesh.names),
        "coordinate": mesh.coordinate,
        "shape": spec.shape,
        "strides": dense_strides(spec.shape, stride_order(spec.strides)),
        "placements": [(type(p).__name__, *vars(p).values()) for p in spec.placements],
        "requires_grad": tensor.requires_grad,
        "is_parameter": tensor._is_param,
        "attributes": users_attributes(tensor),
    }
    return rebuild, (VERSION, value.local.to(spec.dtype), fields)


def rebuild(version: int, local: Tensor, fields: dict[str, Any]) -> ShardedTensor:
    """Stored files name this function, so it must stay where it is."""
    if version > VERSION:
        raise ValueError(f"this tensor was saved in format {version}; upgrade tshard to load it")
    mesh, saved_at = mesh_like(*fields["mesh"]), fields["coordinate"]
    placements = [_KINDS[name](*values) for name, *values in fields["placements"]]
    spec = Spec(mesh, fields["shape"], placements, local.dtype, fields["strides"])
    here = mesh.coordinate
    if here is not None:
        axes = (*spec.shard_axes, *spec.partial_axes)
        if saved_at is None or any(here[axis] != saved_at[axis] for axis in axes):
            raise ValueError(
                f"this is the shard of {spec} at mesh coordinate {saved_at}, not at {here}; let "
                "each rank load the file that it saved, or use a checkpoint"
            )
        local = in_order(local, spec.local_shape(here), spec.local_strides(here), spec.dtype)
    value = Value(spec, local)
    value.exposed = True  # `copy.copy` and shared storages leave the shard with other owners.
    tensor = wrap(value).requires_grad_(fields["requires_grad"])
    if fields["is_parameter"]:
        tensor._is_param = True
    vars(tensor).update(fields.get("attributes", {}))
    return tensor


torch.serialization.add_safe_globals([rebuild])
