"""Traced ops that a rule cannot describe: the counterparts of tshard/special.py."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tshard._torch import autograd, dynamo, subclass
from tshard.compiling import ops, sizes
from tshard.compiling.dispatch import run
from tshard.compiling.sizes import Untraceable
from tshard.compiling.transfer import Held
from tshard.compiling.value import Traced, settled, value_of, wrap
from tshard.core import randomness
from tshard.core.operands import Args, Kwargs
from tshard.core.tensor import ShardedTensor, mesh_in
from tshard.core.value import is_dense
from tshard.kernels.boxes import extent
from tshard.local.networks import PickedGradient
from tshard.propagation.call import leaves
from tshard.propagation.schemas import Op, composite_kernel, functional_form, schema_of
from tshard.propagation.spec import Spec

aten = torch.ops.aten
Handler = Callable[[Op, Args, Kwargs], Any]


@cache
def handler_for(op: Op) -> Handler | None:
    schema, composite = schema_of(op), composite_kernel(op)
    if op.namespace in ("c10d", "_c10d_functional"):
        return _communicate
    if composite:
        return lambda op, args, kwargs: composite(*args, **kwargs)
    if schema.outs:
        return _write_out
    if torch.Tag.inplace_view in op.tags or schema.name in ("resize", "resize_as", "set"):
        return _view_in_place if schema.written else None
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _draw
    return _BY_NAME.get(schema.name)


def _first_spec(args: Args, kwargs: Kwargs) -> Spec:
    return value_of(next(leaves((args, kwargs), ShardedTensor))).spec


def _draw(op: Op, args: Args, kwargs: Kwargs) -> Any:
    schema = schema_of(op)
    given = schema.defaults | dict(zip(schema.arguments, args, strict=False)) | kwargs
    if given.get("dropout_p", 1):
        with dynamo.untraced():
            randomness.check_generators(op, mesh_in(_first_spec(args, kwargs)), None)
    return run(op, args, kwargs)


def _communicate(op: Op, args: Args, kwargs: Kwargs) -> Any:
    raise Untraceable(f"{op} on {_first_spec(args, kwargs)}", "pass to_local() or full_tensor()")


def _detach(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    return wrap(value_of(args[0]), args[0])


def _lazy_flip(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    value = settled(value_of(args[0]))
    flip = torch.conj_physical if op is aten._conj.default else torch.neg
    return wrap(value.mirrored(value.now.spec, flip), args[0])


def _as_strided(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    tensor, shape, strides, *rest = args
    offset = next(iter(rest), None)
    value, examples = settled(value_of(tensor)), (sizes.hints(shape), sizes.hints(strides))
    spec = value.now.spec
    is_storage = spec.nbytes == value.root.spec.nbytes
    reach = sizes.hint(offset or 0) + extent(*examples) if math.prod(examples[0]) else 0
    if not is_dense(spec) or reach > spec.numel or not (offset is None or is_storage):
        raise Untraceable(
            f"an as_strided that reaches into storage which {spec} does not cover",
            "call contiguous() or clone() first",
        )
    whole = value.mirrored(spec.replicated())
    shard = whole.now.shard.as_strided(shape, strides, offset or 0)
    held = Held(Spec(spec.mesh, examples[0], None, spec.dtype, examples[1]), tuple(shape), shard)
    return wrap(whole.view(held, tuple(strides), lambda shard: shard), tensor)


def _view_in_place(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    tensor, functional = args[0], functional_form(op)
    if functional is None or schema_of(op).name in ("resize", "resize_as", "set"):
        raise Untraceable(f"{op} on {_first_spec(args, kwargs)}, which replaces its storage")
    result = functional(*args, **kwargs)
    subclass.copy_metadata(tensor, result)
    tensor._value = result._value
    return tensor  # type: ignore[no-any-return]


def _write_out(op: Op, args: Args, kwargs: Kwargs) -> Any:
    schema, functional = schema_of(op), functional_form(op)
    outs = list(leaves([kwargs[name] for name in schema.outs], Tensor))
    inputs = {name: item for name, item in kwargs.items() if name not in schema.outs}
    results = list(leaves(functional(*args, **inputs), Tensor)) if functional else []
    if [(t.shape, t.dtype) for t in results] != [(t.shape, t.dtype) for t in outs]:
        raise Untraceable(
            f"{op} into a tensor of another shape or dtype", "use the result rather than out="
        )
    for out, result in zip(outs, results, strict=True):
        out.copy_(result)
    returned = [kwargs[name] for name in schema.returned if name]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)


def _same_size(op: Op, args: Args, kwargs: Kwargs) -> bool:
    return bool(args[0].shape == args[1].shape)


def _index(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """To fill by a mask needs no positions. Other masks go to the whole tensor."""
    tensor, indices, *rest = args
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if all(index.dtype not in (torch.bool, torch.uint8) for _, index in given):
        return run(op, args, kwargs)
    (dim, mask), *others = given
    end = dim + mask.ndim
    fits = mask.ndim and mask.shape == tensor.shape[dim:end]
    if fits and not others and rest and rest[0].ndim == 0 and not any(rest[1:2]):
        fill = tensor.masked_fill_ if schema_of(op).written else tensor.masked_fill
        return fill(mask.bool().view(*mask.shape, *[1] * (tensor.ndim - end)), rest[0])
    raise Untraceable(
        f"indexing {_first_spec(args, kwargs)} by a mask, because the size depends on data",
        "use torch.where, or index outside the compiled function",
    )


def _embedding(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """A graph's inputs are no leaves, so note the table's layout where backward will look."""
    table = args[0]
    if isinstance(table, ShardedTensor) and value_of(table).born is None and table.grad_fn:
        table.grad_fn.metadata["tshard.table"] = value_of(table).spec  # type: ignore[index]
    return run(op, args, kwargs)


def _embedding_gradient(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """No operand says how the table is sharded, so ask autograd where this gradient is going."""
    node = autograd.next_node()
    wanted = node.metadata.get("tshard.table") if node else None
    fits = wanted and wanted.mesh is _first_spec(args, kwargs).mesh and not wanted.partial_axes
    return run(op, args, kwargs, wanted if fits else None)


def _picked(tensor: Any) -> PickedGradient | None:
    value = value_of(tensor) if isinstance(tensor, ShardedTensor) else None
    is_intact = value and value.root.version == 0
    return value.deferred if is_intact and isinstance(value.deferred, PickedGradient) else None  # type: ignore[union-attr]


def _add(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Label smoothing adds one number per row to a loss's gradient."""
    result = run(op, args, kwargs)
    for first, second in (args, args[::-1]) if op is aten.add.Tensor and not kwargs else ():
        if (picked := _picked(first)) and isinstance(second, ShardedTensor):
            spec = value_of(first).spec
            if value_of(result).spec is spec and value_of(second).spec.strides[-1:] == (0,):
                rows = spec.replicated(spec.axes_of(spec.ndim - 1)).placements
                uniform = second.expand_as(first)[..., 0].redistribute(None, rows).to_local()  # type: ignore[attr-defined]
                value_of(result).deferred = picked.smoothed(uniform)
    return result


def _cross_entropy_gradient(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Straight from a loss, the gradient is one number per row, and every rank knows it."""
    gradient, log_probs, dim, dtype = args
    if (picked := _picked(gradient)) and isinstance(log_probs, ShardedTensor):
        spec, shape, shard = value_of(log_probs).freshen().now
        if spec is value_of(gradient).spec and dim % spec.ndim == spec.ndim - 1:
            with ops.registered_kernels():
                shard = picked.through_log_softmax(shard, dtype)
            return wrap(Traced(Held(spec.replace(dtype=dtype), shape, shard)))
    return run(op, args, kwargs)


_BY_NAME: dict[str, Handler] = {
    "_conj": _lazy_flip,
    "_index_put_impl": _index,
    "_log_softmax_backward_data": _cross_entropy_gradient,
    "_neg_view": _lazy_flip,
    "add": _add,
    "as_strided": _as_strided,
    "detach": _detach,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_gradient,
    "index": _index,
    "index_put": _index,
    "is_same_size": _same_size,
}
