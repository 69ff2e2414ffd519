"""Fixing the layouts that flow into and out of submodules."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tshard._torch.state_dicts import forward_hooks
from tshard.comm.mesh import Mesh
from tshard.core.layouts import as_placements
from tshard.core.tensor import ShardedTensor
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.place_params import matches
from tshard.propagation.call import leaves
from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import REPLICATE, Layout, Placement, describe

Pins = dict[int | str | None, Layout]  # None stands for the first tensor.


def resolve_pins(
    model: nn.Module, mesh: Mesh, given: Mapping[str, object]
) -> dict[nn.Module, Pins]:
    modules = dict(model.named_modules(remove_duplicate=False))
    resolved: dict[nn.Module, Pins] = {}
    for pattern, wanted in given.items():
        for name in matches(pattern, modules, "submodule"):
            pins = resolved.setdefault(modules[name], {})
            for key, placements in (
                wanted.items() if isinstance(wanted, Mapping) else [(None, wanted)]
            ):
                layout = as_placements(placements, mesh)
                if mesh.local_axes and len(layout) == mesh.ndim:
                    layout = tuple(layout[axis] for axis in mesh.inner_axes)
                if len(layout) != len(mesh.inner_axes) or not layout:
                    raise LayoutError(
                        f"shard_module: '{pattern}' has {len(layout)} placements for a {mesh}; "
                        "give one per mesh axis. Nothing can be pinned along a local_batch axis"
                    )
                if pins.setdefault(key, layout) != layout:
                    raise ValueError(f"shard_module: two patterns pin {name} differently")
    return resolved


def add_pins(
    hooks: ModelHooks, mesh: Mesh, inputs: dict[nn.Module, Pins], outputs: dict[nn.Module, Pins]
) -> None:
    for module, pinned in inputs.items():
        hooks.before(module, partial(_pin_inputs, mesh.inner(), pinned))
    for module, pinned in outputs.items():
        hooks.after(module, partial(_pin_outputs, mesh.inner(), pinned))


def _pin(mesh: Mesh, pins: Pins, items: dict[Any, Any]) -> dict[Any, Any]:
    for key, layout in pins.items():
        if key is None:
            key = next((key for key, item in items.items() if isinstance(item, Tensor)), None)
        tensor: Any = items.get(key)
        if not torch.is_tensor(tensor):
            present = [name for name, item in items.items() if isinstance(item, Tensor)]
            raise ValueError(
                f"cannot pin {'a tensor' if key is None else repr(key)} to {describe(layout)}: "
                f"the tensors here are {present}"
            )
        if not hasattr(tensor, "placements"):  # Under torch.func its class does not tell.
            tensor = ShardedTensor.from_local(tensor, mesh.device_mesh)
        # Placements are interned, and Dynamo in torch 2.11 cannot compare them with `!=`.
        if tensor.device_mesh != mesh.device_mesh or any(
            own is not pinned for own, pinned in zip(tensor.placements, layout, strict=True)
        ):
            items[key] = tensor.redistribute(mesh.device_mesh, layout)
    return items


def _pin_inputs(mesh: Mesh, pins: Pins, module: nn.Module, args: Any, kwargs: Any) -> object:
    items = _pin(mesh, pins, dict(enumerate(args)) | kwargs)
    return tuple(items.pop(i) for i in range(len(args))), items


def _pin_outputs(mesh: Mesh, pins: Pins, module: nn.Module, args: object, output: object) -> Any:
    if isinstance(output, dict):
        for key, item in _pin(mesh, pins, dict(output)).items():
            output[key] = item
        return output
    if not isinstance(output, (list, tuple)):
        return _pin(mesh, pins, {0: output})[0]
    items = _pin(mesh, pins, dict(enumerate(output))).values()
    return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)


def split_positions(
    hooks: ModelHooks,
    mesh: Mesh,
    axis: int,
    module: nn.Module,
    before: Placement,
    after: Placement | None = None,
) -> None:
    """Pins for sequence parallel. They fix only this axis, and only if it divides the length."""
    place = mesh.inner(), mesh.inner_axes.index(axis)
    hooks.before(module, partial(_before_split, *place, before))
    if after is not None:
        hooks.after(module, partial(_after_split, *place, after))


def _along(mesh: Mesh, axis: int, placement: Placement, items: object) -> Pins:
    tensor = next(leaves(items, Tensor), None)
    if tensor is None or tensor.ndim != 3 or tensor.shape[1] % mesh.shape[axis]:
        return {}
    own = getattr(tensor, "placements", (REPLICATE,) * mesh.ndim)
    layout = (*own[:axis], placement, *own[axis + 1 :])
    return {None: layout} if len(own) == mesh.ndim else {}


def _before_split(
    mesh: Mesh, axis: int, placement: Placement, module: nn.Module, args: Any, kwargs: Any
) -> object:
    return _pin_inputs(mesh, _along(mesh, axis, placement, (args, kwargs)), module, args, kwargs)


def _after_split(
    mesh: Mesh, axis: int, placement: Placement, module: nn.Module, args: object, output: object
) -> object:
    return _pin_outputs(mesh, _along(mesh, axis, placement, output), module, args, output)


def has_pins(module: nn.Module) -> bool:
    return any(is_pin(hook) for table in forward_hooks(module) for hook in table.values())


def is_pin(hook: object) -> bool:
    """A pin changes only layouts, so a block on plain shards may pass over it."""
    return getattr(hook, "func", None) in (_pin_inputs, _pin_outputs, _before_split, _after_split)
