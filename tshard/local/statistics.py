"""Reductions along a sharded dim: statistics of each shard, one small all-gather, and a merge.

logsumexp            each row's maximum and sum of exponentials, [2, rows]
var, std             each row's count, mean and summed squares, [3, rows]
argmax, max, topk    each row's best k values with their indices in the whole, [rows, k] twice
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tshard.kernels import norms, softmax
from tshard.kernels.boxes import to_global
from tshard.local.site import Function, Site, local
from tshard.propagation.rules.reductions import reduced_dims


def _as_result(site: Site, rows: Tensor, index: int = 0) -> Tensor:
    """Merged statistics in the shape and dtype of one of the op's results."""
    spec = site.outputs[index]
    return rows.reshape(site.shape(spec)).to(spec.dtype, copy=True)


@local("logsumexp", any_size=True)
def logsumexp(site: Site) -> Function | None:
    if not site.exchange_axes:
        return None
    dims = sorted(reduced_dims(site.call))
    return lambda shard, *_, **__: _as_result(
        site, softmax.logsumexp(site.stack(softmax.row_stats(shard, dims)))
    )


@local("std std_mean var var_mean")
def variance(site: Site) -> Function | None:
    if not site.exchange_axes:
        return None
    call, dims = site.call, sorted(reduced_dims(site.call))
    correction = call.get("unbiased", 1) if call.get("correction") is None else call.correction
    freedom = max(math.prod(site.inputs[0].shape[dim] for dim in dims) - correction, 0)

    def run(shard: Tensor, *args: Any, **kwargs: Any) -> Any:
        _, mean, squares = norms.merge(site.stack(norms.moments(shard, dims)))
        spread = squares / freedom
        result = _as_result(site, spread.sqrt() if call.schema.name.startswith("std") else spread)
        return (result, _as_result(site, mean, 1)) if len(site.outputs) > 1 else result

    return run


_NOWHERE = torch.iinfo(torch.int64).max  # The index of a candidate that only pads.


def _best(
    site: Site, values: Tensor, indices: Tensor, k: int, largest: bool
) -> tuple[Tensor, Tensor]:
    """The best k of all ranks' candidates along the last dim. Ties go to the lowest index."""
    # An all-gather takes equal parts, so a rank with fewer than k candidates pads.
    padding = (0, k - values.shape[-1])
    values = torch.nn.functional.pad(values, padding)
    indices = torch.nn.functional.pad(indices, padding, value=-1)
    indices = indices.masked_fill_(indices < 0, _NOWHERE)
    # Values and indices differ in dtype. As bytes they share one collective.
    as_bytes = [part.flatten().contiguous().view(torch.uint8) for part in (indices, values)]
    gathered = site.stack(torch.cat(as_bytes)).split([len(part) for part in as_bytes], 1)
    indices, values = _candidates(gathered[0], indices), _candidates(gathered[1], values)
    # Sort by index first, so that the choice below breaks ties by it.
    indices, order = indices.sort(dim=-1)
    values = values.gather(-1, order)
    if site.call.schema.name == "topk":
        # Padding has the highest index, so the real candidates now come first in every row.
        real = sum(min(k, length) for length in _lengths_along(site, site.call.dim))
        order = values[..., :real].sort(dim=-1, descending=largest, stable=True)[1][..., :k]
    else:
        # Padding repeats the first candidate, and so loses the tie. NaN wins, as in torch.
        values = values.where(indices != _NOWHERE, values[..., :1])
        order = (values.max if largest else values.min)(-1, keepdim=True)[1]
    return values.gather(-1, order), indices.gather(-1, order)


def _candidates(gathered: Tensor, own: Tensor) -> Tensor:
    """From [ranks, bytes] to [*rows, ranks * k], given this rank's own [*rows, k] candidates."""
    aligned = gathered.flatten().clone()  # A view as a wider dtype needs an aligned start.
    by_rank = aligned.view(own.dtype).view(len(gathered), *own.shape)
    return by_rank.movedim(0, -2).flatten(-2)


def _lengths_along(site: Site, dim: int) -> list[int]:
    """The length of `dim` on each rank that takes part in the exchange."""
    spec, peers = site.inputs[0], site.mesh.peers(site.here, site.exchange_axes)
    return [spec.local_shape(peer)[dim] for peer in peers]


@local("argmax argmin max min", any_size=True)
def extreme(site: Site) -> Function | None:
    if not site.exchange_axes:
        return None
    spec, largest = site.inputs[0], site.call.schema.name.endswith("max")
    dims = sorted(reduced_dims(site.call))
    spans = [span for dim in dims for span in site.spans(spec, dim)]

    def run(shard: Tensor, *_: Any, **__: Any) -> Any:
        rows = shard.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
        if rows.shape[-1]:
            values, indices = (rows.max if largest else rows.min)(-1, keepdim=True)
        else:
            values, indices = rows, rows.new_empty(rows.shape, dtype=torch.int64)
        values, indices = _best(site, values, to_global(indices, spans), 1, largest)
        if len(site.outputs) == 1:
            return _as_result(site, indices)
        return _as_result(site, values), _as_result(site, indices, 1)

    return run


@local("topk")
def topk(site: Site) -> Function | None:
    if not site.exchange_axes:
        return None
    call = site.call
    spans = site.spans(site.inputs[0], call.dim)

    def run(shard: Tensor, *_: Any, **__: Any) -> Any:
        # Torch's own topk breaks ties in no fixed way.
        ranked = shard.movedim(call.dim, -1).sort(dim=-1, descending=call.largest, stable=True)
        values, indices = (part[..., : call.k] for part in ranked)
        best = _best(site, values, to_global(indices, spans), call.k, call.largest)
        return tuple(part.movedim(-1, call.dim) for part in best)

    return run


@local("_amp_foreach_non_finite_check_and_unscale")
def unscale(site: Site) -> Function:
    """An overflow on any rank must make all of them skip the step."""

    def run(shards: list[Tensor], found: Tensor, *args: object) -> None:
        site.op(shards, found, *args)
        found.copy_(site.stack(found, site.mesh.axes).amax(0))

    return run
