"""Pack, unpack and reduce: any list of strided boxes, cast and scaled, in one launch.

These are the copies around a collective. In torch each box would take a launch of its own. Here the
boxes are rows of a table on the device, and each program finds its tile in that table.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from tshard.kernels import backend, tables
from tshard.kernels.boxes import Box, extent, simplify

KINDS = ("sum", "avg", "max", "min", "product", "norm")
_COMBINE = {"max": torch.maximum, "min": torch.minimum, "product": torch.mul}
_WIDE = (torch.float32, torch.float64)
_NO_ARITHMETIC = (torch.uint16, torch.uint32, torch.uint64)  # Torch only stores these.
# A launch takes its tensors' addresses as arguments, padded to one of these counts so that few
# binaries serve. They change from step to step, so a table would need an upload each time.
_ADDRESS_COUNTS = (8, 32)
_MOST_ADDRESS_TABLES = 256  # For more tensors than that. A model's equal blocks share one move.


class _Move:
    """What Copy and Reduce share. The targets of different boxes must not overlap."""

    def __init__(self, boxes: Sequence[Box], kind: str, p: float) -> None:
        self.boxes = simplify(boxes)
        self.kind = kind
        self.p = p
        self._tile = 4096 if kind == "copy" else 2048  # Elements for one program.
        self._tables: tables.Tables = {}  # By vector width.
        self._addresses: tables.Tables = {}  # Of calls with very many tensors.

    def __call__(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], scale: float = 1.0
    ) -> None:
        if not self.boxes or targets[0].is_meta:
            return
        target = targets[0]
        source = sources[0] if sources else target
        triton = backend.use_triton(target, source)
        if triton:
            self._launch(sources or (target,), targets, float(scale))
        else:
            self._twin(sources, targets, scale)
        if backend.recordings:
            read = sum(math.prod(b.shape) * len(b.parts) for b in self.boxes if b.source >= 0)
            written = sum(math.prod(box.shape) for box in self.boxes)
            name = "copy" if self.kind == "copy" else "reduce"
            backend.note_bytes(
                name, triton, read * source.element_size(), written * target.element_size()
            )

    def _twin(self, sources: Sequence[Tensor], targets: Sequence[Tensor], scale: float) -> None:
        """The same in torch ops, with a strided view of each box."""
        for shape, read_at, read_strides, write_at, write_strides, s, t, parts in self.boxes:
            target = _view(targets[t], shape, write_strides, write_at)
            if s < 0:
                target.zero_()
                continue
            source = sources[s]
            if len(parts) == 1:
                value = _view(source, shape, read_strides, read_at + parts[0])
            else:
                views = [_view(source, shape, read_strides, read_at + at) for at in parts]
                if self.kind == "sum" and scale == 1 and source.dtype is target.dtype in _WIDE:
                    torch.add(views[0], views[1], out=target)  # With no buffer in between.
                    for view in views[2:]:
                        target.add_(view)
                    continue
                value = _combine(views, self.kind, self.p, target.dtype)
            if scale != 1.0:
                value = _scaled(value, scale)
            target.copy_(value)

    def _launch(self, sources: Sequence[Tensor], targets: Sequence[Tensor], scale: float) -> None:
        source, target = sources[0], targets[0]
        # Elements of the narrower dtype in 16 bytes, the widest load or store of one thread.
        vector = 16 // min(source.element_size(), target.element_size())
        rows = partial(_table, self.boxes, self._tile, vector)
        table = tables.on_device(self._tables, vector, rows, target.device)
        addresses, address_table = self._addresses_of([*sources, *targets])
        tiles, dims, huge = self._geometry
        alignments = source.data_ptr() % 16, target.data_ptr() % 16
        # A trip through fp32 would rewrite NaNs, and so spoil packed bits that are kept as floats.
        keeps_bits = self.kind == "copy" and source.dtype is target.dtype and scale == 1
        kind = "bits" if keeps_bits else self.kind
        self._launcher(
            (kind, source.dtype, target.dtype, len(sources) + len(targets), *alignments),
            tiles, source, target, table, addresses, address_table, len(self.boxes), len(sources),
            scale, self.p, KIND=kind, PARTS=len(self.boxes[0].parts), DIMS=dims, HUGE=huge,
            TILE=self._tile, VECTOR=vector, num_warps=8,
        )  # fmt: skip

    def _addresses_of(
        self, tensors: Sequence[Tensor]
    ) -> tuple[tuple[int, ...] | None, Tensor | None]:
        """As arguments, or else as a table. One source and one target need neither."""
        if len(tensors) == 2:
            return None, None
        if tensors[-1].is_cuda and backend.interpreting():
            raise RuntimeError(
                "Triton's interpreter cannot move several CUDA tensors in one launch: "
                "unset TRITON_INTERPRET, or set TSHARD_KERNELS=torch"
            )
        pointers = tuple([tensor.data_ptr() for tensor in tensors])
        for count in _ADDRESS_COUNTS:
            if len(pointers) <= count:
                return backend.opaque(pointers + (0,) * (count - len(pointers))), None
        if len(self._addresses) > _MOST_ADDRESS_TABLES:
            del self._addresses[next(iter(self._addresses))]
        device = tensors[-1].device
        return None, tables.on_device(self._addresses, pointers, lambda: pointers, device)

    @cached_property
    def _launcher(self) -> backend.Launcher:
        return backend.Launcher("move.move")

    @cached_property
    def _geometry(self) -> tuple[int, int, bool]:
        """The number of tiles, the most dims of a box, and whether indices need 64 bits."""
        sizes = [math.prod(box.shape) for box in self.boxes]
        tiles = sum(backend.ceil_div(size, self._tile) for size in sizes)
        return tiles, max(len(box.shape) for box in self.boxes), max(sizes) + self._tile >= 2**31


class Copy(_Move):
    """Copies boxes from sources to targets. A box whose source is -1 writes zeros.

    Build it once and call it often. All sources share one dtype, and all targets share one.
    `is_identity` says that it only copies the first elements of source 0 to the same places in
    target 0, so that the caller may use the source itself.
    """

    def __init__(self, boxes: Sequence[Box]) -> None:
        super().__init__(boxes, "copy", 1.0)
        self.is_identity = is_identity(self.boxes)


class Reduce(_Move):
    """Combines each box's partials in the order of its `parts`, in at least fp32.

    A "norm" keeps signs, so that one value among zeros comes back exactly:
    it is sign(s) * |s|^(1/p) for s = sum(sign(x) * |x|^p), computed without overflow.
    """

    def __init__(self, boxes: Sequence[Box], kind: str, p: float = 2.0) -> None:
        if kind not in KINDS:
            raise ValueError(f"cannot reduce by {kind!r}: use one of {', '.join(KINDS)}")
        if kind == "norm" and not 0 < p < math.inf:
            raise ValueError(f"a norm needs a finite p > 0, not {p}: use 'max' or 'min' for inf")
        counts = {len(box.parts) for box in boxes if box.source >= 0}
        if len(counts) > 1 or 0 in counts:
            raise ValueError(f"all boxes need one positive number of parts, not {sorted(counts)}")
        unread = (0,) * max(counts, default=1)
        boxes = [box if box.source >= 0 else box._replace(parts=unread) for box in boxes]
        super().__init__(boxes, kind, float(p))


def is_identity(boxes: list[Box]) -> bool:
    """Whether the boxes copy just the first elements of source 0 to the same places in target 0."""
    count = end = 0
    for box in boxes:
        if box.source or box.target or box.source_offset != box.target_offset:
            return False
        if box.source_strides != box.target_strides:
            return False
        count += math.prod(box.shape)
        end = max(end, box.target_offset + extent(box.shape, box.target_strides))
    return count == end > 0


def _table(boxes: list[Box], tile_size: int, vector: int) -> list[int]:
    """One row for each box: its first tile, its size, whether it moves in vectors, its source and
    target, their offsets; each dim's size and two strides, innermost first; its parts."""
    dims = max(len(box.shape) for box in boxes)
    table: list[int] = []
    tile = 0
    for shape, read_at, read_strides, write_at, write_strides, source, target, parts in boxes:
        size = math.prod(shape)
        steps = math.gcd(shape[-1], *read_strides[:-1], *write_strides[:-1], *parts)
        dense = write_strides[-1] == 1 and (read_strides[-1] == 1 or source < 0)
        table += tile, size, int(dense and steps % vector == 0), source, target, read_at, write_at
        for d in reversed(range(len(shape))):
            table += shape[d], read_strides[d], write_strides[d]
        table += (1, 0, 0) * (dims - len(shape)) + parts
        tile += backend.ceil_div(size, tile_size)
    return table


