"""Sharding a module's parameters, and pinning the layouts that flow through its submodules."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tshard import events, huggingface
from tshard.comm import collectives
from tshard.comm.mesh import Mesh, mesh_of
from tshard.core import checking
from tshard.core.creation import distribute_tensor
from tshard.core.layouts import as_placements, make_spec
from tshard.core.tensor import ShardedTensor, mesh_in, spec_of
from tshard.planning.plan import Plan
from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import REPLICATE, Placement, Shard, describe

Layout = tuple[Placement, ...]
_M = TypeVar("_M", bound=nn.Module)


def shard_module(
    model: _M,
    mesh: DeviceMesh,
    plan: Mapping[str, Any] | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    outputs: Mapping[str, Any] | None = None,
    fully_shard: int | str | None = None,
    src_data_rank: int | None = 0,
) -> _M:
    """Shard a model's parameters in place, and return it. Make the optimizer afterwards.

    `plan` maps glob patterns of parameter names to placements; other parameters are replicated,
    and tied ones stay tied. Buffers stay plain. Values come from `src_data_rank`, as in
    `distribute_tensor`. A `Plan` from `make_plan` also lays out the activations. With no plan,
    one is searched for that spreads the weights of a transformers model.

    A transformers model's `tp_plan` is a plan too, for the mesh axis named "tp" or else the last.
    `fully_shard` names the mesh axis of the batch, along which every matrix is then split as well.

    `inputs` and `outputs` map glob patterns of submodule names to the placements that the first
    tensor going in or coming out is given. To pin other tensors, map a pattern to a dict from
    their positions or keywords to placements.
    """
    from tshard.planning import applying, defaults  # They build on this module.

    live = mesh_of(mesh)
    if plan is None:
        plan = defaults.default_layouts(model, live)
    if isinstance(plan, Plan):
        applying.check_fit(plan, model, live)
        inputs = {**plan.submodule_inputs, **(inputs or {})}
    layouts = resolve_plan(model, live, plan)
    pins = [_resolve_pins(model, live, given or {}) for given in (inputs, outputs)]
    if fully_shard is not None:
        axis = live.axis_named("shard_module", fully_shard)
        layouts = {n: _split(model.get_parameter(n), p, live, axis) for n, p in layouts.items()}
    if src_data_rank is not None and live.coordinate is not None:
        _require_same_model(model, live, layouts)

    owners = names_by_tensor(model)
    while owners:  # One at a time, so that each whole tensor is freed as its shard appears.
        old, names = owners.popitem()
        replace_tensor(model, names, _placed(old, live, layouts.get(names[0]), src_data_rank))

    if isinstance(plan, Plan):
        applying.pin_ends(plan, model, live)
    for module, pinned in pins[0].items():
        module.register_forward_pre_hook(partial(_pin_inputs, live, pinned), with_kwargs=True)
    for module, pinned in pins[1].items():
        module.register_forward_hook(partial(_pin_outputs, live, pinned))
    return model


def names_by_tensor(model: nn.Module) -> dict[Tensor, list[str]]:
    """Parameters and then buffers. Tied ones have several names."""
    owners: dict[Tensor, list[str]] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            owners.setdefault(tensor, []).append(name)
    return owners


def replace_tensor(model: nn.Module, names: list[str], new: Tensor) -> None:
    for name in names:
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, new)


def _split(parameter: Tensor, layout: Layout, mesh: Mesh, axis: int) -> Layout:
    """Shard along one more axis, on a dim of its own so that gathering it involves no other axis.

    Vectors stay whole: they take little memory, and each would cost three collectives a step.
    """
    free = [dim for dim in range(parameter.ndim) if not any(p.is_shard(dim) for p in layout)]
    if layout[axis] is not REPLICATE or parameter.ndim < 2 or not free:
        return layout
    ranks, sizes = mesh.shape[axis], parameter.shape
    dim = min(free, key=lambda dim: -(-sizes[dim] // ranks) / max(sizes[dim], 1))  # Most even.
    return (*layout[:axis], Shard(dim), *layout[axis + 1 :])


def _placed(old: Tensor, mesh: Mesh, layout: Layout | None, source: int | None) -> Tensor:
    """A buffer has no layout."""
    if layout is None and (isinstance(old, ShardedTensor) or mesh.coordinate is None):
        return old
    data = distribute_tensor(old.detach(), mesh.device_mesh, layout, src_data_rank=source)
    new = data.to_local() if layout is None else nn.Parameter(data, old.requires_grad)
    for name, attribute in vars(old).items():  # Libraries mark tensors, say as initialised.
        vars(new).setdefault(name, attribute)
    return new


def _matches(pattern: str, names: Iterable[str], kind: str) -> list[str]:
    names = list(names)
    if not isinstance(pattern, str):
        raise TypeError(f"shard_module: a pattern is a string such as '*.weight', not {pattern!r}")
    found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not found:
        near = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
        raise ValueError(f"shard_module: '{pattern}' matches no {kind}; the closest are {near}")
    return found


def _asked_for(
    model: nn.Module, mesh: Any, pattern: str, wanted: Any, names: Iterable[str]
) -> dict[str, Layout]:
    """What one entry of a plan wants for each parameter that it matches."""
    if not isinstance(wanted, str):
        return dict.fromkeys(_matches(pattern, names, "parameter"), as_placements(wanted, mesh))
    # A `tp_plan` names modules too, and lists some that only other configurations have.
    axes = getattr(mesh, "names", ())
    axis = axes.index("tp") if "tp" in axes else mesh.ndim - 1
    found = {}
    for name in names:
        if fnmatchcase(name, pattern) or fnmatchcase(name.rpartition(".")[0], pattern):
            placement = huggingface.placement_for(wanted, model, name, mesh.shape[axis])
            if placement is not REPLICATE:
                found[name] = tuple(placement if a == axis else REPLICATE for a in range(mesh.ndim))
    return found


def resolve_plan(model: nn.Module, mesh: Any, plan: Mapping[str, Any]) -> dict[str, Layout]:
    """The checked layout of every parameter, under each of its names."""
    given, replicated = layouts_in(model, mesh, plan), as_placements(None, mesh)
    named = model.named_parameters(remove_duplicate=False)
    return {name: given.get(name, replicated) for name, _ in named}


def layouts_in(model: nn.Module, mesh: Any, plan: Mapping[str, Any]) -> dict[str, Layout]:
    """The same for just the parameters that the plan matches."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"shard_module: a plan maps patterns to placements; got {plan!r}")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen: dict[Tensor, tuple[str, str, Layout]] = {}
    for pattern, wanted in plan.items():
        for name, layout in _asked_for(model, mesh, pattern, wanted, parameters).items():
            parameter, what = parameters[name], f"shard_module: '{pattern}' on {name}"
            spec = make_spec(what, mesh, tuple(parameter.shape), layout, parameter.dtype)
            if spec.partial_axes:
                raise LayoutError(f"{what}: a parameter cannot be Partial; shard or replicate it")
            other, alias, earlier = chosen.setdefault(parameter, (pattern, name, spec.placements))
            if earlier != spec.placements:
                raise ValueError(
                    f"{what} asks for {describe(spec.placements)}, but '{other}' asks for "
                    f"{describe(earlier)}{f' for {alias}, which is tied to it' * (alias != name)}; "
                    "narrow one of the patterns"
                )
    if plan and not chosen:
        raise ValueError(f"shard_module: none of {list(plan)[:3]} shards a parameter of this model")
    for name, parameter in parameters.items():
        if isinstance(parameter, ShardedTensor):
            own = mesh_in(spec_of(parameter))
            if isinstance(mesh, Mesh) and own.axes_within(mesh) is None:
                raise ValueError(f"shard_module: {name} is already on an unrelated {own}")
    return {name: chosen[p][2] for name, p in parameters.items() if p in chosen}


