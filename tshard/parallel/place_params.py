"""From a plan's patterns to each parameter's layout, and giving the parameters those layouts."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from tshard._torch import state_dicts
from tshard.comm.agreement import gather_objects, require_same
from tshard.comm.meetings import RanksDisagree
from tshard.comm.mesh import Axes, Mesh, mesh_in
from tshard.core.creation import distribute_tensor
from tshard.core.interop.quantised import QuantisedTensor
from tshard.core.layouts import Placements, as_placements, make_spec
from tshard.core.shard_in_place import take_over
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.huggingface import lora, tp_plan
from tshard.parallel.wrappers import plain_name
from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import REPLICATE, Layout, Shard, describe
from tshard.propagation.topology import Topology


def place_parameters(
    model: nn.Module,
    mesh: Mesh,
    layouts: Mapping[str, Layout],
    source: int | None,
    with_buffers: bool = True,
) -> None:
    owners, sent = names_by_tensor(model), set[str]()
    if source is not None and mesh.coordinate is not None and not mesh.is_fake:
        sent = _compare_models(owners, mesh, layouts, source)
    while owners:  # One at a time, so that each whole tensor is freed as its shard appears.
        tensor, names = owners.popitem()
        if tensor.is_meta and names[0] in sent and (with_buffers or names[0] in layouts):
            take_over(tensor, torch.empty_like(tensor, device=mesh.device))
        if names[0] in layouts:
            place(tensor, mesh, layouts[names[0]], source)
        elif with_buffers:
            tensor = _same_everywhere(tensor, mesh, source)
        replace_tensor(model, names, tensor)  # Also lets torch's registration hooks see it.


def place(parameter: Tensor, mesh: Mesh, layout: Layout, source: int | None) -> None:
    if mesh.local_axes and is_quantised(parameter):  # It is frozen, so each program has its own.
        layout = tuple(layout[axis] for axis in mesh.inner_axes)
        if all(placement is REPLICATE for placement in layout):
            return
        mesh = mesh.inner()
    whole = parameter.detach()
    take_over(parameter, distribute_tensor(whole, mesh.device_mesh, layout, src_data_rank=source))


def require_shardable(model: nn.Module, may_extend: bool = False) -> None:
    """A trained weight that was passed over would learn from only one rank's batch."""
    for name, parameter in model.named_parameters():
        if (
            parameter.requires_grad
            and is_quantised(parameter)
            and not hasattr(parameter, "placements")
            and not (may_extend and is_extended(parameter))
        ):
            raise TypeError(
                f"shard_module: {name} is a {type(parameter).__name__}, which can be sharded only "
                "if it is frozen. Train plain weights. torchao's float8 all-gather needs "
                "local_batch and no plan; else convert with enable_fsdp_float8_all_gather=False"
            )


def is_quantised(parameter: Tensor) -> bool:
    if isinstance(parameter, ShardedTensor):
        return isinstance(parameter, QuantisedTensor)
    return hasattr(parameter, "__tensor_flatten__")


def is_extended(parameter: Tensor) -> bool:
    """Whether it has FSDP2's all-gather extensions, around one plain tensor like itself."""
    if not all(hasattr(parameter, f"fsdp_{when}_all_gather") for when in ("pre", "post")):
        return False
    inner = [*state_dicts.inner_tensors(parameter).values()]
    is_plain = len(inner) == 1 and type(inner[0]) in (Tensor, nn.Parameter)
    return is_plain and (inner[0].shape, inner[0].dtype) == (parameter.shape, parameter.dtype)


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


