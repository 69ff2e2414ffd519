"""Index arithmetic shared by the kernels and their callers."""

from typing import NamedTuple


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
