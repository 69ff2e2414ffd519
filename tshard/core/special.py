"""Ops that a rule cannot describe, because they are about aliasing, metadata or Python values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tshard import events
from tshard._torch import autograd
from tshard.comm import collectives
from tshard.core import randomness
from tshard.core.conversions import laid_out_like
from tshard.core.dispatch import Handler, run
from tshard.core.overrides import OVERRIDES
from tshard.core.tensor import ShardedTensor, become, mesh_in, spec_of, wrap, wrap_alias
from tshard.core.value import Value, is_dense, settled
from tshard.kernels.boxes import extent
from tshard.local.networks import PickedGradient
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.schemas import Op, composite_kernel, functional_form, schema_of
from tshard.propagation.spec import Spec

aten = torch.ops.aten
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_by_name: dict[str, Handler] = {}


def handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _by_name.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def handler_for(op: Op) -> Handler | None:
    schema, composite = schema_of(op), composite_kernel(op)
    if op in OVERRIDES:
        return lambda op, args, kwargs: OVERRIDES[op](*args, **kwargs)
    if op.namespace == "c10d":
        return _communicate
    if op is aten.add.Tensor:
        return _add
    if composite:  # Autograd unfolds these, except in inference mode and below a decomposition.
        return lambda op, args, kwargs: composite(*args, **kwargs)
    if schema.outs:
        return _write_out
    if torch.Tag.inplace_view in op.tags or schema.name in ("resize", "resize_as", "set"):
        return _view_in_place if schema.written else None
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _draw
    return _by_name.get(schema.name)


def _first_spec(args: Args, kwargs: Kwargs) -> Spec:
    return spec_of(next(leaves((args, kwargs), ShardedTensor)))


def _draw(op: Op, args: Args, kwargs: Kwargs) -> Any:
    schema = schema_of(op)
    given = schema.defaults | dict(zip(schema.arguments, args, strict=False)) | kwargs
    if given.get("dropout_p", 1) and not next(leaves(given, ShardedTensor)).is_meta:
        randomness.check_generators(op, mesh_in(_first_spec(args, kwargs)), given.get("generator"))
    return run(op, args, kwargs)


def _communicate(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """A user's own collective writes without saying so, which only a whole tensor survives."""
    for tensor in leaves((args, kwargs), ShardedTensor):
        if spec_of(tensor).shard_axes:
            raise TypeError(f"{op} cannot take {spec_of(tensor)}; pass to_local() or full_tensor()")
    plain = map_leaves(lambda t: settled(t._value).local, (args, kwargs), ShardedTensor)
    return op(*plain[0], **plain[1])


