"""`shard_module`, which puts plans and techniques together."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.mesh import Mesh, mesh_of
from tshard.parallel import place_params
from tshard.parallel.expert import moe
from tshard.parallel.fsdp.all_gather import Options
from tshard.parallel.fsdp.param_groups import Blocks, choose_blocks
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.huggingface import static_cache, tp_plan
from tshard.parallel.input_check import InputCheck
from tshard.parallel.state import ModelState, states_in
from tshard.parallel.tensor import pins
from tshard.planning import applying, defaults
from tshard.planning.plan import Plan
from tshard.propagation.placements import Layout, describe

logger = logging.getLogger("tshard")
_M = TypeVar("_M", bound=nn.Module)


def shard_module(
    model: _M,
    mesh: DeviceMesh,
    plan: Mapping[str, object] | None = None,
    *,
    inputs: Mapping[str, object] | None = None,
    outputs: Mapping[str, object] | None = None,
    fully_shard: int | str | None = None,
    src_data_rank: int | None = 0,
    local_batch: int | str | Sequence[int | str] | None = None,
    blocks: Blocks | None = None,
    reshard_after_forward: bool = True,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    offload: bool = False,
) -> _M:
    """Shard a model's parameters in place, and return the model.

    Each parameter stays the same object, tied ones stay tied, and buffers stay plain. Every rank of
    the mesh must call this. A second call replaces the first one's layouts, options and pins.

    Args:
        model: Any module. It may be on the meta device.
        mesh: The ranks to spread it over.
        plan: Glob patterns of parameter names, each with its placements. Other parameters are
            replicated. A transformers model's `tp_plan` is a plan too, for the mesh axis named
            "tp" or else the last. A `Plan` from `make_plan` also lays out the activations. With
            none, and no `local_batch`, one is searched for that spreads a transformers model.
        inputs: Glob patterns of submodule names, each with the placements that the first tensor
            going in is given. To pin other tensors, give a dict from their positions or keywords
            to placements.
        outputs: The same, for what comes out.
        fully_shard: The mesh axis of the batch, along which the weights are split too, as in FSDP.
        src_data_rank: Whose values to take, as in `distribute_tensor`.
        local_batch: The axis, or axes, along which each rank runs its own plain batch, as in DDP.
            The gradients are averaged.
        blocks: Patterns or classes of the submodules whose weights are gathered together. By
            default, the members of each stack of repeated modules.
        reshard_after_forward: If false, a block's gathered weights stay until its backward.
        param_dtype: The dtype in which blocks see their weights and inputs.
        reduce_dtype: The dtype in which gradients are summed. By default `param_dtype`.
        offload: Keep the shards, their gradients and so the optimizer's state on the host.

    Raises:
        ValueError: A pattern matches nothing, or its placements do not fit.
        TypeError: A trained parameter is of a tensor subclass that cannot be sharded.
        RanksDisagree: The ranks built different models.

    Example:
        ```py
        mesh = tshard.init_device_mesh("cuda", (4, 2), mesh_dim_names=("dp", "tp"))
        tshard.shard_module(model, mesh, model.tp_plan, local_batch="dp", fully_shard="dp")
        ```
    """
    live = mesh_of(mesh)
    local_axes = () if local_batch is None else live.axes_named("shard_module", local_batch)
    split_axes = () if fully_shard is None else (live.axis_named("shard_module", fully_shard),)
    for name, dtype in {"param_dtype": param_dtype, "reduce_dtype": reduce_dtype}.items():
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise TypeError(f"shard_module: {name} must be a floating dtype, not {dtype!r}")
    place_params.require_shardable(model)
    if plan is None:
        plan = {} if local_axes else defaults.default_layouts(model, live)
    if isinstance(plan, Plan):
        applying.check_fit(plan, model, live)
        inputs = {**plan.submodule_inputs, **(inputs or {})}
    # As after `parallelize_module`, whose model keeps its other tensors plain.
    on_slices = place_params.layouts_on_slices(model, live)
    layouts = place_params.resolve_plan(model, live, plan, on_slices)
    members = choose_blocks(model, blocks)
    if live.coordinate is not None:
        live = live.with_local_axes(local_axes)
    pinned = [pins.resolve_pins(model, live, given or {}) for given in (inputs, outputs)]
    planned = dict(layouts)
    for axis in split_axes:
        for name, layout in layouts.items():
            layouts[name] = place_params.split_further(
                model.get_parameter(name), layout, live, axis
            )

    gathered = tuple(sorted({*local_axes, *split_axes}))
    others = [axis for axis in live.axes if axis not in gathered and live.shape[axis] > 1]
    is_sharded = any(layout[axis].is_shard() for layout in layouts.values() for axis in others)
    # Tensor parallel styles and pins expect to meet sharded weights; nothing else has to.
    shows_plain = bool(local_axes) and (bool(on_slices) or not (is_sharded or any(pinned)))
    precision = param_dtype, reduce_dtype
    options = Options(gathered, local_axes, shows_plain, *precision, reshard_after_forward, offload)

    # All that can be refused has been, so the model may now change.
    earlier_pins = _remove_earlier_states(model, live)
    place_params.place_parameters(model, live, layouts, src_data_rank)
    state = ModelState(model, live, options, members, moe.expert_axes_in(model, planned, gathered))
    state.pins.extend(earlier_pins)
    if isinstance(plan, Plan) and not local_axes:
        applying.pin_ends(state.pins, plan, model, live)
    tp_plan.add_gathers(state.pins, model, live, plan)
    pins.add_pins(state.pins, live, *pinned)
    static_cache.shard_static_caches(state.hooks, model)
    moe.route_experts(state.hooks, model)
    state.attach()
    if live.inner_axes:
        InputCheck(state)
    _log_decisions(state, live, layouts)
    return model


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
        if value := getattr(options, name):
            found.append(f"{name}={value}")
    logger.info("sharded %s on a %s: %s", type(state.model).__name__, mesh, "; ".join(found))