def _require_same_model(model: nn.Module, mesh: Mesh, layouts: dict[str, Layout]) -> None:
    events.cause = "shard_module"
    tensors = [*model.named_parameters(), *model.named_buffers()]
    if all(tensor.is_meta for _, tensor in tensors):
        return
    own = [f"{name}: {t.dtype}{list(t.shape)} {layouts.get(name, '')}" for name, t in tensors]
    listings = collectives.gather_objects([*own, "no more tensors"], mesh)
    for entries in zip(*listings, strict=False):
        checking.require_same("shard_module", entries, mesh, "build the same model on every rank")


Pins = dict[int | str | None, Layout]  # None stands for the first tensor.


def _resolve_pins(model: nn.Module, mesh: Mesh, given: Mapping[str, Any]) -> dict[nn.Module, Pins]:
    modules = dict(model.named_modules(remove_duplicate=False))
    resolved: dict[nn.Module, Pins] = {}
    for pattern, wanted in given.items():
        for name in _matches(pattern, modules, "submodule"):
            pins = resolved.setdefault(modules[name], {})
            for key, placements in (
                wanted.items() if isinstance(wanted, Mapping) else [(None, wanted)]
            ):
                layout = as_placements(placements, mesh)
                if len(layout) != mesh.ndim:
                    raise LayoutError(
                        f"shard_module: '{pattern}' has {len(layout)} placements for a {mesh}; "
                        "give one per mesh axis"
                    )
                if pins.setdefault(key, layout) != layout:
                    raise ValueError(f"shard_module: two patterns pin {name} differently")
    return resolved


def _pin(mesh: Mesh, pins: Pins, items: dict[Any, Any]) -> dict[Any, Any]:
    if events.is_capturing:
        return items
    for key, layout in pins.items():
        if key is None:
            key = next((key for key, item in items.items() if isinstance(item, Tensor)), None)
        tensor = items.get(key)
        if not isinstance(tensor, Tensor):
            present = [name for name, item in items.items() if isinstance(item, Tensor)]
            raise ValueError(
                f"cannot pin {'a tensor' if key is None else repr(key)} to {describe(layout)}: "
                f"the tensors here are {present}"
            )
        if not isinstance(tensor, ShardedTensor):
            tensor = ShardedTensor.from_local(tensor, mesh.device_mesh)
        # Placements are interned, and Dynamo in torch 2.11 cannot compare them with `!=`.
        if tensor.device_mesh != mesh.device_mesh or any(
            own is not pinned for own, pinned in zip(tensor.placements, layout, strict=True)
        ):
            items[key] = tensor.redistribute(mesh.device_mesh, layout)
    return items


def _pin_inputs(mesh: Mesh, pins: Pins, module: nn.Module, args: Any, kwargs: Any) -> Any:
    items = _pin(mesh, pins, dict(enumerate(args)) | kwargs)
    return tuple(items.pop(i) for i in range(len(args))), items


def _pin_outputs(mesh: Mesh, pins: Pins, module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, dict):
        for key, item in _pin(mesh, pins, dict(output)).items():
            output[key] = item
        return output
    if not isinstance(output, (list, tuple)):
        return _pin(mesh, pins, {0: output})[0]
    items = _pin(mesh, pins, dict(enumerate(output))).values()
    return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
