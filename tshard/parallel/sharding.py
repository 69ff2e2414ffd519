"""Sharding a model: what `shard_module`, `fully_shard` and `DistributedDataParallel` all do.

A call takes over the states of earlier calls on its submodules. Each keeps its layouts, its blocks
and its `Unit` of options, and one scheduler then runs them all.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from tshard.comm.mesh import Axes, Mesh
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel import place_params
from tshard.parallel.expert import moe
from tshard.parallel.expert import style as expert_style
from tshard.parallel.fsdp import extensions
from tshard.parallel.fsdp.options import Options, Unit
from tshard.parallel.fsdp.param_groups import Blocks, can_run, choose_blocks
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.huggingface import masks, static_cache, tp_plan
from tshard.parallel.input_check import InputCheck
from tshard.parallel.loss import head
from tshard.parallel.state import ModelState, owner_of, states_in
from tshard.parallel.tensor import pins
from tshard.parallel.tensor.layers import TensorLayers
from tshard.parallel.wrappers import unwrapped
from tshard.propagation.call import leaves
from tshard.propagation.placements import REPLICATE, Layout, describe

logger = logging.getLogger("tshard")


@dataclass
class Request:
    """One call's arguments, once they are checked. `shard_module` explains them."""

    unit: Unit
    local_axes: Axes
    split_axes: Axes = ()
    plan: Mapping[str, object] = field(default_factory=dict)
    inputs: Mapping[str, object] = field(default_factory=dict)
    outputs: Mapping[str, object] = field(default_factory=dict)
    blocks: Blocks | None = None
    source: int | None = 0
    syncs_buffers: bool = True
    sequence_parallel: bool = False
    fused_loss: bool = False
    plain_blocks: Blocks | bool = True
    split_dim: Callable[[Tensor], int | None] = lambda parameter: None  # A wish, for each one.
    pin_ends: Callable[[ModelHooks], None] | None = None  # A `Plan` pins the model's own ends.


def shard(model: nn.Module, mesh: Mesh, request: Request) -> ModelState:
    """`mesh` has no local axes yet."""
    place_params.require_shardable(model, may_extend=bool(request.local_axes and not request.plan))
    data_axes = request.split_axes or request.local_axes
    plan, experts = expert_style.expand_plan(model, mesh, request.plan, data_axes)
    heads = head.find_heads(model) if request.fused_loss else {}
    _require_no_outer_scheduler(model, request)
    inner = [s for s in states_in(model) if unwrapped(s.model) is not unwrapped(model)]
    # As after `parallelize_module`, whose model keeps its other tensors plain.
    on_slices = place_params.layouts_on_slices(model, mesh)
    earlier = {**_layouts_under(inner, model, mesh), **on_slices}
    named = place_params.layouts_in(model, mesh, plan)
    planned = place_params.resolve_plan(model, mesh, {}, {**earlier, **named})
    blocks = choose_blocks(model, request.blocks)
    if mesh.coordinate is not None:
        mesh = mesh.with_local_axes(request.local_axes)
    pinned = [pins.resolve_pins(model, mesh, given) for given in (request.inputs, request.outputs)]

    units, gathered = {model: request.unit}, {*request.local_axes, *request.split_axes}
    layouts, decided = dict(planned), set[Tensor]()  # An inner call has split these, or not.
    for state in filter(_has_options, inner):
        its_gathered = _gathered_axes_within(state, mesh, request)
        gathered.update(its_gathered)
        units |= state.units
        decided.update(state.model.parameters() if its_gathered else ())
        below = set(state.model.modules())
        blocks = [block for block in blocks if block not in below] + state.blocks
        blocks += [state.model] if can_run(state.model) else []
    gathered_axes = tuple(sorted(gathered))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in decided and name not in named:
            planned[name] = _before_splitting(parameter, planned[name], gathered_axes)
        elif request.split_axes:
            wanted = request.split_dim(parameter)
            layouts[name] = place_params.split_further(
                parameter, planned[name], mesh, request.split_axes, wanted
            )

    others = [axis for axis in mesh.axes if axis not in gathered and mesh.shape[axis] > 1]
    is_sharded = any(layout[axis].is_shard() for layout in layouts.values() for axis in others)
    # Tensor parallel and pins expect to meet sharded weights; nothing else has to.
    expects_shards = is_sharded or any(pinned) or any(state.pins.handles for state in inner)
    has_styles = bool(on_slices) or any(map(_shows_plain_beside_shards, inner))
    options = Options(
        gathered_axes,
        request.local_axes,
        shows_plain=bool(request.local_axes) and (has_styles or not expects_shards),
        casts=any(unit.param_dtype for unit in units.values()),
        offload=any(unit.offload for unit in units.values()),
        syncs_buffers=request.syncs_buffers,
    )

    layers = TensorLayers(model, mesh, layouts, gathered_axes, request.plain_blocks)
    if request.sequence_parallel:
        layers.require_split()

    # All that can be refused has been, so the model may now change.
    experts += [module for state in inner for module in state.users_experts]
    extended = {p: p._settings.extension for p in leaves([*model.parameters()], ShardedTensor)}
    extended |= extensions.unwrap(model)
    earlier_pins = _remove_earlier_states(model, mesh)
    place_params.place_parameters(model, mesh, layouts, request.source)
    expert_axes = moe.expert_axes_in(model, planned, gathered_axes, experts)
    state = ModelState(model, mesh, options, units, blocks, expert_axes, extended)
    state.users_experts = experts
    state.pins.extend(earlier_pins)
    if request.pin_ends is not None:
        request.pin_ends(state.pins)
    tp_plan.add_gathers(state.pins, model, mesh, plan)
    pins.add_pins(state.pins, mesh, *pinned)
    static_cache.shard_static_caches(state.hooks, model)
    moe.route_experts(state.hooks, model)
    expert_style.route_sorted(state.hooks, experts)
    head.fuse(heads, state.hooks)
    if mesh.inner_axes and not layers.splits_all_axes:
        masks.watch_positions(state.hooks, model)
    if not has_styles:
        layers.attach(state.hooks, state.pins, request.sequence_parallel)
    state.attach()
    if mesh.inner_axes:
        InputCheck(state)
    _log_decisions(state, mesh, layouts)
    return state


