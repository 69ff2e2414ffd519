"""Where gradients end up: plain for plain tensors, and in a sharded leaf's own layout.

Along axes that replicate a leaf its gradient stays a pending sum, so micro-batches add up for free.
The gradients of one backward pass then settle together, when the first of them is read.
"""

from __future__ import annotations

import weakref
from collections import deque

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from tshard import events
from tshard._torch import autograd
from tshard.core.conversions import gradient_for, gradient_layout, moved, packed
from tshard.core.tensor import ShardedTensor, mesh_in, spec_of
from tshard.core.value import Value
from tshard.propagation.placements import REPLICATE
from tshard.propagation.spec import Spec
from tshard.transfer import transfer_of


class _Bucket(dict[Value, None]):
    """An ordered set, which its members keep alive."""


_open_bucket: tuple[int, weakref.ref[_Bucket]] | None = None
_in_flight: deque[Value] = deque()


@unserializable_hook  # type: ignore[untyped-decorator]
def _make_plain(gradient: Tensor | None) -> Tensor | None:
    if not isinstance(gradient, ShardedTensor):
        return None
    whole = gradient.full_tensor()
    is_outside = mesh_in(spec_of(gradient)).coordinate is None
    return whole.new_zeros(gradient.shape) if is_outside else whole.clone()


def watch_plain(tensor: Tensor) -> None:
    if torch.is_grad_enabled() and not autograd.has_hook(tensor, _make_plain):
        tensor.register_hook(_make_plain)


def watch_leaf(tensor: ShardedTensor) -> None:
    differentiable = tensor.is_floating_point() or tensor.is_complex()
    if (
        tensor._has_gradient_hook
        or not (differentiable and tensor.is_leaf)
        or tensor.is_inference()
    ):
        return
    # Only a tensor that requires a gradient takes a hook, but a frozen one may be thawed.
    required, tensor.requires_grad = tensor.requires_grad, True
    tensor.register_post_accumulate_grad_hook(_lay_out_gradient)  # type: ignore[no-untyped-call]
    tensor.requires_grad, tensor._has_gradient_hook = required, True


def _lay_out_gradient(leaf: ShardedTensor) -> None:
    gradient, own = leaf.grad, leaf._value.spec
    if gradient is None or gradient.layout != torch.strided:
        return
    if (
        not isinstance(gradient, ShardedTensor)
        or gradient.requires_grad
        or gradient._value.spec.mesh is not own.mesh
    ):
        gradient = leaf.grad = gradient_for(own, gradient)
    spec = spec_of(gradient)
    if spec.placements != own.placements:
        target = packed(spec.with_placements(gradient_layout(own, spec)))
        if target.placements != spec.placements:
            gradient._value = _send_off(gradient._value.freshen(), target)
    root = gradient._value.root or gradient._value
    root.is_gradient = True
    if root.spec.partial_axes:
        _add_to_bucket(root)


def _send_off(value: Value, target: Spec) -> Value:
    """Start the move and let backward go on. Each one in flight holds a whole gradient."""
    _wait_for_gradients()
    autograd.after_backward(_wait_for_gradients)
    events.cause = "bringing a gradient to its parameter's layout"
    finish = transfer_of((value.spec, target)).start(value.local)
    _in_flight.append(Value.later(target, value.local, finish))
    return _in_flight[-1]


def _wait_for_gradients() -> None:
    while _in_flight:
        _in_flight.popleft().freshen()


def _add_to_bucket(root: Value) -> None:
    global _open_bucket
    this_pass = autograd.backward_pass_id()
    bucket = _open_bucket[1]() if _open_bucket and _open_bucket[0] == this_pass else None
    if not bucket:
        bucket = _Bucket()
        _open_bucket = this_pass, weakref.ref(bucket)
    if root.bucket is not None:
        del root.bucket[root]
    root.bucket = bucket
    bucket[root] = None


def reopen(gradient: Tensor, term: Tensor) -> bool:
    """Before `gradient += term`, make a settled gradient pending again if the term is."""
    if not (isinstance(gradient, ShardedTensor) and isinstance(term, ShardedTensor)):
        return False
    value, theirs = gradient._value, term._value.spec
    if not (value.root or value).is_gradient or autograd.backward_pass_id() < 0:
        return False
    placements = tuple(
        its if own is REPLICATE and its.is_partial("sum") else own
        for own, its in zip(value.spec.placements, theirs.placements, strict=True)
    )
    if placements == value.spec.placements or value.spec.partial_axes:
        return False
    gradient._value = moved(value, value.spec.with_placements(placements))
    return True
