"""`make_plan` and `complete_plan`."""

from __future__ import annotations

import math
import pickle
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard import events
from tshard.comm import collectives
from tshard.comm.mesh import Mesh, mesh_of
from tshard.core.conversions import lifted
from tshard.core.layouts import as_placements, make_spec
from tshard.core.tensor import ShardedTensor
from tshard.modules import layouts_in
from tshard.planning.capture import Capture, capture
from tshard.planning.naming import name_inputs
from tshard.planning.plan import COMPLETED, Entry, Layout, Plan, Solution
from tshard.planning.progress import progress
from tshard.propagation.graph.completion import complete, fallbacks
from tshard.propagation.graph.eager import needed_pins
from tshard.propagation.graph.encoding import encode, fingerprint
from tshard.propagation.graph.graph import Node, Role
from tshard.propagation.graph.memory import peak_bytes
from tshard.propagation.graph.prediction import step_seconds, traffic
from tshard.propagation.graph.search import Search
from tshard.propagation.graph.solver import require_scipy
from tshard.propagation.graph.space import Space
from tshard.propagation.strategies import Strategy
from tshard.propagation.topology import Topology

RANKS_PER_HOST = 8
TIME_LIMIT = 40.0

MeshLike = DeviceMesh | Topology | int | Sequence[int]
Inputs = tuple[Any, ...] | Mapping[str, Any]


def make_plan(
    model: nn.Module,
    mesh: MeshLike,
    inputs: Inputs,
    fixed: Mapping[str, Any] | None = None,
    memory_budget: float | None = None,
    *,
    optimizer_states: int = 2,
    time_limit: float = TIME_LIMIT,
) -> Plan:
    """The fastest way to train `model` on inputs like these within `memory_budget` bytes a rank.

    `mesh` is a DeviceMesh, on which every rank must call this, or just a shape, which stands for
    hosts of eight H100s. The model and the inputs may be on meta, and are left as they are.

    `fixed` maps glob patterns of parameter names to placements that the plan must keep; patterns
    such as `input:pixels` and `output:logits` fix those tensors. An input that is a ShardedTensor
    keeps its layout. The optimizer holds `optimizer_states` tensors like each parameter, as Adam
    holds two. After `time_limit` seconds of search, the best plan so far is returned.
    """
    require_scipy()
    if not (isinstance(time_limit, (int, float)) and time_limit > 0):
        raise ValueError(f"make_plan: time_limit is a number of seconds, not {time_limit!r}")
    if memory_budget is not None and not (
        isinstance(memory_budget, (int, float)) and memory_budget >= 1
    ):
        raise ValueError(f"make_plan: memory_budget is a number of bytes, not {memory_budget!r}")
    budget = None if memory_budget in (None, math.inf) else int(memory_budget or 0)
    return _plan(model, mesh, inputs, fixed, budget, optimizer_states, time_limit)


def complete_plan(
    model: nn.Module,
    mesh: MeshLike,
    inputs: Inputs,
    fixed: Mapping[str, Any],
    *,
    optimizer_states: int = 2,
) -> Plan:
    """The plan in which every other tensor follows the `fixed` ones. It searches nothing.

    The arguments are those of `make_plan`. Tensors that no annotation reaches are replicated.
    """
    return _plan(model, mesh, inputs, fixed, None, optimizer_states, None)


