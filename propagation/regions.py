"""Which elements two shards have in common, as a few strided regions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tshard.propagation.spec import Coordinate, Spans, Spec


class Piece(NamedTuple):
    """`repeats` evenly spaced runs of `length` indices along one dim, placed in both shards."""

    repeats: int
    length: int
    source_start: int
    source_step: int
    target_start: int
    target_step: int


SharedRegion = tuple[
    Piece, ...
]  # One piece per dim: the elements whose indices lie in all of them.


def runs(spans: Spans) -> list[tuple[int, int]]:
    """The (start, length) of each unbroken run of a dim's indices that a shard holds, in order."""
    if any(length == 0 for _, _, length in spans):
        return []
    last = max((i for i, (size, _, length) in enumerate(spans) if length != size), default=0)
    starts = [0]
    for size, start, length in spans[:last]:
        starts = [base * size + index for base in starts for index in range(start, start + length)]
    size, start, length = spans[last]
    unit = math.prod(size for size, _, _ in spans[last + 1 :])
    return [((base * size + start) * unit, length * unit) for base in starts]


def overlap(
    source: Spec, sender: Coordinate, target: Spec, receiver: Coordinate
) -> list[SharedRegion]:
    """The part of the receiver's shard of `target` that lies in the sender's shard of `source`."""
    pieces = [
        _shared(source.spans(dim, sender), target.spans(dim, receiver))
        for dim in range(source.ndim)
    ]
    return list(itertools.product(*pieces))


def count_elements(regions: Sequence[SharedRegion]) -> int:
    return sum(math.prod([piece.repeats * piece.length for piece in region]) for region in regions)


@lru_cache(maxsize=1024)
def _shared(source: Spans, target: Spans) -> tuple[Piece, ...]:
    """Walk both lists of runs together, keeping count of the position inside each shard."""
    common: list[list[int]] = []  # The length of each run, and its start in either shard.
    held, wanted = runs(source), runs(target)
    i = j = held_before = wanted_before = 0
    while i < len(held) and j < len(wanted):
        (held_start, held_length), (wanted_start, wanted_length) = held[i], wanted[j]
        held_end, wanted_end = held_start + held_length, wanted_start + wanted_length
        start, end = max(held_start, wanted_start), min(held_end, wanted_end)
        if start < end:
            source_start = held_before + start - held_start
            target_start = wanted_before + start - wanted_start
            last = common[-1] if common else None
            if last and (last[1] + last[0], last[2] + last[0]) == (source_start, target_start):
                last[0] += end - start  # Apart in the whole, but side by side in both shards.
            else:
                common.append([end - start, source_start, target_start])
        if held_end <= wanted_end:
            i, held_before = i + 1, held_before + held_length
        else:
            j, wanted_before = j + 1, wanted_before + wanted_length
    pieces: list[Piece] = []
    for run in common:
        _append(pieces, *run)
    return tuple(pieces)


def _append(pieces: list[Piece], length: int, source_start: int, target_start: int) -> None:
    """Add a run, as one more repeat of the last piece if it continues that piece's pattern."""
    if pieces and pieces[-1].length == length:
        repeats, _, source_first, source_step, target_first, target_step = pieces[-1]
        if repeats == 1:
            source_step, target_step = source_start - source_first, target_start - target_first
        expected = (source_first + repeats * source_step, target_first + repeats * target_step)
        if expected == (source_start, target_start):
            pieces[-1] = Piece(
                repeats + 1, length, source_first, source_step, target_first, target_step
            )
            return
    pieces.append(Piece(1, length, source_start, 0, target_start, 0))
