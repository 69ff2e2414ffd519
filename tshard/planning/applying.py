"""What `shard_module` does with a `Plan`, beyond sharding the parameters."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor
from tshard.parallel.hooks import ModelHooks
from tshard.planning.naming import replace_inputs, replace_leaves
from tshard.planning.records import Entry, PlanRecord, describe_tensor


def check_fit(plan: PlanRecord, model: nn.Module, mesh: Mesh) -> None:
    if plan.mesh_shape != mesh.shape:
        raise ValueError(f"this plan is for a mesh of shape {plan.mesh_shape}, not for a {mesh}")
    parameters = dict(model.named_parameters())
    for name in sorted(parameters.keys() | plan.keys()):
        planned, actual = plan.parameters.get(name), parameters.get(name)
        if planned is None or actual is None or planned.shape != actual.shape:
            theirs, ours = (
                "missing" if each is None else describe_tensor(each.dtype, tuple(each.shape))
                for each in (planned, actual)
            )
            raise ValueError(
                f"this plan is for another model: {name} is {theirs} in the plan, and {ours} in "
                "the model. Correct the plan, or make a new one"
            )


def pin_ends(hooks: ModelHooks, plan: PlanRecord, model: nn.Module, mesh: Mesh) -> None:
    """Lay out the model's own inputs and outputs as planned, whichever of them a call has."""
    inputs = {n: entry for n, entry in plan.inputs.items() if entry.on(mesh).shard_axes}
    if inputs:
        hooks.before(model, partial(_pin_inputs, mesh, inputs))
    if plan.outputs:
        hooks.after(model, partial(_pin_outputs, mesh, plan.outputs))


def _pin(mesh: Mesh, entries: Mapping[str, Entry], name: str, tensor: Tensor) -> Tensor:
    entry = entries.get(name)
    if entry is None or tensor.ndim != len(entry.shape):
        return tensor
    if not isinstance(tensor, ShardedTensor):
        tensor = ShardedTensor.from_local(tensor, mesh.device_mesh)
    return tensor.redistribute(mesh.device_mesh, entry.placements)


def _pin_inputs(
    mesh: Mesh, entries: Mapping[str, Entry], model: nn.Module, args: Any, kwargs: Any
) -> object:
    return replace_inputs(model, args, kwargs, partial(_pin, mesh, entries))


def _pin_outputs(
    mesh: Mesh, entries: Mapping[str, Entry], model: nn.Module, args: object, output: object
) -> Any:
    return replace_leaves(output, "output", partial(_pin, mesh, entries))