def _plan(
    model: nn.Module,
    mesh: MeshLike,
    inputs: Inputs,
    fixed: Mapping[str, Any] | None,
    budget: int | None,
    optimizer_states: int,
    time_limit: float | None,
) -> Plan:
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

    def work() -> Plan:
        with progress("capturing the model") as report:
            captured = capture(model, topology, args, kwargs, _device(model, topology))
            return solve(captured, layouts, budget, optimizer_states, time_limit, report)

    return on_first_rank(topology, work)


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
    model: nn.Module, mesh: Topology, fixed: Mapping[str, Any], inputs: Mapping[str, Any]
) -> dict[str, Layout]:
    """By parameter name, or by a pattern for inputs and outputs."""
    if not isinstance(fixed, Mapping):
        raise TypeError(f"fixed maps patterns to placements; got {fixed!r}")
    ends = {key for key in fixed if str(key).startswith(("input:", "output:"))}
    patterns = {key: placements for key, placements in fixed.items() if key not in ends}
    layouts = layouts_in(model, mesh, patterns)
    layouts |= {key: as_placements(fixed[key], mesh) for key in fixed if key in ends}
    for name, tensor in inputs.items():
        if isinstance(tensor, ShardedTensor) and not any(_matches(name, key) for key in ends):
            spec = tensor._value.spec
            if isinstance(mesh, Mesh) and spec.mesh is not mesh:
                spec = lifted(tensor._value, mesh).spec
            layouts[name] = spec.replicated(spec.partial_axes).placements
    return layouts


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def on_first_rank(mesh: Topology, work: Callable[[], Plan]) -> Plan:
    """A time limit makes a search differ from run to run, so one rank's outcome goes to all."""
    if not isinstance(mesh, Mesh):
        return work()
    if mesh.coordinate is None:
        raise ValueError(f"this rank is outside the {mesh}, so it cannot plan on it")
    outcome: Plan | Exception | None = None
    shared = None
    if mesh.is_fake or not any(mesh.coordinate):
        try:
            shared = outcome = work()
        except Exception as error:
            outcome, shared = error, _portable(error)
    events.cause = "sharing a plan"
    received = collectives.gather_objects(shared, mesh)[0]
    outcome = received if outcome is None else outcome
    if isinstance(outcome, Exception):
        raise outcome
    return replace(outcome, device_mesh=mesh.device_mesh)


def _portable(error: Exception) -> Any:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"planning failed on the first rank: {error!r}")


def solve(
    captured: Capture,
    layouts: Mapping[str, Layout],
    budget: int | None,
    optimizer_states: int,
    time_limit: float | None,
    report: Callable[[str], None],
) -> Plan:
    """Search, or without a time limit only complete."""
    graph, annotations = captured.graph, _annotations(captured, layouts)
    if time_limit is None:
        strategies, status = complete(graph, annotations), COMPLETED
    else:
        search = Search(Space(graph, annotations, optimizer_states), time_limit, report)
        strategies, status = search.run(budget or math.inf)

    def entries(nodes: Sequence[Node]) -> dict[str, Entry]:
        return {node.name: Entry.of(strategies[node].output_specs[0]) for node in nodes}

    pinned = [key for key in layouts if key.startswith("output:")]
    return Plan(
        graph.mesh.shape,
        entries(graph.with_role(Role.PARAMETER)),
        entries(graph.with_role(Role.INPUT)),
        entries(
            [n for n in graph.with_role(Role.OUTPUT) if any(_matches(n.name, k) for k in pinned)]
        ),
        needed_pins(graph, strategies, captured.submodule_inputs),
        budget,
        optimizer_states,
        summarise(captured, strategies, status, optimizer_states),
    )


def summarise(
    captured: Capture, strategies: Mapping[Node, Strategy], status: str, optimizer_states: int
) -> Solution:
    graph = captured.graph
    notes = Counter(fallbacks(graph, strategies))
    return Solution(
        status,
        step_seconds(graph, strategies),
        peak_bytes(graph, strategies, optimizer_states),
        tuple(traffic(graph, strategies, (0,) * graph.mesh.ndim)),
        tuple(note + f" ({count} times)" * (count > 1) for note, count in notes.items()),
        fingerprint(graph),
        encode(graph, strategies),
    )


def _annotations(captured: Capture, layouts: Mapping[str, Layout]) -> dict[Node, Layout]:
    graph = captured.graph
    whole = as_placements(None, graph.mesh)
    given = {n: layouts[n.name] for n in graph.with_role(Role.PARAMETER) if n.name in layouts}
    ends = graph.with_role(Role.INPUT, Role.OUTPUT)
    for pattern in [key for key in layouts if key.startswith(("input:", "output:"))]:
        nodes = [node for node in ends if _matches(node.name, pattern)]
        if not nodes:
            raise ValueError(f"'{pattern}' matches none of {[node.name for node in ends]}")
        for node in nodes:
            spec, what = node.operation.results[0], f"'{pattern}' on {node.name}"
            spec = make_spec(what, graph.mesh, spec.shape, layouts[pattern], spec.dtype)
            if spec.partial_axes:
                raise ValueError(f"{what}: it cannot be Partial; shard or replicate it")
            if given.setdefault(node, spec.placements) != spec.placements:
                raise ValueError(f"{what}: another pattern gives it a different layout")
    return dict.fromkeys(graph.with_role(Role.BUFFER, Role.CONSTANT), whole) | given