def _is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _scaled(value: Tensor, scale: float) -> Tensor:
    dtype = torch.float64 if _is_integral(value.dtype) else backend.compute_dtype(value.dtype)
    return value.to(dtype) * scale


def _view(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], at: int) -> Tensor:
    """A box that starts `at` elements into the tensor. Often it is all of it."""
    if not at and tensor.stride() == strides and tensor.shape == shape:
        return tensor
    return tensor.as_strided(shape, strides, tensor.storage_offset() + at)


def _combine(parts: list[Tensor], kind: str, p: float, target: torch.dtype) -> Tensor:
    """Reduce two or more terms in order, in a dtype wide enough for the arithmetic."""
    dtype = parts[0].dtype
    if kind == "norm":
        dtype = torch.float64 if _is_integral(dtype) else backend.compute_dtype(dtype)
        return _signed_norm([part.to(dtype) for part in parts], p)
    if dtype == torch.uint64 and kind in ("max", "min"):
        flip = -(2**63)  # Flipping the top bit maps unsigned order to signed order.
        flipped = [part.view(torch.int64) ^ flip for part in parts]
        return (_combine(flipped, kind, p, target) ^ flip).view(dtype)
    if dtype in _NO_ARITHMETIC or (kind == "avg" and _is_integral(dtype)):
        wide = torch.int64
    else:
        wide = backend.compute_dtype(dtype)
    # On bool, torch's add is OR and its mul is AND.
    combine = _COMBINE.get(kind, torch.add)
    if wide == dtype:
        total = combine(parts[0], parts[1])
    else:
        total = combine(parts[0].to(wide), parts[1].to(wide))
    for part in parts[2:]:
        combine(total, part if wide == dtype else part.to(wide), out=total)
    if kind != "avg":
        return total
    if not _is_integral(dtype):
        return total.div_(len(parts))
    if _is_integral(target) and target != torch.bool:
        return total.div_(len(parts), rounding_mode="trunc")
    return total.double() / len(parts)


def _signed_norm(parts: list[Tensor], p: float) -> Tensor:
    """The norm that `Reduce` describes. Dividing by the largest term first avoids overflow."""
    largest = parts[0].abs()
    for part in parts[1:]:
        largest = torch.maximum(largest, part.abs())
    powers = torch.zeros_like(parts[0])
    for part in parts:
        size = part.abs()
        powers += part.sgn() * torch.where(size == largest, 1.0, size / largest) ** p
    return powers.sgn() * largest * powers.abs() ** (1 / p)
