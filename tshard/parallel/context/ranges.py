"""Attention in which each query sees one range of keys: packed documents, windows and padding.

As in Ulysses, an all-to-all gives each rank all positions of some heads. It then attends piece by
piece, so no mask of the whole sequence is built, and keys that a piece cannot see are skipped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tshard.comm.mesh import mesh_in
from tshard.core.lazy import LazyTensor
from tshard.core.redistribution import join, on_whole_mesh, redistribute_all, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.propagation.placements import REPLICATE, Layout, Shard
from tshard.propagation.spec import Spec

_MASKED_ROWS = 512  # Of a piece that needs a mask.
_LOOKED_AT = 1 << 23  # Elements of the mask that exist at a time.


class Piece(NamedTuple):
    """Consecutive queries of one sample."""

    queries: range
    keys: range
    is_causal: bool
    mask: Tensor | None  # To add to the scores. All layers share it.


class RangeMask(LazyTensor):
    """A boolean mask [B, 1, S, S]. Any op but `attend_in_pieces` builds it."""

    pieces: list[list[Piece]]  # For each sample.


def range_mask(
    rows_of: Callable[[int, int], Tensor], samples: int, length: int, dtype: torch.dtype
) -> RangeMask | None:
    """None if a query sees more than one range. `rows_of(first, count)` builds some of the rows."""
    step, found = max(_LOOKED_AT // (samples * length), 1), []
    for first in range(0, length, step):
        seen = rows_of(first, min(step, length - first))[:, 0].view(torch.uint8)
        start, count = seen.argmax(2), seen.sum(2, dtype=torch.int32)
        is_range = (count == 0) | (start + count == length - seen.flip(2).argmax(2))
        found.append(torch.stack([start, start + count, is_range]))
    starts, ends, is_range = torch.cat(found, 2)
    if not is_range.all():  # A host sync, once for each forward pass.
        return None
    shape = samples, 1, length, length
    mask = RangeMask(lambda: rows_of(0, length), shape, torch.bool, starts.device)
    mask.pieces = [_pieces(start, end, dtype) for start, end in zip(starts, ends, strict=True)]
    return mask


def _pieces(starts: Tensor, ends: Tensor, dtype: torch.dtype) -> list[Piece]:
    ranges, pieces, first = [*zip(starts.tolist(), ends.tolist(), strict=True)], [], 0

    def run_from(first: int, is_causal: bool) -> int:
        """The end of the queries that see a document up to themselves, or all the same keys."""
        for last in range(first, len(ranges)):
            if ranges[last] != ((first, last + 1) if is_causal else ranges[first]):
                return last
        return len(ranges)

    def begins_run(at: int) -> bool:
        return ranges[at] == (at, at + 1) or ranges[at : at + 2] == [ranges[at]] * 2

    while first < len(ranges):
        causal, alike = run_from(first, True), run_from(first, False)
        last = max(causal, alike)
        if causal > first + 1 or alike > first + 1 or last == len(ranges):
            keys = range(first, last) if causal == last else range(*ranges[first])
            pieces.append(Piece(range(first, last), keys, causal == last, None))
        else:
            last = first + 1
            while last < min(first + _MASKED_ROWS, len(ranges)) and not begins_run(last):
                last += 1
            seen = [(start, end) for start, end in ranges[first:last] if end > start] or [(0, 0)]
            keys = range(min(start for start, _ in seen), max(end for _, end in seen))
            columns = torch.arange(keys.start, keys.stop, device=starts.device)
            is_seen = (columns >= starts[first:last, None]) & (columns < ends[first:last, None])
            mask = torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, -torch.inf)
            pieces.append(Piece(range(first, last), keys, False, mask))
        first = last
    return pieces


def attend_in_pieces(
    query: ShardedTensor, key: Tensor, value: Tensor, mask: RangeMask, scale: float | None
) -> Tensor | None:
    """For [B, H, S, D], with grouped heads. None if the ranks cannot divide the heads evenly."""
    spec = spec_of(query)
    mesh = mesh_in(spec)
    ranks = mesh.count([axis for axis in spec.shard_axes if axis not in spec.axes_of(0)])
    if query.shape[1] % ranks or mesh.coordinate is None:
        return None
    if key.shape[1] % ranks:  # Ranks then share key heads.
        copies = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    layouts = [_by_head(spec, tensor.shape[1]) for tensor in (query, key, value)]
    by_head = Spec(mesh, (*query.shape[:3], value.shape[3]), layouts[0], query.dtype)
    if not by_head.is_even:
        return None
    operands = [on_whole_mesh(tensor, mesh) for tensor in (query, key, value)]
    shards = [to_local(each) for each in redistribute_all(operands, layouts)]
    _, first, count = by_head.spans(0, mesh.coordinate)[0]
    by_sample = [shard.split(1) if count > 1 else [shard] for shard in shards]
    samples = zip(mask.pieces[first : first + count], *by_sample, strict=True)
    results = [_attend(pieces, q, k, v, scale) for pieces, q, k, v in samples]
    own = torch.cat(results) if len(results) > 1 else results[0]
    by_head = by_head.replace(dtype=own.dtype)
    return redistribute_all([join(own, by_head)], [spec.without_terms().placements])[0]


def _by_head(query: Spec, heads: int) -> Layout:
    """The other axes divide each tensor parallel rank's heads, so nothing crosses between those."""
    chunks = query.mesh.count(query.axes_of(1))
    by_dim = {0: Shard(0), 1: Shard(1, unit=heads // chunks)}
    return tuple(
        by_dim.get(own.dim, Shard(1, groups=chunks)) if isinstance(own, Shard) else REPLICATE
        for own in query.placements
    )


def _attend(pieces: list[Piece], query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
    sizes = [len(piece.queries) for piece in pieces]
    if all(piece.keys == piece.queries for piece in pieces):  # Backward is then one `cat`.
        keys, values = (list(tensor.split(sizes, 2)) for tensor in (key, value))
    else:
        keys, values = (
            [tensor[:, :, piece.keys.start : piece.keys.stop] for piece in pieces]
            for tensor in (key, value)
        )
    results, is_grouped = [], query.shape[1] != key.shape[1]
    for piece, *own in zip(pieces, query.split(sizes, 2), keys, values, strict=True):
        if not piece.keys:  # Torch gives zeros for a query that sees nothing.
            results.append(own[0].new_zeros(*own[0].shape[:3], value.shape[3]))
            continue
        if piece.mask is not None and is_grouped:  # No fused kernel takes both.
            own[1:] = [t.repeat_interleave(query.shape[1] // key.shape[1], 1) for t in own[1:]]
        mask = None if piece.mask is None else piece.mask.to(query.dtype)
        options: Any = {"attn_mask": mask, "is_causal": piece.is_causal, "scale": scale}
        options["enable_gqa"] = own[0].shape[1] != own[1].shape[1]
        results.append(scaled_dot_product_attention(*own, **options))
    return torch.cat(results, 2)
