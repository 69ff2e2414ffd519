"""Ops that move elements about without computing. Any pending reduction passes through them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tshard.propagation.call import Call
from tshard.propagation.placements import REDUCE_OPS
from tshard.propagation.registry import rule
from tshard.propagation.rule import Dim, Linear, Rule
from tshard.propagation.rules.dims import EXTRA, LETTERS, REARRANGES, along, letters, wrap_dims
from tshard.propagation.windows import shapes_of, windowed_dims


@rule("alias detach lift_fresh")
def same(call: Call) -> Rule:
    return along(call, (), REARRANGES)


@rule("permute t transpose")
def permute(call: Call) -> Rule:
    ndim = call.self.ndim
    order = list(call.get("dims", range(ndim)))
    if call.schema.name != "permute" and ndim:
        first, second = call.get("dim0", 0), call.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    dims = letters(ndim)
    return Rule([dims], [[dims[i] for i in order]], linear=REARRANGES)


@rule("_unsafe_view view")
def view(call: Call) -> Rule:
    """A reshape regroups the factors. A view as another dtype keeps only dims of unchanged size."""
    source, result = call.self, call.results[0]
    if call.get("dtype") is None:
        return _regroup(source.shape, result.shape)
    return along(call, ())


@rule("squeeze")
def squeeze(call: Call) -> Rule:
    source = call.self
    named = wrap_dims(call.get("dim", range(source.ndim)), source.ndim)
    dims = letters(source.ndim, [dim for dim in named if source.shape[dim] == 1])
    return Rule([dims], [[dim for dim in dims if dim]], linear=REARRANGES)


@rule("unsqueeze")
def unsqueeze(call: Call) -> Rule:
    dims = letters(call.self.ndim + 1, wrap_dims(call.dim, call.self.ndim + 1))
    return Rule([[dim for dim in dims if dim]], [dims], linear=REARRANGES)


def _regroup(old: Sequence[int], new: Sequence[int]) -> Rule:
    """Write both shapes as products of the same factors, from the outermost inwards.

    For [B, S, H * D] -> [B, S, H, D] that gives `ab(c*d)->abcd`, so a shard of the features becomes
    a shard of the heads. Side 0 is the old shape, and side 1 the new.
    """
    sides: list[list[list[str | int]]] = [[[] for _ in old], [[] for _ in new]]
    left = [list(old), list(new)]  # What is not yet accounted for of each dim.
    sizes: dict[str, int] = {}

    def next_dim(side: int) -> int:
        return next(dim for dim, size in enumerate(left[side]) if size > 1)

    def take(side: int, size: int, name: str | None = None) -> None:
        dim = next_dim(side)
        sides[side][dim].append(name or size)
        left[side][dim] //= size

    while math.prod(left[0]) > 1:
        common = math.gcd(left[0][next_dim(0)], left[1][next_dim(1)])
        if common > 1:
            name = LETTERS[len(sizes)]
            sizes[name] = common
            take(0, common, name)
            take(1, common, name)
            continue
        # As in 2x3 -> 3x2, nothing here can be sharded until the two shapes meet again.
        taken = [1, 1]
        while taken[0] != taken[1] or taken[0] == 1:
            side = int(taken[1] < taken[0])
            size = left[side][next_dim(side)]
            taken[side] *= size
            take(side, size)
    return Rule([sides[0]], [sides[1]], sizes, linear=REARRANGES)


@rule("expand")
def expand(call: Call) -> Rule:
    old, new = call.self.shape, call.results[0].shape
    dims, lead = letters(len(new)), len(new) - len(old)
    kept = [dims[lead + i] if size == new[lead + i] else "" for i, size in enumerate(old)]
    return Rule([kept], [dims], linear=REARRANGES)


@rule("repeat")
def repeat(call: Call) -> Rule | None:
    """A dim that is tiled `count` times is `count` groups of the old dim, each sharded alike."""
    if 0 in call.repeats:
        return None
    lead = len(call.repeats) - call.self.ndim
    names = LETTERS[: call.self.ndim]
    tiled = [(count, name) for count, name in zip(call.repeats[lead:], names, strict=True)]
    return Rule([names], [[""] * lead + tiled], linear=REARRANGES)


@rule("select unbind")
def select(call: Call) -> Rule:
    dims = letters(call.self.ndim, wrap_dims(call.dim, call.self.ndim))
    return Rule([dims], [[dim for dim in dims if dim]] * len(call.results), linear=REARRANGES)


def _in_blocks(dims: Sequence[Dim], dim: int, size: int, block: int) -> list[Dim]:
    """Where all cuts fall between equal blocks, the blocks can be sharded alike: a fused QKV."""
    inner: Dim = (size // block, EXTRA) if block > 1 and size else ""
    return [inner if i == dim else other for i, other in enumerate(dims)]


def is_trimmed(call: Call) -> bool:
    """Whether a slice keeps most of a cut dim, as shifted logits do. Ranks then swap halos."""
    source, result = shapes_of(call)
    dim = call.dim % len(source)
    return source[dim] / 2 < result[dim] < source[dim] and dim in windowed_dims(call)


@rule("slice")
def slice_(call: Call) -> Rule:
    """The sliced dim stays sharded if all or most of it is kept, or if the cuts are at blocks."""
    source, result = call.self, call.results[0]
    dim = call.dim % source.ndim
    size, length = source.shape[dim], result.shape[dim]
    dims = letters(source.ndim)
    if size == length or is_trimmed(call):
        return Rule([dims], [dims], linear=REARRANGES)
    start = slice(call.start, call.end).indices(size)[0]
    block = math.gcd(start, length, size) if call.step == 1 and length else 1
    cut = [_in_blocks(dims, dim, n, block) for n in (size, length)]
    return Rule(cut[:1], cut[1:], linear=REARRANGES)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def split(call: Call) -> Rule:
    source = call.self
    dim, dims = call.dim % source.ndim, letters(source.ndim)
    sizes = [result.shape[dim] for result in call.results]
    block = math.gcd(*sizes) if all(sizes) else 1
    pieces = [_in_blocks(dims, dim, size, block) for size in sizes]
    return Rule([_in_blocks(dims, dim, source.shape[dim], block)], pieces, linear=REARRANGES)


def _joins(call: Call) -> list[Linear]:
    """Pending reductions pass through a concatenation if no operand is cast."""
    unchanged = all(spec.dtype == call.results[0].dtype for spec in call.operands)
    return [Linear(tuple(range(len(call.operands))), REDUCE_OPS)] * unchanged


@rule("cat")
def cat(call: Call) -> Rule:
    """The inverse of `split`: the joined dim may be sharded within blocks that divide each part."""
    result = call.results[0]
    dim, dims = call.dim % result.ndim, letters(result.ndim)
    block = math.gcd(*(spec.shape[dim] for spec in call.operands if spec.ndim == result.ndim))
    # Torch lets an empty vector join anything.
    pieces = [
        _in_blocks(dims, dim, spec.shape[dim], block) if spec.ndim == result.ndim else [""]
        for spec in call.operands
    ]
    return Rule(pieces, [_in_blocks(dims, dim, result.shape[dim], block)], linear=_joins(call))


@rule("stack")
def stack(call: Call) -> Rule:
    ndim = call.results[0].ndim
    dims = letters(ndim, wrap_dims(call.dim, ndim))
    return Rule([[dim for dim in dims if dim]] * len(call.operands), [dims], linear=_joins(call))


def _diagonal_dims(call: Call, ndim: int) -> tuple[list[Dim], list[Dim]]:
    """The dims of a tensor, and of its diagonal."""
    dims = letters(ndim, wrap_dims([call.dim1, call.dim2], ndim))
    return dims, [*(dim for dim in dims if dim), ""]


@rule("diagonal")
def diagonal(call: Call) -> Rule:
    square, line = _diagonal_dims(call, call.self.ndim)
    return Rule([square], [line], linear=REARRANGES)


@rule("diag_embed diagonal_backward")
def diagonal_backward(call: Call) -> Rule:
    square, line = _diagonal_dims(call, call.results[0].ndim)
    return Rule([line], [square], linear=[Linear((0,))])


@rule("unfold")
def unfold(call: Call) -> Rule:
    dims = letters(call.self.ndim, wrap_dims(call.dimension, call.self.ndim))
    return Rule([dims], [[*dims, ""]], linear=REARRANGES)


@rule("unfold_backward")
def unfold_backward(call: Call) -> Rule:
    ndim = call.results[0].ndim
    dims = letters(ndim, wrap_dims(call.dim, ndim))
    return Rule([[*dims, ""]], [dims], linear=[Linear((0,))])


@rule("view_as_real")
def view_as_real(call: Call) -> Rule:
    dims = letters(call.self.ndim)
    return Rule([dims], [[*dims, ""]])


@rule("view_as_complex")
def view_as_complex(call: Call) -> Rule:
    dims = letters(call.self.ndim - 1)
    return Rule([[*dims, ""]], [dims])


@rule("select_backward select_scatter")
def select_backward(call: Call) -> Rule:
    ndim = call.results[0].ndim
    dims = letters(ndim, wrap_dims(call.dim, ndim))
    selected = [dim for dim in dims if dim]
    if call.schema.name == "select_scatter":
        return Rule([dims, selected], [dims])
    return Rule([selected], [dims], linear=[Linear((0,))])


@rule("slice_backward slice_scatter")
def slice_backward(call: Call) -> Rule:
    """A slice of everything leaves the dim's size alone, and so that dim too can be sharded."""
    if call.schema.name == "slice_scatter":
        return along(call, ())
    windowed = [call.dim % call.results[0].ndim] * is_trimmed(call)
    return along(call, (), [Linear((0,))], windowed)
