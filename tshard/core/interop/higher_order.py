"""Ops that take functions: `flex_attention`, `torch.cond` and `torch.while_loop`.

Torch's own implementations see only shards. Autograd sees `to_local` and `from_local` around them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tshard._torch import subclass
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.layouts import Placements
from tshard.core.redistribution import join, on_mesh, redistribute, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.core.value import Maker
from tshard.kernels.boxes import Span, global_indices
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.placements import REPLICATE, Partial, Placement, Shard
from tshard.propagation.spec import Spec, packed
from tshard.transfer.sizes import hints

Function = Callable[..., Any]


def _shard(
    tensor: Tensor, like: ShardedTensor, layout: Placements = None, of_gradient: Placements = None
) -> Tensor:
    """This rank's shard of any tensor, in a layout on the mesh of `like`."""
    mesh = mesh_in(spec_of(like))
    sharded = on_mesh(tensor, mesh, like._value.maker_for(tensor.shape))
    return to_local(redistribute(sharded, mesh, layout), of_gradient)


def _flex_attention(
    usual: Function,
    like: ShardedTensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, object],
    score_buffers: tuple[object, ...] = (),
    mask_buffers: tuple[object, ...] = (),
) -> tuple[Tensor, ...]:
    """Sharded by sample, head and query. The two functions get each one's number in the whole."""
    mesh = mesh_in(spec_of(like))
    assert mesh.coordinate is not None
    layout, key_layout = _attention_layouts(query, key, spec_of(like), mesh, block_mask[-3])
    spec = Spec(mesh, hints(query.shape), layout)
    # What all shards share gets a term of its gradient from each.
    shared = [Partial() if placement.is_shard() else REPLICATE for placement in layout]
    of_key = [
        own if own.is_shard() else other for own, other in zip(key_layout, shared, strict=True)
    ]
    spans = [[Span(*span) for span in spec.spans(dim, mesh.coordinate)] for dim in range(3)]
    samples, heads, queries = (global_indices(each, query.device) for each in spans)

    def own_blocks(table: Tensor) -> Tensor:
        table = table.full_tensor() if isinstance(table, ShardedTensor) else table
        for dim, held in enumerate((samples, heads)):
            table = table if table.shape[dim] == 1 else table.index_select(dim, held)
        return table

    def captured(buffers: tuple[object, ...]) -> tuple[object, ...]:
        return (
            samples,
            heads,
            queries,
            *map_leaves(lambda t: _shard(t, like, None, shared), buffers, Tensor),
        )

    *tables, mask_mod = block_mask
    tables = map_leaves(own_blocks, tables, Tensor)
    if spec.axes_of(2) and tables[-2] <= query.shape[2]:  # Without a mask, one block has it all.
        tables = _own_query_blocks(tables, spans[2][0])

    def own_score(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *rest: Tensor) -> Any:
        return score_mod(score, rest[0][b], rest[1][h], rest[2][q], k, *rest[3:])

    def own_mask(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *rest: Tensor) -> Any:
        return mask_mod(rest[0][b], rest[1][h], rest[2][q], k, *rest[3:])

    results = usual(
        _shard(query, like, layout),
        _shard(key, like, key_layout, of_key),
        _shard(value, like, key_layout, of_key),
        own_score,
        (*tables, own_mask),
        scale,
        options,
        captured(score_buffers),
        captured(mask_buffers),
    )

    def joined(local: Tensor) -> Tensor:
        if local.ndim < 3:  # A statistic that was not asked for.
            return local
        shape = (*query.shape[:3], *local.shape[3:])
        whole = Spec(mesh, hints(shape), layout, local.dtype)
        return join(local, whole, like._value.maker_for(shape))

    return tuple(map(joined, results))


