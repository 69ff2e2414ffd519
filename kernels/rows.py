"""Sees tensors of any shape and strides as rows (the kept dims) of columns (the reduced dims).

A row kernel takes its tensors, `shape`, `strides`, `groups` and `step`, then its own arguments.
A program serves one block of rows and `step` tiles of columns, one of `groups` such runs.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tshard.kernels import backend
from tshard.kernels.boxes import merge_dims, vector_width

PROGRAMS = 1024  # Enough to fill a large GPU.


class Tile(NamedTuple):
    """What a program handles at a time. The vectors are as boxes.vector_width gives them."""

    rows: int
    columns: int
    row_vector: int
    column_vector: int


class Tiling(NamedTuple):
    tile: Tile
    row_blocks: int
    column_tiles: int
    shape: tuple[tuple[int, ...], ...]  # The sizes of the row dims, and of the column dims.
    strides: tuple[tuple[tuple[int, ...], ...], ...]  # The same for each tensor's strides.


def reduced_dims(x: Tensor, dims: int | Sequence[int]) -> tuple[int, ...]:
    """The dims counted from the front, sorted and checked."""
    dims = (dims,) if isinstance(dims, int) else dims
    ndim = x.dim()
    if not dims or not all(-ndim <= dim < ndim for dim in dims):
        raise ValueError(f"cannot reduce a tensor of shape {tuple(x.shape)} over dims {dims}")
    return tuple(sorted({dim % ndim for dim in dims}))


def rows_shape(x: Tensor, dims: Sequence[int]) -> list[int]:
    """The shape of one statistic for each row: that of `x`, with 1 for each reduced dim."""
    return [1 if dim in dims else size for dim, size in enumerate(x.shape)]


def check_rows(stats: Tensor, lead: Sequence[int], x: Tensor, dims: Sequence[int]) -> Tensor:
    """`stats` as a kernel reads it. A kernel cannot tell that it has too few, so check here."""
    shape = (*lead, *rows_shape(x, dims))
    if stats.shape != shape:
        raise ValueError(f"row statistics need shape {shape}, not {tuple(stats.shape)}")
    return stats.contiguous()


def tiling(tensors: Sequence[Tensor], dims: tuple[int, ...]) -> Tiling:
    """How to cut tensors of one shape into tiles, given the dims that are their columns."""
    shape = tensors[0].shape
    if any(tensor.shape != shape for tensor in tensors):
        raise ValueError(f"operands need one shape, not {[tuple(t.shape) for t in tensors]}")
    itemsize = min(tensor.element_size() for tensor in tensors)
    return _tiling(shape, tuple(tensor.stride() for tensor in tensors), dims, itemsize)


@lru_cache(1024)
def _tiling(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], dims: tuple[int, ...], item: int
) -> Tiling:
    every = list(zip(shape, *strides, strict=True))
    rows = merge_dims([dim for d, dim in enumerate(every) if d not in dims], len(strides))
    columns = merge_dims([every[d] for d in dims], len(strides))
    column_vector = vector_width(columns, rows, item)
    row_vector = 0 if column_vector else vector_width(rows, columns, item)
    height, width = (math.prod(dim[0] for dim in axis) for axis in (rows, columns))
    # Every tile has 4096 elements. It is square if rows are short or are neighbours in memory, and
    # else the flatter the longer they are.
    if row_vector or width <= 128:
        size = (64, 64)
    elif width <= 2048:
        size = (8, 512)
    else:
        size = (1, 4096)
    sizes, *steps = (
        (backend.opaque(of_rows), backend.opaque(of_columns))
        for of_rows, of_columns in zip(
            zip(*rows, strict=True), zip(*columns, strict=True), strict=True
        )
    )
    blocks, tiles = backend.ceil_div(height, size[0]), backend.ceil_div(width, size[1])
    return Tiling(Tile(*size, row_vector, column_vector), blocks, tiles, sizes, tuple(steps))


def launch(
    name: str,
    tensors: Sequence[Tensor],
    plan: Tiling,
    blocks: int,
    step: int,
    *args: object,
    **constants: Any,
) -> None:
    groups = backend.ceil_div(plan.column_tiles, step)
    backend.launch(
        name, blocks * groups, *tensors, plan.shape, plan.strides, groups, step, *args,
        TILE=plan.tile, num_warps=8, **constants,
    )  # fmt: skip


def map_rows(
    name: str, tensors: Sequence[Tensor], dims: tuple[int, ...], *args: object, **constants: object
) -> None:
    """Launch a program for each tile."""
    plan = tiling(tensors, dims)
    launch(name, tensors, plan, plan.row_blocks, 1, *args, **constants)


def reduce_rows(
    name: str,
    tensors: Sequence[Tensor],
    dims: tuple[int, ...],
    planes: int,
    *args: object,
    **constants: object,
) -> Tensor:
    """[groups, planes, *rows]: statistics for the caller to merge, as it merges those of ranks.

    There is one group, unless the rows are long and too few to fill a GPU.
    """
    plan = tiling(tensors, dims)
    groups = max(min(PROGRAMS // plan.row_blocks, plan.column_tiles // 8), 1)
    step = backend.ceil_div(plan.column_tiles, groups)
    shape = (backend.ceil_div(plan.column_tiles, step), planes, *rows_shape(tensors[0], dims))
    stats = tensors[0].new_empty(shape, dtype=torch.float32)
    launch(name, tensors, plan, plan.row_blocks, step, stats, *args, **constants)
    return stats


def summed(stats: Tensor) -> Tensor:
    """The sum over the groups of `reduce_rows`, with no launch if there is only one."""
    return stats[0] if len(stats) == 1 else stats.sum(0)
