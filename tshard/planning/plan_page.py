"""A plan as HTML, with a picture of each layout."""

from __future__ import annotations

from collections.abc import Iterator

from tshard.display import pages
from tshard.display.pictures import picture_of
from tshard.display.units import show_bytes, show_seconds
from tshard.planning.records import PlanRecord, describe_tensor
from tshard.planning.table import merge_layers
from tshard.propagation.placements import describe
from tshard.propagation.topology import Topology


def plan_body(plan: PlanRecord) -> pages.Html:
    return pages.join(_parts(plan, Topology(plan.mesh_shape)))


def _parts(plan: PlanRecord, mesh: Topology) -> Iterator[pages.Html]:
    held = sum(entry.on(mesh).largest_shard_bytes for entry in plan.parameters.values())
    totals = {
        "mesh": " x ".join(map(str, mesh.shape)),
        "status": plan.status,
        "parameters per rank": show_bytes(held),
        "memory budget": plan.memory_budget and show_bytes(plan.memory_budget),
        "predicted peak memory": plan.peak_memory and show_bytes(plan.peak_memory),
        "predicted step time": plan.step_time and show_seconds(plan.step_time),
    }
    yield pages.definitions((label, text) for label, text in totals.items() if text)
    yield from (pages.tag("p", f"Note: {note}") for note in plan.notes)

    if plan.collectives:
        traffic = [
            [f"{name} over axes {list(axes)}", f"{calls:,}", show_bytes(size)]
            for name, axes, calls, size in plan.collectives
        ]
        yield pages.tag("h2", "Collectives in one step")
        yield pages.table(["Collective", "Calls", "Sent per rank"], traffic, figures=(1, 2))

    sections = {"Parameters": plan.parameters, "Inputs": plan.inputs, "Outputs": plan.outputs}
    for title, entries in sections.items():
        rows = []
        for name, entry, copies in merge_layers(entries):
            spec = entry.on(mesh)
            layout = f"{describe_tensor(entry.dtype, entry.shape)} {describe(entry.placements)}"
            about = pages.join(
                [pages.tag("b", name), pages.folded(layout, [picture_of(spec).html])]
            )
            rows.append([about, str(copies), show_bytes(spec.largest_shard_bytes)])
        if rows:
            yield pages.tag("h2", title)
            yield pages.table(["Tensor", "Copies", "Each, per rank"], rows, figures=(1, 2))