def _own_query_blocks(tables: list[Any], queries: Span) -> list[Any]:
    """A block mask's tuple for only these queries. Torch derives backward's tables again."""
    from torch.nn.attention.flex_attention import BlockMask

    (_, keys, *by_query), size = tables[:6], tables[-2]
    rows = slice(queries.start // size, -(-(queries.start + queries.length) // size))
    own = [None if table is None else table[:, :, rows].contiguous() for table in by_query]
    options: Any = {"BLOCK_SIZE": tuple(tables[-2:]), "seq_lengths": (queries.length, keys)}
    return list(BlockMask.from_kv_blocks(*own, **options).as_tuple()[:-1])  # type: ignore[arg-type]


def _attention_layouts(
    query: Tensor, key: Tensor, like: Spec, mesh: Mesh, block: int
) -> tuple[list[Placement], list[Placement]]:
    """Of queries and of keys. A key head stays with its queries, and no shard is empty."""
    sizes, key_sizes = hints(query.shape), hints(key.shape)
    group = sizes[1] // key_sizes[1] if key_sizes[1] > 1 else 1
    layout: list[Placement] = [REPLICATE] * mesh.ndim
    for axis in like.shard_axes:
        for cut in (Shard(0), Shard(1, unit=group), Shard(2)):
            tried = [*layout[:axis], cut, *layout[axis + 1 :]]
            last = Spec(mesh, sizes, tried).local_shape(tuple(n - 1 for n in mesh.shape))
            first = Spec(mesh, sizes, tried).local_shape((0,) * mesh.ndim)
            # A rank's queries must begin where a block of the mask does.
            is_aligned = (
                cut.dim < 2 or block > sizes[2] or (first[2] % block == 0 and first == last)
            )
            if like.placements[axis].is_shard(cut.dim) and 0 not in last and is_aligned:
                layout = tried
    return layout, [
        Shard(cut.dim)
        if isinstance(cut, Shard) and cut.dim < 2 and key_sizes[cut.dim] > 1
        else REPLICATE
        for cut in layout
    ]


class _Crossing:
    """Carries tensors through torch's control flow as shards, in the layouts that it first saw."""

    def __init__(self, like: ShardedTensor) -> None:
        self.like = like
        self.known: list[tuple[Spec, Maker] | None] | None = None

    def shards(self, items: Sequence[object]) -> tuple[object, ...]:
        if self.known is None:
            self.known = [
                (packed(spec_of(item).without_terms()), item._value.maker)
                if isinstance(item, ShardedTensor)
                else None
                for item in items
            ]
        return tuple(self._shard(*pair) for pair in zip(items, self.known, strict=True))

    def _shard(self, item: object, known: tuple[Spec, Maker] | None) -> object:
        if known and isinstance(item, Tensor):
            return _shard(item, self.like, known[0].placements)
        return _plain(item)

    def joined(self, shards: Sequence[Any]) -> tuple[object, ...]:
        pairs = zip(shards, self.known or (), strict=True)
        return tuple(join(shard, *known) if known else shard for shard, known in pairs)


def _plain(item: object) -> object:
    return item.full_tensor() if isinstance(item, ShardedTensor) else item


def _cond(
    usual: Function,
    like: ShardedTensor,
    predicate: object,
    if_true: Function,
    if_false: Function,
    operands: Sequence[object],
) -> object:
    if not like._value.is_traced:
        return (if_true if predicate else if_false)(*operands)
    inputs, outputs = _Crossing(like), _Crossing(like)

    def branch(function: Function) -> Function:
        def run(*shards: object) -> object:
            # Both branches must give a gradient the same strides, even if it is empty.
            dense = map_leaves(lambda t: t * 1 if t.is_floating_point() else t, shards, Tensor)
            return outputs.shards(function(*inputs.joined(dense)))

        return run

    shards = inputs.shards(operands)
    return outputs.joined(usual(_plain(predicate), branch(if_true), branch(if_false), shards))


def _while_loop(
    usual: Function,
    like: ShardedTensor,
    goes_on: Function,
    body: Function,
    carried: Sequence[object],
    constant: Sequence[object],
    **options: object,
) -> object:
    if not like._value.is_traced:
        while goes_on(*carried, *constant):
            carried = body(*carried, *constant)
        return tuple(carried)
    state, rest, count = _Crossing(like), _Crossing(like), len(carried)

    def joined(shards: Sequence[object]) -> tuple[object, ...]:
        return (*state.joined(shards[:count]), *rest.joined(shards[count:]))

    return state.joined(
        usual(
            lambda *shards: _plain(goes_on(*joined(shards))),
            lambda *shards: state.shards(body(*joined(shards))),
            state.shards(carried),
            rest.shards(constant),
            **options,
        )
    )


def _call(own: Function, usual: Function, *args: object, **kwargs: object) -> object:
    like = next(leaves(args, ShardedTensor), None)
    return usual(*args, **kwargs) if like is None else own(usual, like, *args, **kwargs)


def install() -> None:
    forms: dict[str, Function] = {
        "flex_attention": _flex_attention,
        "cond": _cond,
        "while_loop": _while_loop,
    }
    for name, own in forms.items():
        subclass.around_higher_order_op(name, partial(_call, own))
