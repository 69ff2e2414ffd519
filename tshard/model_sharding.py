"""`shard_module`, which puts plans and techniques together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.mesh import mesh_of
from tshard.parallel.fsdp.options import Unit
from tshard.parallel.fsdp.param_groups import Blocks
from tshard.parallel.sharding import Request, shard
from tshard.planning import applying, defaults
from tshard.planning.plan import Plan

_M = TypeVar("_M", bound=nn.Module)


def shard_module(
    model: _M,
    mesh: DeviceMesh,
    plan: Mapping[str, object] | None = None,
    *,
    inputs: Mapping[str, object] | None = None,
    outputs: Mapping[str, object] | None = None,
    fully_shard: int | str | Sequence[int | str] | None = None,
    src_data_rank: int | None = 0,
    local_batch: int | str | Sequence[int | str] | None = None,
    blocks: Blocks | None = None,
    reshard_after_forward: bool = True,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    offload: bool = False,
    sequence_parallel: bool = False,
    plain_blocks: Blocks | bool = True,
    fused_loss: bool = False,
) -> _M:
    """Shard a model's parameters in place, and return the model.

    Each parameter stays the same object, tied ones stay tied, and buffers stay plain. Every rank of
    the mesh must call this. A second call replaces the first one's layouts, options and pins.
    Submodules that were given to earlier calls keep theirs, and stay blocks.

    Args:
        model: Any module. It may be on the meta device, on all ranks or on all but the source.
        mesh: The ranks to spread it over.
        plan: Glob patterns of parameter names, each with its placements. Other parameters are
            replicated. A transformers model's `tp_plan` is a plan too, for the mesh axis named
            "tp" or else the last. A submodule's pattern may have an `ExpertParallel`. A `Plan` from
            `make_plan` also lays out the activations. With none, and no `local_batch`, one is
            searched for that spreads a transformers model.
        inputs: Glob patterns of submodule names, each with the placements that the first tensor
            going in is given. To pin other tensors, give a dict from their positions or keywords
            to placements.
        outputs: The same, for what comes out.
        fully_shard: The mesh axis, or axes, along which the weights are split too, as in FSDP.
        src_data_rank: Whose values to take, as in `distribute_tensor`.
        local_batch: The axis, or axes, along which each rank runs its own plain batch, as in DDP.
            The gradients are averaged.
        blocks: Patterns or classes of the submodules whose weights are gathered together. By
            default, the members of each stack of repeated modules.
        reshard_after_forward: If false, a block's gathered weights stay until its backward.
        param_dtype: The dtype in which blocks see their weights. Other floats keep theirs until
            they meet a weight in a product or a norm.
        reduce_dtype: The dtype in which gradients are summed. By default `param_dtype`.
        offload: Keep the shards, their gradients and so the optimizer's state on the host.
        sequence_parallel: Under tensor parallel, split the residual stream and the norms by
            position. Blocks take `[batch, position, feature]` first, as transformers' do.
        plain_blocks: Patterns or classes of your own blocks whose code is right on a rank's own
            heads and features, and so may run on plain shards. transformers' layers do so by
            default. With `False`, none do.
        fused_loss: Run a transformers causal model's head and loss in pieces, so that it never
            holds all its logits. `output.logits` is computed when it is read.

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
    split_axes = () if fully_shard is None else live.axes_named("shard_module", fully_shard)
    for name, dtype in {"param_dtype": param_dtype, "reduce_dtype": reduce_dtype}.items():
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise TypeError(f"shard_module: {name} must be a floating dtype, not {dtype!r}")
    if plan is None:
        plan = {} if local_axes else defaults.default_layouts(model, live)
    unit = Unit(param_dtype, reduce_dtype, reshard_after_forward, offload)
    pinned = inputs or {}, outputs or {}
    request = Request(unit, local_axes, split_axes, plan, *pinned, blocks, src_data_rank)
    request.sequence_parallel, request.plain_blocks = sequence_parallel, plain_blocks
    request.fused_loss = fused_loss
    if isinstance(plan, Plan):
        applying.check_fit(plan, model, live)
        request.inputs = {**plan.submodule_inputs, **request.inputs}
        if not local_axes:
            request.pin_ends = partial(applying.pin_ends, plan=plan, model=model, mesh=live)
    shard(model, live, request)
    return model
