"""Everything about a sharded tensor except its values."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch

from tshard.propagation.factors import Factor, LayoutError, chunk, factorise, shards_of
from tshard.propagation.placements import REPLICATE, Partial, Placement, Shard, describe
from tshard.propagation.topology import Topology

Shape = tuple[int, ...]
Coordinate = tuple[int, ...]  # A rank's index along each mesh axis.
Spans = tuple[tuple[int, int, int], ...]  # (size, start, length) for each factor of one dim.

_interned: WeakValueDictionary[tuple[Any, ...], Spec] = WeakValueDictionary()
_interning = threading.RLock()


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides that pack `shape` without gaps, with dims nested in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def stride_order(strides: Sequence[int]) -> Shape:
    """Dims from outermost to innermost. Broadcast dims count as outermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: (strides[dim] != 0, -strides[dim])))


class Spec:
    """A sharded tensor without its data: the whole's shape, strides and dtype, and its layout.

    It is made as `Spec(mesh, shape, placements=None, dtype=torch.float32, strides=None)`, and is
    replicated and contiguous by default. Specs are immutable and interned, so they compare and hash
    by identity. Placements are put in their simplest form: a layout that equals plain `Shard(d)`
    reads back as `Shard(d)`.

    Attributes:
        mesh: The mesh.
        shape: The shape of the whole tensor.
        placements: One for each mesh axis.
        dtype: The tensor's dtype.
        strides: The strides of the whole tensor, in elements.

    Raises:
        LayoutError: If the placements do not fit the mesh, the shape or the dtype.

    Example:
        ```python
        spec = Spec(Topology(2), (5, 4), [Shard(0)])
        spec.local_shape((0,)), spec.local_shape((1,))  # (3, 4), (2, 4)
        ```
    """

    mesh: Topology
    shape: Shape
    placements: tuple[Placement, ...]
    dtype: torch.dtype
    strides: Shape
    is_parameter: bool  # A module's parameter, or a view or cast of one.
    # Axes that shard the first dim only because a view merged a later one into it, as with a batch
    # of one sequence.
    merged_axes: tuple[int, ...]
    # The dtype in which a pending reduction travels, if that is not the tensor's own.
    sum_dtype: torch.dtype | None
    # The rest is derived from the fields above. A shard has the wider of `dtype` and `sum_dtype`.
    shard_dtype: torch.dtype
    ndim: int
    numel: int
    factors: tuple[tuple[Factor, ...], ...]  # Per dim.
    shard_axes: tuple[int, ...]
    partial_axes: tuple[int, ...]
    largest_shard: Shape  # The first rank's.
    is_even: bool  # All shards have that shape.
    ownership: tuple[Any, ...]  # Per axis; equal keys mean that the axis deals out indices alike.

    def __new__(
        cls,
        mesh: Topology,
        shape: Sequence[int],
        placements: Sequence[Placement] | None = None,
        dtype: torch.dtype = torch.float32,
        strides: Sequence[int] | None = None,
        is_parameter: bool = False,
        merged_axes: Sequence[int] = (),
        sum_dtype: torch.dtype | None = None,
    ) -> Spec:
        return _build(
            mesh,
            tuple(shape),
            (REPLICATE,) * mesh.ndim if placements is None else tuple(placements),
            dtype,
            dense_strides(shape) if strides is None else tuple(strides),
            is_parameter,
            tuple(merged_axes),
            sum_dtype,
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("specs are immutable; use with_placements() or replace()")

    def __deepcopy__(self, memo: object) -> Spec:
        return self

    def with_placements(self, placements: Sequence[Placement]) -> Spec:
        """Describe the same tensor in another layout.

        Args:
            placements: One for each mesh axis.

        Returns:
            A spec that differs from this one only in its layout.

        Raises:
            LayoutError: If the placements do not fit the tensor.
        """
        placements = tuple(placements)
        if placements == self.placements:
            return self
        same = self.dtype, self.strides, self.is_parameter
        return _build(self.mesh, self.shape, placements, *same, (), self.sum_dtype)

    def replace(self, **changes: Any) -> Spec:
        """A copy with changes. `merged_axes` and `sum_dtype` stay only where they still hold."""
        names = ("mesh", "shape", "placements", "dtype", "strides", "is_parameter")
        if not changes.keys() & {"mesh", "shape", "placements"}:
            changes.setdefault("merged_axes", self.merged_axes)
        if changes.get("dtype", self.dtype) is self.dtype:
            changes.setdefault("sum_dtype", self.sum_dtype)
        return Spec(**{name: getattr(self, name) for name in names} | changes)

    def replicated(self, axes: Sequence[int] | None = None) -> Spec:
        """Describe the same tensor, replicated along some mesh axes.

        Args:
            axes: The axes' indices. By default, all.

        Returns:
            A spec with `Replicate()` on those axes, and this one's placements on the others.
        """
        return self.with_placements(
            [REPLICATE if axes is None or a in axes else p for a, p in enumerate(self.placements)]
        )

    def without_terms(self) -> Spec:
        """The same tensor once its pending reductions are carried out."""
        return self.replicated(self.partial_axes)

    @property
    def is_replicated(self) -> bool:
        return not (self.shard_axes or self.partial_axes)

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor, in bytes."""
        return self.numel * self.dtype.itemsize

    @property
    def largest_shard_bytes(self) -> int:
        return math.prod(self.largest_shard) * self.dtype.itemsize

    def spans(self, dim: int, coordinate: Coordinate) -> Spans:
        """The range of each factor of `dim` that the rank at `coordinate` holds."""
        return _spans(self.factors[dim], self.mesh.shape, coordinate)

    def local_shape(self, coordinate: Coordinate) -> Shape:
        """Work out the shape of one rank's shard.

        Args:
            coordinate: The rank's index along each mesh axis.

        Returns:
            The shape, which has a 0 if the rank holds nothing.
        """
        if self.is_even:
            return self.largest_shard
        shape = list(self.shape)
        for dim in {shard_on(self, axis).dim for axis in self.shard_axes}:
            shape[dim] = math.prod([length for _, _, length in self.spans(dim, coordinate)])
        return tuple(shape)

    def local_strides(self, coordinate: Coordinate) -> Shape:
        """A new shard nests its dims as the whole does, so views of the whole fit it too."""
        return dense_strides(self.local_shape(coordinate), stride_order(self.strides))

    def axes_of(self, dim: int) -> tuple[int, ...]:
        """The mesh axes that shard `dim`."""
        return tuple(axis for axis in self.shard_axes if self.placements[axis].is_shard(dim))

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)} {describe(self.placements)}"


def shard_on(spec: Spec, axis: int) -> Shard:
    """The placement of one of the spec's `shard_axes`."""
    placement = spec.placements[axis]
    assert isinstance(placement, Shard)
    return placement


def partial_on(spec: Spec, axis: int) -> Partial:
    """The placement of one of the spec's `partial_axes`."""
    placement = spec.placements[axis]
    assert isinstance(placement, Partial)
    return placement


@lru_cache(maxsize=4096)
def _spans(factors: tuple[Factor, ...], counts: Shape, coordinate: Coordinate) -> Spans:
    return tuple(
        (size, *chunk(size, [counts[a] for a in axes], [coordinate[a] for a in axes]))
        for size, axes in factors
    )


@lru_cache(maxsize=4096)
def _build(
    mesh: Topology,
    shape: Shape,
    placements: tuple[Placement, ...],
    dtype: torch.dtype,
    strides: Shape,
    is_parameter: bool,
    merged_axes: tuple[int, ...],
    sum_dtype: torch.dtype | None,
) -> Spec:
    """Check and simplify the placements, derive the other fields, and intern the spec."""
    cuts, partial_axes = _sort_placements(mesh, shape, placements, dtype)
    factors = list(map(_uncut, shape))
    simplest, largest = list(placements), list(shape)
    ownership: list[Any] = [None] * mesh.ndim
    for dim, dim_cuts in cuts.items():
        factors[dim], largest[dim], by_axis = _cut(dim, shape[dim], mesh.shape, *dim_cuts.items())
        for axis, shard, key in by_axis:
            simplest[axis], ownership[axis] = shard, key
    if not partial_axes or sum_dtype is dtype:
        sum_dtype = None
    fields = {
        "mesh": mesh,
        "shape": shape,
        "placements": tuple(simplest),
        "dtype": dtype,
        "strides": strides,
        "is_parameter": is_parameter,
        "merged_axes": merged_axes,
        "sum_dtype": sum_dtype,
    }
    key = tuple(fields.values())
    spec = _interned.get(key)
    if spec is None:
        spec = object.__new__(Spec)
        numel = math.prod(shape)
        shard_axes = tuple([axis for axis, key in enumerate(ownership) if key])
        spec.__dict__.update(
            fields,
            shard_dtype=sum_dtype if sum_dtype and sum_dtype.itemsize > dtype.itemsize else dtype,
            ndim=len(shape),
            numel=numel,
            factors=tuple(factors),
            shard_axes=shard_axes,
            is_even=0 < numel == math.prod(largest) * mesh.count(shard_axes),
            partial_axes=partial_axes,
            largest_shard=tuple(largest),
            ownership=tuple(ownership),
        )
        with _interning:
            spec = _interned.setdefault(key, spec)
    return spec


@lru_cache(maxsize=1024)
def packed(spec: Spec) -> Spec:
    """The spec of a copy: without gaps, and with its dims nested in the same order."""
    return spec.replace(strides=dense_strides(spec.shape, stride_order(spec.strides)))


def is_dense(spec: Spec) -> bool:
    """Whether the elements fill their memory without gaps or overlaps, in any order of dims."""
    pairs = zip(spec.shape, spec.strides, packed(spec).strides, strict=True)
    return all(size <= 1 or own == dense for size, own, dense in pairs)


# Specs of a new shape share most of their dims with old ones, so each dim is cached by itself.


@lru_cache(maxsize=1024)
def _uncut(size: int) -> tuple[Factor, ...]:
    return (Factor(size),)


@lru_cache(maxsize=1024)
def _cut(
    dim: int, size: int, counts: Shape, *cuts: tuple[int, Shard]
) -> tuple[tuple[Factor, ...], int, list[tuple[int, Shard, object]]]:
    """A dim's factors, the first rank's length, and each axis's simplest shard and ownership."""
    factors, ownership = factorise(size, dict(cuts), counts), [None] * len(counts)
    largest = _deal(dim, factors, counts, ownership)
    return factors, largest, [(a, s, ownership[a]) for a, s in shards_of(dim, factors).items()]


def _sort_placements(
    mesh: Topology, shape: Shape, placements: tuple[Placement, ...], dtype: torch.dtype
) -> tuple[dict[int, dict[int, Shard]], tuple[int, ...]]:
    """Check the placements. Return the shards by dim and axis, and the axes that are partial."""
    if len(placements) != mesh.ndim:
        raise LayoutError(
            f"got {len(placements)} placements {describe(placements)} for a mesh of shape "
            f"{mesh.shape}; give one per mesh axis"
        )
    cuts: dict[int, dict[int, Shard]] = {}
    partials: dict[int, Partial] = {}
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard):
            if not -len(shape) <= placement.dim < len(shape):
                raise LayoutError(
                    f"{placement!r} is out of range for a tensor of shape {list(shape)}; "
                    "shard a dim that it has, or use Replicate()"
                )
            cuts.setdefault(placement.dim % len(shape), {})[axis] = placement
        elif isinstance(placement, Partial):
            partials[axis] = placement
            exact = not (dtype.is_floating_point or dtype.is_complex)
            if (exact and placement.reduce_op in ("avg", "norm")) or (
                dtype.is_complex and placement.reduce_op in ("max", "min", "norm")
            ):
                raise LayoutError(f"{placement!r} is not defined for {dtype}; use a real float")
        elif placement is not REPLICATE:
            raise LayoutError(f"{placement!r} is not a Shard, Replicate or Partial")
    if len({partial.family for partial in partials.values()}) > 1:
        raise LayoutError(
            f"{describe(placements)} mixes reductions whose order matters; reduce one of them first"
        )
    return cuts, tuple(partials)


def _deal(dim: int, factors: Sequence[Factor], counts: Shape, ownership: list[Any]) -> int:
    """Record how each axis deals out the dim's indices, and return the first rank's length.

    An axis gives index `i` to its rank `i % period // block`, whatever the other axes do, unless
    an axis before it in its chain split unevenly.
    """
    largest = 1
    for position, (length, axes) in enumerate(factors):
        unit = math.prod([factor.size for factor in factors[position + 1 :]])
        uneven = None
        for axis in axes:
            block = (length + counts[axis] - 1) // counts[axis]
            ownership[axis] = (dim, length * unit, block * unit, uneven)
            if uneven or length % counts[axis]:
                uneven = (axis, unit, ownership[axis])
            length = block
        largest *= length
    return largest
