"""Calls that no single plan covers: several meshes, a rank's own batch, or lists that alias."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tshard._torch import dynamo
from tshard.comm.mesh import Mesh, common_mesh, mesh_in
from tshard.core.dispatch.execution import Args, Kwargs
from tshard.core.dispatch.local_batch import meets_own_batch, run_on_own_batch
from tshard.core.redistribution import lifted
from tshard.core.tensor import ShardedTensor, spec_of, value_of, wrap
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.schemas import Op, schema_of


def _meshes(tree: object) -> list[Mesh]:
    return list(dict.fromkeys(mesh_in(t._value.spec) for t in leaves(tree, ShardedTensor)))


def mesh_of_call(op: Op, args: Args, kwargs: Kwargs) -> Mesh | None:
    """None if the call must run in parts."""
    first, *others = _meshes((args, kwargs))
    return None if others or (first.local_axes and meets_own_batch(op, args, kwargs)) else first


def _is_per_element(op: Op) -> bool:
    name = schema_of(op).name
    return name.startswith(("_foreach_", "_amp_foreach_", "_fused_ad", "_fused_sgd"))


def writes_twice(op: Op, args: Args) -> bool:
    """Whether a list op writes to one memory through two aliases, of which one may be a mirror."""
    if not _is_per_element(op):
        return False
    roots = [t._value.root or t._value for t in args[0] if isinstance(t, ShardedTensor)]
    mirrored = [root for root in roots if root.mirrors is not None]
    return len(set(mirrored)) < len(mirrored)


def run_in_parts(op: Op, args: Args, kwargs: Kwargs, one_by_one: bool = False) -> Any:
    """A list op runs once for each mesh. Any other sees all its operands on the widest."""
    if not _is_per_element(op):
        return _run_lifted(op, args, kwargs)
    count = len(args[0])

    def part(item: object, places: list[int]) -> Any:
        if isinstance(item, (list, tuple)) and len(item) == count:
            return [item[place] for place in places]
        if isinstance(item, ShardedTensor) and not one_by_one:  # A scale or a flag, for all.
            return item if item is written_for_all else item.full_tensor()
        return item

    written_for_all = args[1] if schema_of(op).name.startswith("_amp_") else None
    lists = [arg for arg in args if isinstance(arg, (list, tuple)) and len(arg) == count]
    groups: dict[object, list[int]] = {}
    for place in range(count):
        meshes = tuple(_meshes([items[place] for items in lists]))
        groups.setdefault(place if one_by_one else meshes, []).append(place)
    if len(groups) == 1 and not one_by_one:
        lone = [*_meshes(lists), *_meshes([written_for_all])]
        if len(set(lone)) > 1 or meets_own_batch(op, args, kwargs):
            return _run_lifted(op, args, kwargs)
    results: dict[int, Tensor] = {}
    for places in groups.values():
        own = [part(arg, places) for arg in args]
        found = op(*own, **{name: part(item, places) for name, item in kwargs.items()})
        results.update(zip(places, found or (), strict=False))
    return [results[place] for place in range(count)] if results else None


def _run_lifted(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if meets_own_batch(op, args, kwargs):
        return run_on_own_batch(op, args, kwargs)
    with dynamo.untraced():
        mesh = common_mesh(_meshes((args, kwargs)))
    if mesh is None:
        specs = dict.fromkeys(map(spec_of, leaves((args, kwargs), ShardedTensor)))
        shown = " and ".join(f"{spec} on a {spec.mesh}" for spec in specs)
        raise ValueError(
            f"{op} got operands on unrelated meshes: {shown}. Use one mesh, or slices of one"
        )
    writes = bool(schema_of(op).written)

    def lift(tensor: ShardedTensor) -> ShardedTensor:
        value = value_of(tensor)
        return tensor if value.spec.mesh is mesh else wrap(lifted(value, mesh, writes))

    wide_args, wide_kwargs = map_leaves(lift, (args, kwargs), ShardedTensor)
    result = op(*wide_args, **wide_kwargs)
    return args[0] if writes and result is wide_args[0] else result
