"""`shard_module`, which puts plans and techniques together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.mesh import mesh_of
from tshard.parallel import pins, placing, static_cache
from tshard.planning import applying, defaults
from tshard.planning.plan import Plan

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
    """Shard a model's parameters in place, and return it. Each stays the same object.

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
    live = mesh_of(mesh)
    if plan is None:
        plan = defaults.default_layouts(model, live)
    if isinstance(plan, Plan):
        applying.check_fit(plan, model, live)
        inputs = {**plan.submodule_inputs, **(inputs or {})}
    layouts = placing.resolve_plan(model, live, plan)
    pinned = [pins.resolve_pins(model, live, given or {}) for given in (inputs, outputs)]
    if fully_shard is not None:
        axis = live.axis_named("shard_module", fully_shard)
        for name, layout in layouts.items():
            layouts[name] = placing.split_further(model.get_parameter(name), layout, live, axis)
    placing.place_parameters(model, live, layouts, src_data_rank)
    if isinstance(plan, Plan):
        applying.pin_ends(plan, model, live)
    pins.add_pins(live, *pinned)
    static_cache.shard_static_caches(model)
    return model
