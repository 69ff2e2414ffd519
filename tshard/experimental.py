"""What `torch.distributed.tensor.experimental` offers. These are as stable as the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch.subclass import pytree
from tshard.comm.mesh import mesh_of
from tshard.core.from_shards import even_whole
from tshard.core.layouts import Placements, as_placements, make_spec
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.propagation.placements import REPLICATE, describe

__all__ = ["implicit_replication", "local_map"]


@contextmanager
def implicit_replication() -> Iterator[None]:
    """A context that changes nothing, for programs written for DTensor.

    In tshard a plain tensor that meets a sharded one always counts as replicated.

    Example:
        ```python
        with implicit_replication():
            y = sharded + torch.ones(4)
        ```
    """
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
    """Turn a function of shards, such as your own kernel, into a function of sharded tensors.

    Sharded positional arguments reach `func` as this rank's plain shards, and the tensors that it
    returns are joined again. Keyword arguments pass unchanged. If no positional argument is
    sharded, the results stay plain.

    Args:
        func: The function. Without it, `local_map` returns a decorator.
        out_placements: The result's layout as a list, or a tuple with a layout for each result.
        in_placements: The layout of each positional argument once nests are flattened, and None for
            what is no tensor. By default, any layout is accepted.
        in_grad_placements: The layout in which `func`'s backward leaves each argument's gradient.
        device_mesh: The results' mesh. By default, that of the first sharded argument.
        redistribute_inputs: Whether to move an argument that is not in its `in_placements`.

    Returns:
        The wrapped function.

    Raises:
        ValueError: From the wrapped function, if the layouts are too few or too many, or if an
            argument lies otherwise and may not be moved.

    Example:
        ```python
        by_rows = local_map(my_kernel, out_placements=[Shard(0)], in_placements=([Shard(0)],))
        y = by_rows(x)
        ```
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
                items[i] = _joined(items[i], mesh, layout, is_even)
        return pytree.tree_unflatten(items, structure)

    return on_shards


def _joined(shard: Tensor, mesh: DeviceMesh | None, layout: Placements, is_even: bool) -> Tensor:
    if not is_even or torch.compiler.is_compiling():  # A graph takes the shards to be equal.
        return ShardedTensor.from_local(shard, mesh, layout, run_check=not is_even)
    live = mesh_of(mesh)
    shape = even_whole(shard.shape, as_placements(layout, live), live)
    return ShardedTensor.from_local(shard, mesh, layout, shape=shape)


def _one_each(
    given: Sequence[Placements] | None, items: list[object], name: str
) -> list[Placements]:
    """A layout, or None, for each item. `name` is the argument to blame for a wrong count."""
    if given is not None and len(given) != len(items):
        raise ValueError(f"local_map: {name} has {len(given)} layouts for {len(items)} values")
    return [None] * len(items) if given is None else list(given)


def _laid_out(tensor: ShardedTensor, wanted: Placements, may_move: bool) -> ShardedTensor:
    """The tensor in the wanted layout. Unless it `may_move`, it must already lie so."""
    if not may_move:
        spec = spec_of(tensor)
        layout = as_placements(wanted, spec.mesh)
        layout = make_spec("local_map", spec.mesh, spec.shape, layout, spec.dtype).placements
        for own, asked in zip(spec.placements, layout, strict=True):
            # A pending reduction may have been carried out since the user last saw it.
            was_settled = own is REPLICATE and asked.is_partial()
            if own is not asked and not was_settled:
                raise ValueError(
                    f"local_map got {spec}, where in_placements has {describe(layout)}; "
                    "redistribute it, or pass redistribute_inputs=True"
                )
    return tensor.redistribute(None, wanted)
