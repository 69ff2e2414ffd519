"""From a captured step to a plan, by search or by completion."""

from __future__ import annotations

import math
import pickle
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from tshard.comm.agreement import gather_objects
from tshard.comm.mesh import Mesh
from tshard.core.layouts import as_placements, make_spec
from tshard.planning.capture import Capture
from tshard.planning.records import COMPLETED, Entry, PlanRecord, Solution
from tshard.propagation.graph.completion import complete, fallbacks
from tshard.propagation.graph.eager import needed_pins
from tshard.propagation.graph.encoding import encode, fingerprint
from tshard.propagation.graph.graph import Node, Role
from tshard.propagation.graph.memory import peak_bytes
from tshard.propagation.graph.prediction import step_seconds, traffic
from tshard.propagation.graph.search import Search
from tshard.propagation.graph.space import Space
from tshard.propagation.placements import Layout
from tshard.propagation.strategies import Strategy
from tshard.propagation.topology import Topology

TIME_LIMIT = 40.0  # The default seconds of search.


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def on_first_rank(mesh: Topology, work: Callable[[], PlanRecord]) -> PlanRecord:
    """Run `work` on the mesh's first rank, and give all ranks its plan or its exception.

    A time limit makes a search differ from run to run, so ranks cannot each search for themselves.
    """
    if not isinstance(mesh, Mesh):
        return work()
    if mesh.coordinate is None:
        raise ValueError(f"this rank is outside the {mesh}, so it cannot plan on it")
    outcome: PlanRecord | Exception | None = None
    shared: PlanRecord | Exception | None = None
    if mesh.is_fake or not any(mesh.coordinate):
        try:
            shared = outcome = work()
        except Exception as error:
            outcome, shared = error, _portable(error)
    received = gather_objects(shared, mesh, "sharing a plan")[0]
    outcome = received if outcome is None else outcome
    if isinstance(outcome, Exception):
        raise outcome
    assert outcome is not None
    return replace(outcome, device_mesh=mesh.device_mesh)


def _portable(error: Exception) -> Exception:
    """The error, or a stand-in with its text if it does not survive pickling."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
        return copy
    except Exception:
        return RuntimeError(f"planning failed on the first rank: {error!r}")


def solve(
    captured: Capture,
    layouts: Mapping[str, Layout],
    budget: int | None,
    optimizer_states: int,
    time_limit: float | None,
    report: Callable[[str], None],
) -> PlanRecord:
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
    return PlanRecord(
        graph.mesh.shape,
        entries(graph.with_role(Role.PARAMETER)),
        entries(graph.with_role(Role.INPUT)),
        entries(
            [n for n in graph.with_role(Role.OUTPUT) if any(matches(n.name, k) for k in pinned)]
        ),
        needed_pins(graph, strategies, captured.submodule_inputs),
        budget,
        optimizer_states,
        summarise(captured, strategies, status, optimizer_states),
    )


def summarise(
    captured: Capture, strategies: Mapping[Node, Strategy], status: str, optimizer_states: int
) -> Solution:
    """The predictions for a graph under these strategies, with the strategies encoded as text."""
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
    """The nodes whose layouts are fixed: the user's, and buffers and constants, as replicated."""
    graph = captured.graph
    whole = as_placements(None, graph.mesh)
    given = {n: layouts[n.name] for n in graph.with_role(Role.PARAMETER) if n.name in layouts}
    ends = graph.with_role(Role.INPUT, Role.OUTPUT)
    for pattern in [key for key in layouts if key.startswith(("input:", "output:"))]:
        nodes = [node for node in ends if matches(node.name, pattern)]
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
