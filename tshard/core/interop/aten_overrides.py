"""Ops whose kernels touch memory, or choose a back end, before dispatch could reach a subclass.

They are caught above autograd, on a dispatch key that plain tensors do not have.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tshard._torch import subclass
from tshard.comm.mesh import mesh_in
from tshard.core.redistribution import on_mesh, redistribute
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.placements import REPLICATE, Shard
from tshard.propagation.schemas import Op, composite_kernel

aten = torch.ops.aten


def _torchs_own(op: Op, *args: object) -> object:
    kernel = composite_kernel(op)
    assert kernel is not None
    return kernel(*args)


def _split_at_tensor(tensor: Tensor, indices: Tensor, dim: int = 0) -> object:
    whole = indices.full_tensor() if isinstance(indices, ShardedTensor) else indices
    return _torchs_own(aten.tensor_split.tensor_indices_or_sections, tensor, whole, dim)


def _can_take_data(tensor: Tensor, other: Tensor) -> object:
    """After `plain.data = sharded` the plain tensor would point at no memory."""
    if isinstance(other, ShardedTensor) and not isinstance(tensor, ShardedTensor):
        return False
    return _torchs_own(aten._has_compatible_shallow_copy_type.default, tensor, other)


def _recur(op: Op, *args: object) -> object:
    """The libraries' recurrent layers are opaque, so sharded ones run cell by cell."""
    if not any(spec_of(tensor).shard_axes for tensor in leaves(args, ShardedTensor)):
        return _torchs_own(op, *args)
    sequence, state, *rest = args
    if isinstance(sequence, ShardedTensor):  # A cell adds into what it makes of its state.
        spec, samples = spec_of(sequence), 0 if rest[-1] else 1  # By `batch_first`.
        layout = [Shard(1) if p.is_shard(samples) else REPLICATE for p in spec.placements]
        mesh = mesh_in(spec)

        def by_sample(start: Tensor) -> Tensor:
            maker = sequence._value.maker_for(start.shape)
            return redistribute(on_mesh(start, mesh, maker), mesh, layout)

        state = map_leaves(by_sample, state, Tensor)
    with subclass.without_cudnn_and_mkldnn():
        return _torchs_own(op, sequence, state, *rest)


_RECURRENT = aten.gru.input, aten.lstm.input, aten.rnn_relu.input, aten.rnn_tanh.input

OVERRIDES: dict[Op, Callable[..., object]] = {
    aten.tensor_split.tensor_indices_or_sections: _split_at_tensor,
    aten._has_compatible_shallow_copy_type.default: _can_take_data,
    **{op: partial(_recur, op) for op in _RECURRENT},
}


def _if_sharded(
    own: Callable[..., object], usual: Callable[..., object], *args: object, **kwargs: object
) -> object:
    is_ours = next(leaves(args, ShardedTensor), None) is not None
    return (own if is_ours else usual)(*args, **kwargs)


def install() -> None:
    for op, own in OVERRIDES.items():
        subclass.catch_for_subclasses(op, partial(_if_sharded, own))
