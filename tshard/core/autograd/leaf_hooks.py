"""Where gradients end up: plain for plain tensors, and in a sharded leaf's own layout.

Along axes that replicate a leaf its gradient stays a pending sum, so micro-batches add up for free.
buckets.py decides when it settles.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from tshard import patches
from tshard._torch import autograd, subclass
from tshard.comm.mesh import mesh_in
from tshard.core.autograd.buckets import Buckets
from tshard.core.redistribution import gradient_for, gradient_layout, on_mesh, redistribute
from tshard.core.tensor import ShardedTensor, spec_of, value_of
from tshard.core.value import Value
from tshard.propagation.placements import REPLICATE, SUM
from tshard.propagation.spec import packed
from tshard.transfer.eager import padded


@unserializable_hook  # type: ignore[untyped-decorator]
def make_plain(gradient: Tensor | None) -> Tensor | None:
    if not isinstance(gradient, ShardedTensor):
        return None
    whole = gradient.full_tensor()
    is_outside = mesh_in(spec_of(gradient)).coordinate is None
    return whole.new_zeros(gradient.shape) if is_outside else whole.clone()


def watch_plain(tensor: Tensor) -> None:
    if torch.is_grad_enabled() and not autograd.has_hook(tensor, make_plain):
        tensor.register_hook(make_plain)


def catch_stray_gradient() -> None:
    """Call where autograd may be storing a sharded gradient.

    A plain leaf can get one without having met a sharded tensor in any op that autograd saw, as
    inside a custom Function.
    """
    leaf = getattr(autograd.running_node(), "variable", None)
    if leaf is not None and not (
        isinstance(leaf, ShardedTensor) or autograd.has_hook(leaf, make_plain)
    ):
        leaf.register_hook(make_plain)  # For later passes.
        leaf.register_post_accumulate_grad_hook(_store_plain)


def _run_backward(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`autograd.grad` stores nothing, so such a gradient is caught as it is returned."""
    gradients = usual(*args, **kwargs)
    if not gradients or not any(isinstance(each, ShardedTensor) for each in gradients):
        return gradients
    inputs = kwargs["inputs"] if "inputs" in kwargs else args[4]
    return tuple(
        make_plain(gradient)
        if isinstance(gradient, ShardedTensor) and type(tensor) in (Tensor, torch.nn.Parameter)
        else gradient
        for tensor, gradient in zip(inputs, gradients, strict=True)
    )


def install() -> None:
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)


def _store_plain(leaf: Tensor) -> None:
    if not isinstance(leaf, ShardedTensor) and (plain := make_plain(leaf.grad)) is not None:
        leaf.grad = plain


def watch_leaf(tensor: ShardedTensor) -> None:
    differentiable = tensor.is_floating_point() or tensor.is_complex()
    must_average = mesh_in(tensor._value.spec).local_axes and not tensor._has_averaging_hook
    is_watched = tensor._has_gradient_hook and not must_average
    if is_watched or not (differentiable and tensor.is_leaf) or tensor.is_inference():
        return
    # Only a tensor that requires a gradient takes a hook, but a frozen one may be thawed.
    required, tensor.requires_grad = tensor.requires_grad, True
    if not tensor._has_gradient_hook:
        tensor.register_post_accumulate_grad_hook(_lay_out_gradient)  # type: ignore[no-untyped-call]
    if must_average:
        hook = unserializable_hook(partial(_averaged, weakref.ref(tensor)))
        tensor.register_hook(hook)  # type: ignore[no-untyped-call]
        tensor._has_averaging_hook = True
    tensor.requires_grad, tensor._has_gradient_hook = required, True


def _averaged(leaf: weakref.ref[ShardedTensor], gradient: Tensor | None) -> Tensor | None:
    """A leaf that met a rank's own batch outside its block gets that rank's own gradient."""
    tensor = leaf()
    if tensor is not None and tensor._collector is not None:
        return tensor._collector.before_accumulating(tensor, gradient)
    if tensor is None or gradient is None:
        return None
    own = tensor._value.spec
    if isinstance(gradient, ShardedTensor) and gradient._value.spec.mesh is own.mesh:
        is_ready = tensor._holds_gradient or gradient._value.spec.placements == own.placements
        if is_ready:
            return None
    return redistribute(on_mesh(gradient, mesh_in(own)), None, own.placements)


def _lay_out_gradient(leaf: ShardedTensor) -> None:
    if leaf._collector is not None:
        leaf._collector.after_accumulating(leaf)
        return
    gradient, own = leaf.grad, leaf._value.spec
    if gradient is None or gradient.layout != torch.strided or gradient is leaf._given_gradient():
        return  # One that the user gave may have aliases, so it stays as it is.
    if (
        not isinstance(gradient, ShardedTensor)
        or gradient.requires_grad
        or gradient._value.spec.mesh is not own.mesh
    ):
        gradient = gradient_for(own, gradient)
        subclass.set_gradient(leaf, gradient)
    spec = spec_of(gradient)
    if spec.placements == own.placements:
        return
    value, buckets = value_of(gradient), mesh_in(own).own(Buckets)
    if spec.sum_dtype and spec.shard_dtype is spec.dtype:
        # A parameter's gradient is summed in its own dtype, whatever dtype the products had.
        value = gradient._value = Value(
            packed(spec.replace(sum_dtype=None)), Value.fit(value.local, packed(spec))
        )
    if spec.ndim == 1 and own.is_replicated and spec.shard_axes and _can_pad(value):
        # A norm's weight on split features: a place in the bucket costs less than a gather.
        terms = packed(
            value.spec.with_placements([SUM if p.is_shard() else p for p in spec.placements])
        )
        value = gradient._value = Value(terms, padded(value.local, value.spec, terms))
        spec = terms
    (value.root or value).as_gradient().wire_dtype = leaf._settings.reduce_dtype
    target = packed(value.spec.with_placements(gradient_layout(own, spec)))
    if target.placements != spec.placements and not leaf._holds_gradient:
        value = gradient._value = buckets.send_off(value, target)
    root = value.root or value
    if root.spec.partial_axes and not leaf._holds_gradient:
        root.may_reopen, root.as_gradient().wire_dtype = True, leaf._settings.reduce_dtype
        buckets.add(leaf, root)


def _can_pad(value: Value) -> bool:
    sums = all(not p.is_partial() or p.is_partial("sum") for p in value.spec.placements)
    return sums and not value.is_traced and mesh_in(value.spec).coordinate is not None


def reopen(gradient: Tensor, term: Tensor) -> bool:
    """Before `gradient += term`, make a settled gradient pending again if the term is."""
    if not (isinstance(gradient, ShardedTensor) and isinstance(term, ShardedTensor)):
        return False
    value, theirs = gradient._value, term._value.spec
    root = value.root or value
    is_held = root.terms is not None or root.mirrors is not None or root.spec.partial_axes
    if is_held or not root.may_reopen or autograd.backward_pass_id() < 0:
        return False
    placements = tuple(
        its if own is REPLICATE and its.is_partial("sum") else own
        for own, its in zip(root.spec.placements, theirs.placements, strict=True)
    )
    if placements == root.spec.placements:
        return False
    spec = root.spec.with_placements(placements)
    root.hold(spec, root.moved_shard(spec, "adding to a gradient"))
    return True
