"""Record what a block of code communicates, and why."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tshard import events
from tshard._torch import autograd
from tshard.propagation.call import Call
from tshard.propagation.choices import all_choices, combine
from tshard.propagation.graph.costs import compute_seconds, count_flops
from tshard.propagation.placements import describe
from tshard.propagation.propagate import Selection
from tshard.propagation.strategies import OpStrategy, Strategy
from tshard.propagation.topology import Topology
from tshard.propagation.transfers import transfer_cost
from tshard.tools import graph_traffic, origins
from tshard.tools.report import Alternative, Move, Record, Report

_FALLBACKS = {
    "gather": "the op has no rule, so every rank runs it on whole tensors; see register_rule",
    "decomposition": "the op has no rule, so it runs as simpler ops",
}


@contextmanager
def explain() -> Iterator[Report]:
    """Record this rank's collectives, fallbacks and repeated work inside a `with` block.

    It communicates nothing itself, so one rank may use it alone. To trace the collectives of a
    backward pass to their forward lines, run the forward pass inside the block too.

    Yields:
        A report that fills as the block runs. Print it for a table of causes, or read its
            `collectives`, `fallbacks`, `repeats`, `nbytes` and `cost`.

    Example:
        ```python
        with tshard.explain() as report:
            model(x).sum().backward()
        print(report)
        ```
    """
    report = Report()
    described: dict[tuple[int, bool], tuple[events.Cause, Record]] = {}  # Keeps each cause's id.

    def cause_of(cause: events.Cause, reduces: bool) -> Record:
        if (id(cause), reduces) not in described:
            described[id(cause), reduces] = cause, _describe_cause(cause, reduces)
        return described[id(cause), reduces][1]

    def on_traffic(traffic: events.Transmission) -> None:
        mesh, steps = traffic.mesh, traffic.steps
        volume = math.fsum(step.volume for step in steps) if steps else traffic.nbytes
        entry = replace(
            cause_of(traffic.cause, any(step.reduced_axes for step in steps)),
            kind=traffic.collective,
            axes=_named(mesh, traffic.axes),
            moves=tuple(Move.between(step.source, step.target) for step in steps),
            nbytes=traffic.nbytes,
            cost=mesh.link(traffic.axes).seconds(volume, traffic.collective),
        )
        report.collectives.append(_located(entry))

    def on_fallback(kind: str, call: Call) -> None:
        gathered = [spec for spec in call.operands if kind == "gather" and not spec.is_replicated]
        moves = tuple(Move.between(spec, spec.replicated()) for spec in gathered)
        entry = Record(kind, str(call.op), _FALLBACKS[kind], _operands(call), moves=moves)
        report.fallbacks.append(_located(entry))

    def on_repeat(call: Call, axes: tuple[int, ...]) -> None:
        """Note an op that the ranks along `axes` all compute alike, and the time that wastes."""
        mesh, reason = call.mesh, "the op is not divided there, so these ranks all compute the same"
        cut = {axis for spec in call.operands for axis in spec.shard_axes} - {*axes}
        own = count_flops(call) / mesh.count(tuple(cut))
        cost = compute_seconds(own - own / mesh.count(axes), call.operands[0])
        entry = Record(
            "repeat", str(call.op), reason, _operands(call), _named(mesh, axes), cost=cost
        )
        report.repeats.append(_located(entry))

    def on_block(block: object, way: str) -> None:
        report.blocks[f"{type(block).__name__} {way}"] += 1

    events.block_observers.append(on_block)
    events.repeat_observers.append(on_repeat)
    events.observers.append(on_traffic)
    events.fallback_observers.append(on_fallback)
    try:
        with origins.tracing(), graph_traffic.watching(on_traffic):
            yield report
    finally:
        events.block_observers.remove(on_block)
        events.repeat_observers.remove(on_repeat)
        events.observers.remove(on_traffic)
        events.fallback_observers.remove(on_fallback)


def _named(mesh: Topology, axes: tuple[int, ...]) -> tuple[int | str, ...]:
    """The axes by name, if the mesh has names."""
    names = getattr(mesh, "names", ())
    return tuple(names[axis] if names else axis for axis in axes)


def _located(entry: Record) -> Record:
    """The entry with the user's line and module that are running now."""
    is_backward = autograd.backward_pass_id() >= 0
    return replace(entry, is_backward=is_backward, **origins.current()._asdict())


def _operands(call: Call) -> tuple[str, ...]:
    return tuple(map(str, call.operands))


def _describe_cause(cause: events.Cause, reduces: bool) -> Record:
    """The part of an entry that says why a collective ran: the op, the reason, an alternative."""
    if isinstance(cause, str):
        return Record("", None, cause)
    call, selection = cause.call, cause.selection
    if selection is None:
        return Record("", str(call.op), _FALLBACKS["gather"], _operands(call))
    if cause.swaps_halos:
        return Record("", str(call.op), "the op reads across the edges of shards", _operands(call))
    if cause.exchanges_statistics:
        reason = "the op works across a sharded dim, so the ranks exchange statistics"
    elif reduces:
        reason = "the op needs the value of a pending reduction"
    elif call.schema.is_view:
        reason = "the view cuts across the shards"
    else:
        reason = "the op cannot run on these layouts"
    return Record(
        "", str(call.op), reason, _operands(call), alternative=_runner_up(call, selection)
    )


def _runner_up(call: Call, selection: Selection) -> Alternative | None:
    """The cheapest other way to run the op; of an op on lists, its dearest element."""
    children = getattr(selection.considered, "children", [selection.considered])
    considered: OpStrategy = max(children, key=lambda child: child.best.cost)
    winner = considered.best

    def others(strategies: Any) -> list[Strategy]:
        return [s for s in strategies if s.input_specs != winner.input_specs and s.cost < math.inf]

    losers = others(considered.alternatives)
    candidates = losers or ([] if call.written else others(_neighbours(call, winner)))
    if not candidates:
        return None
    best = min(candidates, key=lambda strategy: strategy.cost)
    inputs, outputs = (
        ", ".join(describe(spec.placements) for spec in specs)
        for specs in (best.input_specs, best.output_specs)
    )
    return Alternative(f"{inputs} -> {outputs}", best.cost, winner.cost, bool(losers))


def _neighbours(call: Call, winner: Strategy) -> Iterator[Strategy]:
    """The strategies that differ from the winner along one axis, whatever eager mode's policy."""
    part, choices = winner.part, winner.choices
    assert part is not None
    layouts = [[call.operands[i]] for i in part.operands]
    results = [call.results[i] for i in part.results]
    for axis in range(len(choices)):
        for choice in all_choices(part.rule, axis, layouts, results):
            changed = [*choices[:axis], choice, *choices[axis + 1 :]]
            if strategy := combine(part, changed, layouts, results):
                # A reduction that it leaves pending must be paid for later.
                owing = strategy.output_specs if choice.factor else ()
                debt = sum(
                    transfer_cost(spec, spec.replicated([axis]))
                    for spec in owing
                    if axis in spec.partial_axes
                )
                yield replace(strategy, cost=strategy.cost + debt)