@handles("detach")
def _detach(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    return wrap_alias(args[0]._value, args[0])


@handles("_conj _neg_view")
def _lazy_flip(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """Shards carry no lazy flags, so these views hold the changed values."""
    value = settled(args[0]._value)
    flip = torch.conj_physical if op is aten._conj.default else torch.neg
    return wrap_alias(value.mirrored(value.spec, flip), args[0])


@handles("as_strided")
def _as_strided(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """Addresses mean something only where the whole storage can be laid out as on one device."""
    tensor, size, stride, *rest = args
    offset, value = next(iter(rest), None), settled(tensor._value)
    spec = value.spec
    is_storage = spec.nbytes == (value.root or value).spec.nbytes
    reach = (offset or 0) + extent(size, stride) if math.prod(size) else 0
    if not is_dense(spec) or reach > spec.numel or not (offset is None or is_storage):
        raise RuntimeError(
            f"as_strided({size}, {stride}, {offset}) reaches into storage that {spec} does not "
            "cover; call contiguous() or clone() first, or use the tensor that it is a view of"
        )
    whole = value if spec.is_replicated and value.local.stride() == spec.strides else None
    events.cause = "as_strided"
    whole = whole or value.mirrored(spec.replicated())
    local = whole.local
    if mesh_in(spec).coordinate is not None:
        local = local.as_strided(size, stride, local.storage_offset() + (offset or 0))
    return wrap_alias(whole.view(Spec(spec.mesh, size, None, spec.dtype, stride), local), tensor)


def _view_in_place(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    tensor, name = args[0], schema_of(op).name
    if name == "resize_as":
        return tensor.resize_(args[1].shape, **kwargs)  # type: ignore[no-any-return]
    if not isinstance(tensor, ShardedTensor) or (
        name == "set" and op is not aten.set_.source_Tensor
    ):
        raise RuntimeError(
            f"{op} cannot share storage between {_first_spec(args, kwargs)} and a plain tensor; "
            "use copy_ instead"
        )
    if name == "resize":
        result = _resized(tensor, args[1], kwargs.get("memory_format"))
    elif name == "set":
        result = args[1]
        if not isinstance(result, ShardedTensor):
            result = laid_out_like(result, spec_of(tensor))
    else:
        functional = functional_form(op)
        assert functional is not None
        result = functional(*args, **kwargs)
    become(tensor, result._value)
    return tensor


def _resized(tensor: ShardedTensor, size: list[int], memory_format: Any) -> Any:
    if list(tensor.shape) == size and memory_format is None:
        return tensor
    if math.prod(size) <= tensor.numel() and memory_format is None:
        return tensor.as_strided(size, torch.empty(size, device="meta").stride())
    whole = tensor.full_tensor().clone().resize_(size, memory_format=memory_format)
    return laid_out_like(whole, spec_of(tensor))


def _write_out(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """`out=`: compute as usual and copy, so each destination keeps its layout."""
    names = schema_of(op).outs
    outs = list(leaves([kwargs[name] for name in names], Tensor))
    inputs = {name: item for name, item in kwargs.items() if name not in names}
    functional, results = functional_form(op), None
    # A destination's dtype can change how an op computes, and random ops fill it as it lies.
    if functional and torch.Tag.nondeterministic_seeded not in op.tags:
        results = list(leaves(functional(*args, **inputs), Tensor))
    if results is None or [t.dtype for t in results] != [t.dtype for t in outs]:
        results = _run_whole(op, args, kwargs)
    for out, result in zip(outs, results, strict=True):
        if out.shape != result.shape and isinstance(out, ShardedTensor):
            if not isinstance(result, ShardedTensor):
                result = laid_out_like(result, spec_of(out))
            become(out, result._value)
        else:
            out.resize_(result.shape).copy_(result)
    returned = [kwargs[name] for name in schema_of(op).returned if name]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)


def _run_whole(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Run an `out=` op into plain scratch tensors, and return those."""

    def scratch(out: Tensor) -> Tensor:
        return torch.empty_strided(out.shape, out.stride(), dtype=out.dtype, device=out.device)

    outs = {name: map_leaves(scratch, kwargs[name], Tensor) for name in schema_of(op).outs}
    if torch.Tag.nondeterministic_seeded in op.tags:
        randomness.check_generators(op, mesh_in(_first_spec(args, kwargs)), kwargs.get("generator"))
    kwargs = kwargs | outs
    if next(leaves((args, kwargs), ShardedTensor), None) is None:
        op(*args, **kwargs)
    else:
        run(op, args, kwargs)
    return list(leaves(outs, Tensor))


@handles("equal allclose")
def _compare(op: Op, args: Args, kwargs: Kwargs) -> bool | None:
    first, second = args[:2]
    if op is aten.equal.default and first.shape != second.shape:
        return False
    agree = torch.eq(first, second) if op is aten.equal.default else aten.isclose(*args, **kwargs)
    events.cause = str(op)
    return collectives.tell_outsiders(agree.all().item(), mesh_in(spec_of(agree)))  # type: ignore[arg-type]


@handles("is_same_size")
def _same_size(op: Op, args: Args, kwargs: Kwargs) -> bool:
    return bool(args[0].shape == args[1].shape)


@handles("is_pinned record_stream")
def _about_memory(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op(args[0]._value.freshen().local, *args[1:], **kwargs)


@handles("_index_put_impl index index_put")
def _index(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Turn masks into positions, which have a rule. To fill by a mask needs no positions."""
    tensor, indices, *rest = args
    if not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return run(op, args, kwargs)
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            positions.append(index)
            continue
        end = len(positions) + index.ndim
        if index.ndim == 0 or index.shape != tensor.shape[len(positions) : end]:
            return run(op, args, kwargs)  # Torch explains the mismatch.
        is_alone = sum(other is not None for other in indices) == 1
        if is_alone and rest and rest[0].ndim == 0 and not any(rest[1:2]):
            mask = index.bool().view(*index.shape, *[1] * (tensor.ndim - end))
            fill = tensor.masked_fill_ if schema_of(op).written else tensor.masked_fill
            return fill(mask, rest[0])
        positions += index.nonzero().unbind(1)
    return op(tensor, positions, *rest, **kwargs)


@handles("embedding_dense_backward")
def _embedding_gradient(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """No operand says how the table is sharded, so ask autograd where this gradient is going."""
    table = next(iter(autograd.leaves_of_running_node()), None)
    wanted = spec_of(table) if isinstance(table, ShardedTensor) else None
    fits = wanted and wanted.mesh is _first_spec(args, kwargs).mesh and wanted.shape[0] == args[2]
    return run(op, args, kwargs, wanted=wanted if fits else None)


def _add(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Autograd adds label smoothing's gradient to the loss's. The sum too needs no building."""
    for first, second in (args, args[::-1]):
        if type(first) is ShardedTensor and type(first._value.pending) is PickedGradient:
            spec = first._value.spec
            alike = isinstance(second, ShardedTensor) and not kwargs and second.shape == spec.shape
            if alike and second.stride(-1) == 0 and second.dtype == spec.dtype:
                rows = spec.replicated(spec.axes_of(spec.ndim - 1)).placements
                uniform = second[..., 0].redistribute(first.device_mesh, rows).to_local()
                return wrap(Value.later(spec, uniform, first._value.pending.smoothed(uniform)))
    return run(op, args, kwargs, True)


@handles("_log_softmax_backward_data")
def _cross_entropy_gradient(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Straight from a loss, the gradient is one number per row, and every rank knows it."""
    gradient, log_probs, dim, dtype = args
    picked = gradient._value.pending if isinstance(gradient, ShardedTensor) else None
    if isinstance(picked, PickedGradient) and isinstance(log_probs, ShardedTensor):
        value = log_probs._value.freshen()
        if value.spec is gradient._value.spec and dim % log_probs.ndim == log_probs.ndim - 1:
            local = picked.through_log_softmax(value.local, dtype)
            return wrap(Value(value.spec.replace(dtype=dtype), local))
    return run(op, args, kwargs)
