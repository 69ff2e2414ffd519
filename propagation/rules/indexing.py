"""Reading and writing at indices. The dim that is indexed stays whole."""

from __future__ import annotations

import torch

from tshard.propagation.call import Call
from tshard.propagation.registry import rule
from tshard.propagation.rule import Dim, Rule
from tshard.propagation.rules.dims import EXTRA, LETTERS, along, broadcast, letters, wrap_dims


@rule("gather")
def gather(call: Call) -> Rule | None:
    """The index and the result share all dims. The source shares those that are not indexed.

    A dim in which the index is shorter than the source stays whole: their shards would not line up.
    """
    source, index = call.self, call.index
    if source.ndim != index.ndim:
        return None
    busy = wrap_dims(call.dim, source.ndim)
    shorter = {dim for dim in range(source.ndim) if source.shape[dim] != index.shape[dim]} - busy
    picked = letters(source.ndim, shorter)
    return Rule([letters(source.ndim, busy | shorter), picked], [picked])


@rule("scatter scatter_add scatter_reduce")
def scatter(call: Call) -> Rule | None:
    if any(spec.ndim != call.self.ndim for spec in call.operands):
        return None
    return along(call, wrap_dims(call.dim, call.self.ndim))


@rule("index_select")
def index_select(call: Call) -> Rule:
    """The selected dim stays whole in the source, but the indices, and so the picks, may be cut."""
    dims = letters(call.self.ndim, wrap_dims(call.dim, call.self.ndim))
    picks = EXTRA if call.self.ndim and call.index.ndim else ""
    return Rule([dims, [picks] * call.index.ndim], [[dim or picks for dim in dims]])


@rule("index_add index_copy index_fill index_reduce")
def index_write(call: Call) -> Rule | None:
    dims = letters(call.self.ndim, wrap_dims(call.dim, call.self.ndim))
    source = call.get("source")
    if source is not None and source.ndim != len(dims):
        return None
    return call.rule([dims], {"self": dims, "source": dims})


@rule("_index_put_impl _unsafe_index _unsafe_index_put index index_put")
def index(call: Call) -> Rule | None:
    """`x[indices]`, and assignment to it. A mask has no rule: what it selects depends on data."""
    source = call.self
    indices = {dim: spec for dim, spec in enumerate(call.indices) if spec is not None}
    if not indices or any(spec.dtype in (torch.bool, torch.uint8) for spec in indices.values()):
        return None
    dims, values = letters(source.ndim, indices), call.get("values")
    writes, whole = values is not None, call.results[0]
    picked_shape = tuple(torch.broadcast_shapes(*(spec.shape for spec in indices.values())))
    # A write keeps its indices whole, since any of them may point into any rank's copy.
    picked: list[Dim] = [
        "" if writes else LETTERS[source.ndim + i] for i in range(len(picked_shape))
    ]
    # The picks take the place of the indexed dims if those are neighbours, and else come first.
    at = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    kept = [dim for dim in dims if dim]
    selected = [*kept[:at], *picked, *kept[at:]]
    inputs = [dims, *(broadcast(spec.shape, picked, picked_shape) for spec in indices.values())]
    if not writes:
        return Rule(inputs, [selected])
    sizes = [size for dim, size in enumerate(whole.shape) if dim not in indices]
    shape = (*sizes[:at], *picked_shape, *sizes[at:])
    return Rule([*inputs, broadcast(values.shape, selected, shape)], [dims])
