"""Ops that a rule cannot describe, because they are about aliasing, metadata or Python values."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from tshard._torch import autograd, dynamo
from tshard.comm import agreement
from tshard.comm.comparisons import check_generators
from tshard.comm.mesh import mesh_in
from tshard.core import mirrors, scalars
from tshard.core.autograd import leaf_hooks
from tshard.core.dispatch import shifted_cat
from tshard.core.dispatch.execution import Args, Kwargs
from tshard.core.interop.aten_overrides import OVERRIDES
from tshard.core.redistribution import laid_out_like, moved
from tshard.core.tensor import ShardedTensor, become, spec_of, value_of, wrap, wrap_alias
from tshard.core.value import Value, settled
from tshard.kernels.boxes import extent
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.placements import REPLICATE, Shard
from tshard.propagation.schemas import Op, composite_kernel, functional_form, schema_of
from tshard.propagation.spec import Spec
from tshard.transfer.sizes import Untraceable, hint, hints

aten = torch.ops.aten


class Run(Protocol):
    """Runs an op by its plan, eagerly or in a trace."""

    def __call__(self, op: Op, args: Args, kwargs: Kwargs, wanted: Spec | None = None) -> Any: ...


Handler = Callable[[Run, Op, Args, Kwargs], object]

_by_name: dict[str, Handler] = {}


def handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _by_name.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def handler_for(op: Op) -> Handler | None:
    # Autograd unfolds composites, except in inference mode and below a decomposition.
    schema, kernel = schema_of(op), OVERRIDES.get(op) or composite_kernel(op)
    if op.namespace in ("c10d", "_c10d_functional"):
        return _communicate
    if kernel:
        return lambda run, op, args, kwargs: kernel(*args, **kwargs)
    if schema.outs:
        return _write_out
    if torch.Tag.inplace_view in op.tags or schema.name in ("resize", "resize_as", "set"):
        return _view_in_place if schema.written else None
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _draw
    return _by_name.get(schema.name)


def _first(args: Args, kwargs: Kwargs) -> Value:
    tensor: ShardedTensor = next(leaves((args, kwargs), ShardedTensor))
    return tensor._value


def _draw(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    schema = schema_of(op)
    given = schema.defaults | dict(zip(schema.arguments, args, strict=False)) | kwargs
    if not given.get("dropout_p", 1) or (first := _first(args, kwargs)).local.is_meta:
        return run(op, args, kwargs)

    def check() -> None:
        generator = None if first.is_traced else given.get("generator")
        with dynamo.untraced() if first.is_traced else nullcontext():
            check_generators(op, mesh_in(first.spec), generator)

    if "dropout_p" not in given:
        check()
        return run(op, args, kwargs)
    # Each shard of attention draws its own masks, so only replicas need equal generators.
    result = run(op, args, kwargs)
    if REPLICATE in spec_of(next(leaves(result, ShardedTensor))).placements:
        check()
    return result


def _communicate(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    """A user's own collective writes without saying so, which only a whole tensor survives."""
    for tensor in leaves((args, kwargs), ShardedTensor):
        if tensor._value.is_traced:
            raise Untraceable(f"{op} on {spec_of(tensor)}", "pass to_local() or full_tensor()")
        if spec_of(tensor).shard_axes:
            raise TypeError(f"{op} cannot take {spec_of(tensor)}; pass to_local() or full_tensor()")
    plain = map_leaves(lambda t: settled(t._value).local, (args, kwargs), ShardedTensor)
    return op(*plain[0], **plain[1])


