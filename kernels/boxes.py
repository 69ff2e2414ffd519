"""Index arithmetic shared by the kernels and their callers."""

from collections.abc import Iterable, Sequence
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """A strided block of elements, and where it lies in a source and in a target tensor.

    Offsets and strides count elements from each tensor's first element.
    """

    shape: tuple[int, ...]
    source_offset: int
    source_strides: tuple[int, ...]
    target_offset: int
    target_strides: tuple[int, ...]
    source: int = 0  # Positions in the lists of tensors that one launch serves.
    target: int = 0
    parts: tuple[int, ...] = (0,)  # For a reduction: each partial's offset from source_offset.


class Span(NamedTuple):
    """The range that a rank holds of one factor of a dim.

    A dim is a row-major product of factors, so a tuple of spans describes any shard of it.
    """

    size: int
    start: int
    length: int


def simplify(boxes: Iterable[Box]) -> list[Box]:
    """The same elements as few boxes of few dims. Targets must not overlap."""
    result = [_merge_dims(box) for box in boxes if 0 not in box.shape]
    if len(result) > 1:
        result.sort(key=lambda box: (box.source, box.target, box.target_offset))
    while len(result) > 1:
        before = len(result)
        result = _stack(_join_runs(result))
        if len(result) == before:
            break
    return result


def _merge_dims(box: Box) -> Box:
    """Order dims as they lie in the target, drop those of size 1 and merge the rest."""
    fill = box.source < 0
    source_strides = (0,) * len(box.shape) if fill else box.source_strides
    dims: list[tuple[int, int, int]] = []
    for dim in sorted(zip(box.target_strides, source_strides, box.shape, strict=True)):
        if dim[2] == 1:
            continue
        if dims:
            target, source, size = dims[-1]
            if dim[0] == target * size and dim[1] == source * size:
                dims[-1] = (target, source, size * dim[2])
                continue
        dims.append(dim)
    targets, sources, shape = zip(*reversed(dims or [(1, 0 if fill else 1, 1)]), strict=True)
    return Box(
        shape, 0 if fill else box.source_offset, sources, box.target_offset, targets, *box[5:]
    )


def _alike(a: Box, b: Box) -> bool:
    """Whether two boxes have the same strides, tensors and parts."""
    return (
        a.source_strides == b.source_strides
        and a.target_strides == b.target_strides
        and a[5:] == b[5:]
    )


def _join_runs(boxes: list[Box]) -> list[Box]:
    """Join each box to the one before it, where it continues that one's outermost dim."""
    result = [boxes[0]]
    for box in boxes[1:]:
        last = result[-1]
        size = last.shape[0]
        if (
            box.target_offset == last.target_offset + size * last.target_strides[0]
            and box.source_offset == last.source_offset + size * last.source_strides[0]
            and box.shape[1:] == last.shape[1:]
            and _alike(box, last)
        ):
            result[-1] = last._replace(shape=(size + box.shape[0], *box.shape[1:]))
        else:
            result.append(box)
    return result


def _stack(boxes: list[Box]) -> list[Box]:
    """Turn each series of equal, evenly spaced boxes into one box with one more dim."""
    result = []
    start = 0
    while start < len(boxes):
        first, count, step = boxes[start], 1, (0, 0)
        while start + count < len(boxes):
            last, box = boxes[start + count - 1], boxes[start + count]
            gap = (box.source_offset - last.source_offset, box.target_offset - last.target_offset)
            if box.shape != first.shape or not _alike(box, first):
                break
            if gap[0] < 0 or (count > 1 and gap != step):  # Torch has no negative strides.
                break
            count, step = count + 1, gap
        if count > 1:
            stacked = first._replace(
                shape=(count, *first.shape),
                source_strides=(step[0], *first.source_strides),
                target_strides=(step[1], *first.target_strides),
            )
            first = _merge_dims(stacked)
        result.append(first)
        start += count
    return result


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first to the last of a non-empty strided block."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def merge_dims(dims: Sequence[Sequence[int]], tensors: int) -> list[tuple[int, ...]]:
    """Row-major dims, each a size and its stride in some tensors, as few dims, innermost first."""
    merged: list[tuple[int, ...]] = []
    for size, *strides in reversed(dims):
        if size == 1:
            continue
        if merged and strides == [merged[-1][0] * stride for stride in merged[-1][1:]]:
            merged[-1] = (merged[-1][0] * size, *merged[-1][1:])
        else:
            merged.append((size, *strides))
    return merged or [(1, *[0] * tensors)]


def vector_width(dims: Sequence[Sequence[int]], others: Sequence[Sequence[int]], item: int) -> int:
    """How many neighbours along the first of `dims` move as one: 16 bytes of them, or 1 if the
    other strides break that alignment, or 0 if they are not even neighbours in memory."""
    size, *strides = dims[0]
    if any(stride != 1 for stride in strides):
        return 0
    steps = gcd(size, *(stride for dim in (*dims[1:], *others) for stride in dim[1:]))
    return 1 if steps % (16 // item) else 16 // item


def flat_spans(spans: Sequence[Span]) -> list[int]:
    """The spans as a kernel takes them: size, start and length of each, innermost first."""
    return [value for span in reversed(spans) for value in span]


def local_size(spans: Sequence[Span]) -> int:
    """The length of the shard along the dim."""
    return prod(span.length for span in spans)


def global_size(spans: Sequence[Span]) -> int:
    """The length of the whole dim."""
    return prod(span.size for span in spans)


def global_indices(spans: Sequence[Span], device: torch.device | str = "cpu") -> Tensor:
    """The index in the whole dim of each element of the shard, in the shard's order."""
    indices = torch.zeros(1, dtype=torch.int64, device=device)
    for size, start, length in spans:
        held = torch.arange(start, start + length, device=device)
        indices = (indices[:, None] * size + held).flatten()
    return indices


def to_global(local: Tensor, spans: Sequence[Span]) -> Tensor:
    """The index in the whole dim of each index into the shard."""
    rest = local.long()
    result, stride = torch.zeros_like(rest), 1
    for size, start, length in reversed(spans):
        result = result + (rest % max(length, 1) + start) * stride
        rest, stride = rest // max(length, 1), stride * size
    return result


def to_local(indices: Tensor, spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
    """Each global index's place in the shard (0 if it has none), and whether it has one.

    Negative and too large indices belong to no shard.
    """
    rest = indices.long()
    if len(spans) == 1:
        local = rest - spans[0].start
        held = (local >= 0) & (local < spans[0].length)
        return local.mul_(held), held
    held = (rest >= 0) & (rest < global_size(spans))
    local, stride = torch.zeros_like(rest), 1
    for size, start, length in reversed(spans):
        digit = rest % max(size, 1) - start
        held = held & (digit >= 0) & (digit < length)
        local = local + digit * stride
        rest, stride = rest // max(size, 1), stride * length
    return local * held, held
