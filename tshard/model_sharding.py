"""`shard_module`, which puts plans and techniques together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.communicators import prepare_communicators
from tshard.comm.mesh import Axes, Lane, Mesh, mesh_of
from tshard.parallel import input_check, place_params, refuse_wrappers
from tshard.parallel.expert import moe
from tshard.parallel.fsdp import hooks
from tshard.parallel.fsdp.all_gather import Options
from tshard.parallel.fsdp.param_groups import Blocks, choose_blocks
from tshard.parallel.huggingface import static_cache, tp_plan
from tshard.parallel.tensor import pins
from tshard.planning import applying, defaults
from tshard.planning.plan import Plan
from tshard.propagation.placements import Layout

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
    """Shard a model's parameters in place, and return it. Each stays the same object.

    `plan` maps glob patterns of parameter names to placements; other parameters are replicated,
    and tied ones stay tied. Buffers stay plain. Values come from `src_data_rank`, as in
    `distribute_tensor`. A `Plan` from `make_plan` also lays out the activations. With no plan,
    one is searched for that spreads the weights of a transformers model, unless there is a
    `local_batch`. A transformers model's `tp_plan` is a plan too, for the mesh axis named "tp" or
    else the last.

    `inputs` and `outputs` map glob patterns of submodule names to the placements that the first
    tensor going in or coming out is given. To pin other tensors, map a pattern to a dict from
    their positions or keywords to placements.

    Args:
        fully_shard: The mesh axis of the batch, along which the weights are split as well.
        local_batch: The axis, or axes, along which each rank runs its own plain batch. The
            gradients are averaged.
        blocks: Patterns or classes of the submodules whose weights are gathered together. By
            default, the members of each stack of repeated modules.
        reshard_after_forward: If false, a block's gathered weights stay until its backward.
        param_dtype: The dtype in which blocks see their weights and inputs.
        reduce_dtype: The dtype in which gradients are summed. By default `param_dtype`.
        offload: Keep the shards, their gradients and so the optimizer's state on the host.
    """
    live = mesh_of(mesh)
    local_axes = () if local_batch is None else live.axes_named("shard_module", local_batch)
    split_axes = () if fully_shard is None else (live.axis_named("shard_module", fully_shard),)
    for name, dtype in {"param_dtype": param_dtype, "reduce_dtype": reduce_dtype}.items():
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise TypeError(f"shard_module: {name} must be a floating dtype, not {dtype!r}")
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

    refuse_wrappers.refuse_torchs()
    for earlier in hooks.hooks_in(model):
        earlier.remove()
    place_params.place_parameters(model, live, layouts, src_data_rank)
    if isinstance(plan, Plan) and not local_axes:
        applying.pin_ends(plan, model, live)
    tp_plan.add_gathers(model, live, plan)
    pins.add_pins(live, *pinned)
    static_cache.shard_static_caches(model)

    gathered = tuple(sorted({*local_axes, *split_axes}))
    moe.route_experts(model, planned, gathered)
    others = [axis for axis in live.axes if axis not in gathered and live.shape[axis] > 1]
    is_sharded = any(layout[axis].is_shard() for layout in layouts.values() for axis in others)
    shows_plain = bool(local_axes) and (bool(on_slices) or not (is_sharded or any(pinned)))
    precision = param_dtype, reduce_dtype
    options = Options(gathered, local_axes, shows_plain, *precision, reshard_after_forward, offload)
    _prepare_communicators(live, layouts, gathered)
    hooks.schedule(model, members, live, options)
    input_check.check_first_calls(model, live)
    return model


def _prepare_communicators(mesh: Mesh, layouts: Mapping[str, Layout], gathered: Axes) -> None:
    """Make every group that a step may use."""
    of_each_parameter = {
        tuple(axis for axis in mesh.axes if layout[axis].is_shard()) for layout in layouts.values()
    }
    sharding = {axis for axes in of_each_parameter for axis in axes}
    data_parallel = tuple(a for a in mesh.axes if a in gathered or a not in sharding)
    # A gradient's norm, and the tokens of its experts, travel along the axes that shard a weight.
    prepare_communicators(mesh, Lane.ACTIVATIONS, [mesh.inner_axes, gathered, *of_each_parameter])
    prepare_communicators(mesh, Lane.WEIGHTS, [tuple(a for a in gathered if a in sharding)])
    prepare_communicators(mesh, Lane.GRADIENTS, [(mesh.local_axes and gathered) or data_parallel])
