"""The two public ways to plan a model: search (`make_plan`) and completion (`complete_plan`).

Both capture one training step as a graph and choose a strategy for each of its ops. On a live mesh
the first rank does the work, and sends the plan to the others.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.mesh import Mesh, mesh_of
from tshard.core.layouts import as_placements
from tshard.core.redistribution import lifted
from tshard.core.tensor import ShardedTensor, spec_of, value_of
from tshard.parallel.place_params import layouts_in
from tshard.planning.capture import capture
from tshard.planning.naming import name_inputs
from tshard.planning.plan import Plan
from tshard.planning.progress import progress
from tshard.planning.records import PlanRecord
from tshard.planning.solving import TIME_LIMIT, matches, on_first_rank, solve
from tshard.propagation.graph.solver import require_scipy
from tshard.propagation.placements import Layout
from tshard.propagation.topology import Topology

RANKS_PER_HOST = 8  # What a bare mesh shape stands for: hosts of eight GPUs.

MeshLike = DeviceMesh | Topology | int | Sequence[int]
Inputs = tuple[Any, ...] | Mapping[str, Any]


def make_plan(
    model: nn.Module,
    mesh: MeshLike,
    inputs: Inputs,
    fixed: Mapping[str, object] | None = None,
    memory_budget: float | None = None,
    *,
    optimizer_states: int = 2,
    time_limit: float = TIME_LIMIT,
    param_dtype: torch.dtype | None = None,
    offload: bool = False,
) -> Plan:
    """Search for the fastest way to shard a model's training step that fits in memory.

    The model and the inputs may be on the meta device, and are left as they are. A long search logs
    its progress to the "tshard" logger, at INFO.

    Args:
        model: The model.
        mesh: A DeviceMesh, on which every rank must call this; a `Topology`; or just a shape, which
            stands for hosts of eight H100s.
        inputs: Example inputs, as a tuple of arguments or a dict of keyword arguments. An input
            that is a `ShardedTensor` keeps its layout.
        fixed: Placements that the plan must keep, by glob patterns of parameter names. Patterns
            such as `input:pixels` and `output:logits` fix those tensors.
        memory_budget: The most bytes that one rank may hold. By default there is no limit.
        optimizer_states: How many tensors like each parameter the optimizer holds. Adam holds two.
        time_limit: Seconds of search, after which the best plan so far is returned.
        param_dtype: The one that `shard_module` will get. With it, the model's own parameters count
            as master weights.
        offload: Whether `shard_module` will keep weights and optimizer state on the host.

    Returns:
        The plan, which is the same on every rank.

    Raises:
        MemoryBudgetError: If no plan fits the budget.
        ImportError: If scipy is not installed.
        TypeError: If `mesh`, `inputs`, `fixed` or `param_dtype` is of the wrong kind.
        ValueError: If a number is out of range, or an entry of `fixed` does not fit the model.

    Example:
        ```python
        plan = tshard.make_plan(model, mesh, (tokens,), memory_budget=60 * 2**30)
        tshard.shard_module(model, mesh, plan)
        ```
    """
    require_scipy()
    if not (isinstance(time_limit, (int, float)) and time_limit > 0):
        raise ValueError(f"make_plan: time_limit is a number of seconds, not {time_limit!r}")
    if memory_budget is not None and not (
        isinstance(memory_budget, (int, float)) and memory_budget >= 1
    ):
        raise ValueError(f"make_plan: memory_budget is a number of bytes, not {memory_budget!r}")
    if not (param_dtype is None or getattr(param_dtype, "is_floating_point", False) is True):
        raise TypeError(f"make_plan: param_dtype must be a floating dtype, not {param_dtype!r}")
    budget = None if memory_budget in (None, math.inf) else int(memory_budget or 0)
    return _plan(
        model, mesh, inputs, fixed, budget, optimizer_states, time_limit, param_dtype, offload
    )


def complete_plan(
    model: nn.Module,
    mesh: MeshLike,
    inputs: Inputs,
    fixed: Mapping[str, object],
    *,
    optimizer_states: int = 2,
) -> Plan:
    """Infer a whole model's plan from the placements of a few tensors, without any search.

    Each shard spreads through the ops' rules to the tensors that it can reach. Tensors that none
    reaches are replicated.

    Args:
        model: The model. It may be on the meta device, and is left as it is.
        mesh: A DeviceMesh, on which every rank must call this; a `Topology`; or just a shape.
        inputs: Example inputs, as a tuple of arguments or a dict of keyword arguments.
        fixed: Placements by glob patterns of parameter names, or by patterns such as `input:pixels`
            and `output:logits`.
        optimizer_states: How many tensors like each parameter the optimizer holds, for the
            prediction of memory.

    Returns:
        The plan, which is the same on every rank.

    Raises:
        TypeError: If `mesh`, `inputs` or `fixed` is of the wrong kind.
        ValueError: If an entry of `fixed` does not fit the model.

    Example:
        ```python
        plan = tshard.complete_plan(mlp, 4, (x,), {"0.weight": [Shard(0)]})
        plan["2.weight"]  # (Shard(dim=1),): row parallel follows column parallel.
        ```
    """
    return _plan(model, mesh, inputs, fixed, None, optimizer_states, None)


def _plan(
    model: nn.Module,
    mesh: MeshLike,
    inputs: Inputs,
    fixed: Mapping[str, object] | None,
    budget: int | None,
    optimizer_states: int,
    time_limit: float | None,
    param_dtype: torch.dtype | None = None,
    offload: bool = False,
) -> Plan:
    """Capture the model and solve it: by search, or by completion if there is no time limit."""
    if not isinstance(inputs, (tuple, Mapping)):
        raise TypeError(
            f"inputs is a tuple of arguments or a dict of keyword arguments, not a "
            f"{type(inputs).__name__}; for a single tensor x, pass (x,)"
        )
    if type(optimizer_states) is not int or optimizer_states < 0:
        raise ValueError(f"optimizer_states is a count of tensors, not {optimizer_states!r}")
    args, kwargs = (inputs, {}) if isinstance(inputs, tuple) else ((), dict(inputs))
    topology = _topology(mesh)
    layouts = _fixed_layouts(model, topology, fixed or {}, name_inputs(model, args, kwargs))

    def work() -> PlanRecord:
        with progress("capturing the model") as report:
            device = _device(model, topology)
            captured = capture(model, topology, args, kwargs, device, param_dtype=param_dtype)
            captured.graph.offloads = offload
            return solve(captured, layouts, budget, optimizer_states, time_limit, report)

    return Plan.of(on_first_rank(topology, work))


def _topology(mesh: MeshLike) -> Topology:
    if isinstance(mesh, DeviceMesh):
        return mesh_of(mesh)
    if isinstance(mesh, Topology):
        return mesh
    shape = [mesh] if isinstance(mesh, int) else mesh
    if not isinstance(shape, Sequence) or any(type(size) is not int for size in shape):
        raise TypeError(f"a mesh is a DeviceMesh or a shape such as (8, 8), not {mesh!r}")
    return Topology(shape, hosts=RANKS_PER_HOST)


def _device(model: nn.Module, mesh: Topology) -> torch.device:
    """The device decides which attention op is captured. Meta would give none that is fused."""
    if isinstance(mesh, Mesh):
        return mesh.device
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


def _fixed_layouts(
    model: nn.Module, mesh: Topology, fixed: Mapping[str, object], inputs: Mapping[str, object]
) -> dict[str, Layout]:
    """By parameter name, or by a pattern for inputs and outputs."""
    if not isinstance(fixed, Mapping):
        raise TypeError(f"fixed maps patterns to placements; got {fixed!r}")
    ends = {key for key in fixed if str(key).startswith(("input:", "output:"))}
    patterns = {key: placements for key, placements in fixed.items() if key not in ends}
    layouts = layouts_in(model, mesh, patterns)
    layouts |= {key: as_placements(fixed[key], mesh) for key in fixed if key in ends}
    for name, tensor in inputs.items():
        if isinstance(tensor, ShardedTensor) and not any(matches(name, key) for key in ends):
            spec = spec_of(tensor)
            if isinstance(mesh, Mesh) and spec.mesh is not mesh:
                spec = lifted(value_of(tensor), mesh).spec
            layouts[name] = spec.without_terms().placements
    return layouts