def _has_options(state: ModelState) -> bool:
    """A call that only placed weights leaves the rest to the outer one."""
    return state.options.needs_scheduler or any(u.reduce_dtype for u in state.units.values())


def _shows_plain_beside_shards(state: ModelState) -> bool:
    return state.options.shows_plain and bool(state.mesh and state.mesh.inner_axes)


def _require_no_outer_scheduler(model: nn.Module, request: Request) -> None:
    """The outer model's scheduler would gather these weights first, by its own options."""
    owner, unit = owner_of(model), request.unit
    has_options = request.local_axes or request.split_axes or unit.param_dtype or unit.offload
    if owner and owner.options.needs_scheduler and has_options and owner not in states_in(model):
        raise ValueError(
            f"this {type(model).__name__} is part of a {type(owner.model).__name__} that is "
            "sharded already. Shard the inner modules first, and the whole model last"
        )


def _layouts_under(states: list[ModelState], model: nn.Module, mesh: Mesh) -> dict[str, Layout]:
    placed = {parameter for state in states for parameter in state.model.parameters()}
    return {
        name: spec_of(parameter).placements
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter in placed
        and isinstance(parameter, ShardedTensor)
        and spec_of(parameter).mesh.ndim == mesh.ndim
    }


def _gathered_axes_within(state: ModelState, mesh: Mesh, request: Request) -> list[int]:
    """An inner call's axes, by their numbers on the outer call's mesh."""
    axes = state.mesh.axes_within(mesh) if state.mesh else None
    if axes is None or not {axes[a] for a in state.options.local_axes} <= {*request.local_axes}:
        raise ValueError(
            f"a {type(state.model).__name__} inside this model runs local batches along axes "
            f"{state.options.local_axes} of a {state.mesh}. Give this call the same `local_batch`, "
            "on that mesh or on one of which it is a slice"
        )
    return [axes[axis] for axis in state.options.gathered_axes]


def _before_splitting(parameter: Tensor, layout: Layout, gathered: Axes) -> Layout:
    """The layout that an inner call's plan gave, which tells spread experts from split ones."""
    is_spread = isinstance(parameter, ShardedTensor) and parameter._settings.expert_axes
    return tuple(
        REPLICATE if axis in gathered and not (is_spread and placement.is_shard(0)) else placement
        for axis, placement in enumerate(layout)
    )


def _remove_earlier_states(model: nn.Module, mesh: Mesh) -> ModelHooks:
    """Returns the pins that stay: those of a call on a submodule, or on a slice of the mesh."""
    kept = ModelHooks()
    for state in states_in(model):
        if state.model is not model or state.mesh_description[1:3] != (mesh.shape, mesh.ranks):
            kept.extend(state.pins)
            state.pins = ModelHooks()
        state.remove()
    return kept


def _log_decisions(state: ModelState, mesh: Mesh, layouts: Mapping[str, Layout]) -> None:
    if not logger.isEnabledFor(logging.INFO) or mesh.coordinate != (0,) * mesh.ndim:
        return
    options, scheduler = state.options, state.current_scheduler
    counts = Counter(layouts[name] for name, _ in state.model.named_parameters())
    found = [f"{count} parameters as {describe(layout)}" for layout, count in counts.items()]
    if options.local_axes:
        names = [mesh.names[axis] if mesh.names else axis for axis in options.local_axes]
        found.append(f"a local batch along {names}")
    if scheduler is not None:
        method = "FSDP" if scheduler.all_gathers_params else "DDP" if scheduler.ddp else "casting"
        found.append(f"{method} over {len(state.blocks)} blocks")
    for name in ("param_dtype", "reduce_dtype", "offload"):
        if value := getattr(state.units[state.model], name):
            found.append(f"{name}={value}")
    logger.info("sharded %s on a %s: %s", type(state.model).__name__, mesh, "; ".join(found))