def split_further(
    parameter: Tensor, layout: Layout, mesh: Mesh, axes: Axes, wanted: int | None = None
) -> Layout:
    """Shard along more axes, on a dim of their own so that gathering it involves no other axis.

    That is the `wanted` dim if it is free, and else the one that divides most evenly.

    With a joined batch vectors stay whole, since a compiled graph would gather each by itself.
    """
    free = [dim for dim in range(parameter.ndim) if not any(p.is_shard(dim) for p in layout)]
    is_frozen = is_quantised(parameter) and not is_extended(parameter)
    stays_whole = is_frozen if mesh.local_axes else parameter.ndim < 2
    axes = tuple(axis for axis in axes if layout[axis] is REPLICATE)
    if stays_whole or not (free and axes):
        return layout
    ranks, sizes = mesh.count(axes), parameter.shape

    def largest_share(dim: int) -> float:
        return -(-sizes[dim] // ranks) / max(sizes[dim], 1)

    dim = wanted if wanted is not None and wanted in free else min(free, key=largest_share)
    return tuple(Shard(dim) if axis in axes else layout[axis] for axis in mesh.axes)


def _same_everywhere(buffer: Tensor, mesh: Mesh, source: int | None) -> Tensor:
    if isinstance(buffer, ShardedTensor) or mesh.coordinate is None:
        return buffer
    new = distribute_tensor(buffer.detach(), mesh.device_mesh, src_data_rank=source).to_local()
    for name, attribute in vars(buffer).items():  # Libraries mark tensors, say as initialised.
        vars(new).setdefault(name, attribute)
    return new


def matches(pattern: str, names: Iterable[str], kind: str) -> list[str]:
    names = list(names)
    if not isinstance(pattern, str):
        raise TypeError(f"shard_module: a pattern is a string such as '*.weight', not {pattern!r}")
    found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    found += [n for n in names if plain_name(n) != n and fnmatchcase(plain_name(n), pattern)]
    found = found or [n for n in names if fnmatchcase(_bare_name(n), pattern)]
    if not found:
        near = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
        raise ValueError(f"shard_module: '{pattern}' matches no {kind}; the closest are {near}")
    return list(dict.fromkeys(found))


def _bare_name(name: str) -> str:
    return lora.name_before_wrapping(plain_name(name))


def _asked_for(
    model: nn.Module, mesh: Topology, pattern: str, wanted: Placements, names: Iterable[str]
) -> dict[str, Layout]:
    """What one entry of a plan wants for each parameter that it matches."""
    if not isinstance(wanted, str):
        return dict.fromkeys(matches(pattern, names, "parameter"), as_placements(wanted, mesh))
    # A `tp_plan` names modules too, and lists some that only other configurations have.
    axis, found = tp_plan.axis_in(mesh), {}
    for name in names:
        own = _bare_name(name)
        paths = name, name.rpartition(".")[0], own, own.rpartition(".")[0]
        if not lora.is_adapters(name) and any(fnmatchcase(path, pattern) for path in paths):
            placement = tp_plan.placement_for(wanted, model, name, mesh.shape[axis])
            if placement is not REPLICATE:
                found[name] = tuple(placement if a == axis else REPLICATE for a in range(mesh.ndim))
    return found


def layouts_on_slices(model: nn.Module, mesh: Mesh) -> dict[str, Layout]:
    """Of the parameters that are already sharded on a part of the mesh's axes."""
    found = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (
            isinstance(parameter, ShardedTensor)
            and (spec := spec_of(parameter)).mesh.ndim < mesh.ndim
        ):
            own = dict(zip(mesh_in(spec).axes_within(mesh) or (), spec.placements, strict=False))
            found[name] = tuple(own.get(axis, REPLICATE) for axis in mesh.axes)
    return found


def resolve_plan(
    model: nn.Module,
    mesh: Topology,
    plan: Mapping[str, object],
    defaults: Mapping[str, Layout] | None = None,
) -> dict[str, Layout]:
    """The checked layout of every parameter, under each of its names."""
    given = {**(defaults or {}), **layouts_in(model, mesh, plan)}
    replicated = as_placements(None, mesh)
    named = model.named_parameters(remove_duplicate=False)
    return {name: given.get(name, replicated) for name, _ in named}


def layouts_in(model: nn.Module, mesh: Topology, plan: Mapping[str, object]) -> dict[str, Layout]:
    """The same for just the parameters that the plan matches."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"shard_module: a plan maps patterns to placements; got {plan!r}")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"shard_module: {name} has no shape yet; run the model once first")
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
    layouts = {name: chosen[p][2] for name, p in parameters.items() if p in chosen}
    has_styles = any(isinstance(wanted, str) for wanted in plan.values())
    return lora.following(model, layouts) | layouts if has_styles else layouts


def _compare_models(
    owners: Mapping[Tensor, list[str]], mesh: Mesh, layouts: Mapping[str, Layout], source: int
) -> set[str]:
    """Require the same model on all ranks. Returns the tensors that have values on the source."""
    named = {names[0]: tensor for tensor, names in owners.items()}
    own = [f"{name}: {t.dtype}{list(t.shape)} {layouts.get(name, '')}" for name, t in named.items()]
    with_values = [name for name, tensor in named.items() if not tensor.is_meta]
    found = gather_objects(([*own, "no more tensors"], with_values), mesh, "shard_module")
    for entries in zip(*(listing for listing, _ in found), strict=False):
        require_same("shard_module", entries, mesh, "build the same model on every rank")
    if not 0 <= source < min(mesh.shape):
        raise ValueError(f"shard_module: src_data_rank={source} is not on a {mesh}")
    position = sum(source * mesh.count(mesh.axes[axis + 1 :]) for axis in mesh.axes)
    sent = set(found[position][1])
    for rank, (_, names) in zip(mesh.ranks, found, strict=True):
        if lost := [name for name in names if name not in sent]:
            raise RanksDisagree(
                f"shard_module: {lost[0]} has values on rank {rank}, but is on the meta device on "
                f"rank {mesh.ranks[position]}, whose values all take. Load the model there, or "
                "pass src_data_rank"
            )
    return sent