@handles("detach")
def _detach(run: Run, op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    leaf_hooks.catch_stray_gradient()
    return wrap_alias(args[0]._value, args[0])


@handles("new_empty_strided")
def _new_gradient(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    """Autograd copies a gradient into one of these, unless it can `detach` it."""
    leaf_hooks.catch_stray_gradient()
    return run(op, args, kwargs)


@handles("_to_copy")
def _to_copy(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    """Backward may communicate for shards that went to the host, and must do so on one thread."""
    tensor = args[0]
    if tensor.is_cuda and tensor.requires_grad and torch.is_grad_enabled():
        device = kwargs.get("device")
        if device is not None and device.type == "cpu" and spec_of(tensor).shard_axes:
            autograd.keep_backward_on_this_thread()
    return run(op, args, kwargs)


@handles("copy")
def _copy(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    """A copy to the host must block if tshard reads its target at once.

    It does so to pass a write on to mirrors, and to turn a value into terms of a reduction.
    """
    target, source, *options = args
    if any(options) and isinstance(target, ShardedTensor) and target.is_cpu and not source.is_cpu:
        value = target._value
        if (value.root or value).mirrors is not None or value.spec.partial_axes:
            args = target, source
    return run(op, args, kwargs)


@handles("_conj _neg_view")
def _lazy_flip(run: Run, op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    kind = "conj" if op is aten._conj.default else "neg"
    return wrap_alias(mirrors.flipped_view(args[0]._value, kind), args[0])


@handles("as_strided")
def _as_strided(run: Run, op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """Addresses mean something only in the memory that one device would hold."""
    tensor, size, stride, *rest = args
    value = value_of(tensor)
    offset = value.offset if not rest or rest[0] is None else rest[0]
    if (tuple(size), tuple(stride), offset) == (value.shape, value.strides, value.offset):
        return wrap_alias(value, tensor)
    value = settled(value)
    root, mesh, dtype = value.root or value, mesh_in(value.spec), value.spec.dtype
    reach = hint(offset) + extent(hints(size), hints(stride)) if math.prod(hints(size)) else 0
    if reach * dtype.itemsize > hint(mirrors.memory_size(root)) * root.spec.dtype.itemsize:
        what = f"as_strided({size}, {stride}, {offset}), which reaches beyond {root.spec}"
        raise Untraceable(what) if value.is_traced else RuntimeError(f"cannot take {what}")
    if mesh.coordinate is None:
        view = value.view(Spec(mesh, size, None, dtype, stride), value.local, offset)
        return wrap_alias(view, tensor)
    lies_whole = root.spec.is_replicated and root.local.stride() == root.spec.strides
    if lies_whole and not (value.is_mirror or value.is_traced) and dtype is root.spec.dtype:
        local = root.local.as_strided(size, stride, root.local.storage_offset() + offset)
        return wrap_alias(value.view(Value.whole(local, mesh).spec, local, offset), tensor)
    memory = mirrors.flipped(mirrors.whole_memory(root, "as_strided"), value.flips)
    typed = memory if memory.dtype is dtype else memory.view(dtype)
    copy = value.whole(typed.as_strided(size, stride, offset), mesh)
    return wrap_alias(mirrors.as_mirror(copy, value, offset), tensor)


def _view_in_place(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    tensor, name, first = args[0], schema_of(op).name, _first(args, kwargs)
    if name in ("resize", "resize_as", "set") and first.is_traced:
        raise Untraceable(f"{op} on {first.spec}, which replaces its storage")
    if name == "resize_as":
        return tensor.resize_(args[1].shape, **kwargs)
    takes_storage = name == "set" and op is not aten.set_.source_Tensor
    if takes_storage or not isinstance(tensor, ShardedTensor):
        raise RuntimeError(
            f"{op} cannot share storage between {first.spec} and a plain tensor; use copy_ instead"
        )
    if name == "resize":
        result = _resized(tensor, args[1], kwargs.get("memory_format"))
    elif name == "set":
        result = args[1]
    else:
        functional = functional_form(op)
        assert functional is not None
        result = functional(*args, **kwargs)
    become(tensor, laid_out_like(result, spec_of(tensor)))
    return tensor


def _resized(
    tensor: ShardedTensor, size: list[int], memory_format: torch.memory_format | None
) -> Tensor:
    if list(tensor.shape) == size and memory_format is None:
        return tensor
    if math.prod(size) <= tensor.numel() and memory_format is None:
        return tensor.as_strided(size, torch.empty(size, device="meta").stride())
    return tensor.full_tensor().clone().resize_(size, memory_format=memory_format)


def _write_out(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    """`out=`: compute as usual and copy, so each destination keeps its layout."""
    names, is_traced = schema_of(op).outs, _first(args, kwargs).is_traced
    outs = list(leaves([kwargs[name] for name in names], Tensor))
    inputs = {name: item for name, item in kwargs.items() if name not in names}
    functional, results = functional_form(op), []
    # A destination's dtype can change how an op computes, and random ops fill it as it lies.
    if functional and (is_traced or torch.Tag.nondeterministic_seeded not in op.tags):
        results = list(leaves(functional(*args, **inputs), Tensor))
    if is_traced and [(t.shape, t.dtype) for t in results] != [(t.shape, t.dtype) for t in outs]:
        raise Untraceable(
            f"{op} into a tensor of another shape or dtype", "use the result rather than out="
        )
    if [t.dtype for t in results] != [t.dtype for t in outs]:
        results = _run_whole(run, op, args, kwargs)
    for out, result in zip(outs, results, strict=True):
        if out.shape == result.shape:
            out.copy_(result)
        elif isinstance(out, ShardedTensor):
            become(out, laid_out_like(result, spec_of(out)))
        else:
            out.resize_(result.shape).copy_(result)
    returned = [kwargs[name] for name in schema_of(op).returned if name]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)


def _run_whole(run: Run, op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Run an `out=` op into plain scratch tensors, and return those."""

    def scratch(out: Tensor) -> Tensor:
        return torch.empty_strided(out.shape, out.stride(), dtype=out.dtype, device=out.device)

    outs = {name: map_leaves(scratch, kwargs[name], Tensor) for name in schema_of(op).outs}
    if torch.Tag.nondeterministic_seeded in op.tags:
        check_generators(op, mesh_in(_first(args, kwargs).spec), kwargs.get("generator"))
    kwargs = kwargs | outs
    if next(leaves((args, kwargs), ShardedTensor), None) is None:
        op(*args, **kwargs)
    else:
        run(op, args, kwargs)
    return list(leaves(outs, Tensor))


@handles("equal allclose")
def _compare(run: Run, op: Op, args: Args, kwargs: Kwargs) -> bool | None:
    first, second = args[:2]
    if op is aten.equal.default and first.shape != second.shape:
        return False
    compare: Callable[..., Any] = torch.eq if op is aten.equal.default else aten.isclose
    agree = compare(*args, **kwargs)
    return agreement.tell_outsiders(agree.all().item(), mesh_in(spec_of(agree)))


@handles("_local_scalar_dense")
def _item(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    scalars.before_host_read(args[0]._value, "reading the value")
    return run(op, args, kwargs)


@handles("is_same_size")
def _same_size(run: Run, op: Op, args: Args, kwargs: Kwargs) -> bool:
    return bool(args[0].shape == args[1].shape)


@handles("is_pinned record_stream")
def _about_memory(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    return op(value_of(args[0]).local, *args[1:], **kwargs)


@handles("_index_put_impl index index_put")
def _index(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    """Turn masks into positions, which have a rule. To fill by a mask needs no positions."""
    tensor, indices, *rest = args
    if not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return run(op, args if rest else (tensor, _by_sample(tensor, indices)), kwargs)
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
        if _first(args, kwargs).is_traced:
            raise Untraceable(
                f"indexing {_first(args, kwargs).spec} by a mask, because the size depends on data",
                "use torch.where, or index outside the compiled function",
            )
        positions += index.nonzero().unbind(1)
    return op(tensor, positions, *rest, **kwargs)


def _by_sample(tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """Picks from a batch of masks or ids, one for each sample, are a batch too."""
    first = indices[0]
    if (
        not isinstance(tensor, ShardedTensor)
        or tensor.is_floating_point()
        or type(first) is ShardedTensor
    ):
        return indices
    if first is None or any(index is None or index.ndim > first.ndim for index in indices):
        return indices
    value = tensor._value
    layout = [p if p is Shard(0) else REPLICATE for p in spec_of(tensor).placements]
    if Shard(0) not in layout or hints(first.shape[:1]) != value.spec.shape[:1]:
        return indices
    whole = value.whole(first, mesh_in(value.spec))
    return [wrap(moved(whole, whole.spec.with_placements(layout))), *indices[1:]]


@handles("embedding_dense_backward")
def _embedding_gradient(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    """No operand says how the table is sharded, so ask autograd where this gradient is going."""
    node = autograd.next_node()
    table = getattr(node, "variable", None)
    wanted = spec_of(table) if isinstance(table, ShardedTensor) else autograd.note_on(node)
    fits = wanted and wanted.mesh is _first(args, kwargs).spec.mesh and not wanted.partial_axes
    return run(op, args, kwargs, wanted if fits and wanted.shape[0] == hint(args[2]) else None)


@handles("cat")
def _cat(run: Run, op: Op, args: Args, kwargs: Kwargs) -> object:
    tensors, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
    long = shifted_cat.find_long(tensors, dim)
    return run(op, args, kwargs) if long is None else shifted_cat.join(tensors, long, dim)
