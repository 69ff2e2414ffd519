"""What `torch.distributed.tensor.experimental` offers. These are as stable as the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch.subclass import pytree
from tshard.core.layouts import Placements, as_placements, make_spec
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.propagation.placements import REPLICATE, describe

__all__ = ["implicit_replication", "local_map"]


@contextmanager
def implicit_replication() -> Iterator[None]:
    """Changes nothing: a plain tensor always counts as replicated."""
    yield


def local_map(
    func: Callable[..., object] | None = None,
    out_placements: Placements = None,
    in_placements: Sequence[Placements] | None = None,
    in_grad_placements: Sequence[Placements] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable[..., Any]:
    """Make a function of shards, such as your own kernel, into one of sharded tensors.

    `in_placements` and `in_grad_placements` have a layout for each positional argument, and None
    for what is no tensor. `out_placements` is the result's layout, or a tuple of one for each.
    """
    if func is None:
        settings = out_placements, in_placements, in_grad_placements, device_mesh
        again = partial(local_map, redistribute_inputs=redistribute_inputs)
        return lambda function: again(function, *settings)

    @wraps(func)
    def on_shards(*args: object, **kwargs: object) -> object:
        items, structure = pytree.tree_flatten(args)
        layouts = _one_each(in_placements, items, "in_placements")
        gradients = _one_each(in_grad_placements, items, "in_grad_placements")
        mesh, is_sharded, is_even = device_mesh, False, True
        for i, item in enumerate(items):
            if isinstance(item, ShardedTensor):
                item = (
                    item if layouts[i] is None else _laid_out(item, layouts[i], redistribute_inputs)
                )
                mesh, is_sharded = mesh or item.device_mesh, True
                is_even = is_even and item._value.spec.is_even
                items[i] = item.to_local(grad_placements=gradients[i])
        result = func(*pytree.tree_unflatten(items, structure), **kwargs)
        if not is_sharded:
            return result
        items, structure = pytree.tree_flatten(result)
        given = out_placements if isinstance(out_placements, tuple) else (out_placements,)
        for i, layout in enumerate(_one_each(given, items, "out_placements")):
            if isinstance(items[i], Tensor):
                # After uneven inputs only the other ranks can tell the whole's shape.
                items[i] = ShardedTensor.from_local(items[i], mesh, layout, run_check=not is_even)
        return pytree.tree_unflatten(items, structure)

    return on_shards


def _one_each(
    given: Sequence[Placements] | None, items: list[object], name: str
) -> list[Placements]:
    if given is not None and len(given) != len(items):
        raise ValueError(f"local_map: {name} has {len(given)} layouts for {len(items)} values")
    return [None] * len(items) if given is None else list(given)


def _laid_out(tensor: ShardedTensor, wanted: Placements, may_move: bool) -> ShardedTensor:
    if not may_move:
        spec = spec_of(tensor)
        layout = as_placements(wanted, spec.mesh)
        layout = make_spec("local_map", spec.mesh, spec.shape, layout, spec.dtype).placements
        for own, asked in zip(spec.placements, layout, strict=True):
            was_settled = own is REPLICATE and asked.is_partial()
            if own is not asked and not was_settled:
                raise ValueError(
                    f"local_map got {spec}, where in_placements has {describe(layout)}; "
                    "redistribute it, or pass redistribute_inputs=True"
                )
    return tensor.redistribute(None, wanted)
