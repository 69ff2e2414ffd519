"""A plan as text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tshard.planning.records import Entry, PlanRecord, describe_tensor, natural_order
from tshard.propagation.placements import describe
from tshard.propagation.topology import Topology


def format_bytes(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):,.1f} {unit}"
    return f"{size} B"


def tabulate(plan: PlanRecord) -> str:
    mesh, solution = Topology(plan.mesh_shape), plan.solution
    tensors = [("tensor", "whole", "layout", "copies", "each, per rank")]
    for entries in (plan.parameters, plan.inputs, plan.outputs):
        for name, entry, count in merge_layers(entries):
            size = format_bytes(entry.on(mesh).largest_shard_bytes)
            whole = describe_tensor(entry.dtype, entry.shape)
            tensors.append((name, whole, describe(entry.placements), str(count), size))
    held = sum(entry.on(mesh).largest_shard_bytes for entry in plan.parameters.values())
    lines = [f"Plan for a mesh of {'x'.join(map(str, mesh.shape))}: {plan.status}", ""]
    lines += [*_align(tensors, 3), ""]
    totals = [("parameters per rank", format_bytes(held))]
    if plan.memory_budget is not None:
        totals.append(("memory budget", format_bytes(plan.memory_budget)))
    if solution is None:
        return "\n".join([*lines, *_align(totals, 1), "Lowering will predict its costs anew."])
    traffic = [
        (name, str(list(axes)), str(calls), format_bytes(size))
        for name, axes, calls, size in solution.collectives
    ]
    if traffic:
        lines += [*_align([("collective", "mesh axes", "calls", "sent per rank"), *traffic], 2), ""]
    totals.append(("predicted peak memory", format_bytes(solution.peak_memory)))
    totals.append(("predicted step time", f"{solution.step_time * 1e3:,.3f} ms"))
    return "\n".join([*lines, *_align(totals, 1), *(f"Note: {note}" for note in solution.notes)])


def merge_layers(entries: Mapping[str, Entry]) -> list[tuple[str, Entry, int]]:
    """One row for tensors that are alike and whose names differ only in their first number."""
    groups: dict[tuple[str, Entry, str], list[int]] = {}
    for name in sorted(entries, key=natural_order):
        match = re.fullmatch(r"(.*?)\b(0|[1-9][0-9]{0,8})\b(.*)", name)
        before, number, after = match.groups() if match else (name, "", "")
        groups.setdefault((before, entries[name], after), []).extend([int(number)] if match else [])
    return [
        (f"{before}{_ranges(numbers)}{after}", entry, len(numbers) or 1)
        for (before, entry, after), numbers in groups.items()
    ]


def _ranges(numbers: Sequence[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    stops = [n for n in numbers if n + 1 not in numbers]
    text = ",".join(f"{a}..{b}" if a < b else str(a) for a, b in zip(starts, stops, strict=True))
    return f"{{{text}}}" if len(numbers) > 1 else text


def _align(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
