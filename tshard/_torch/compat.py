"""What only older releases of torch need. An entry goes once its release is the oldest."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Node

from tshard import patches

# Until 2.13: a DeviceMesh cannot be an argument of a node.
GRAPHS_HOLD_MESHES = hasattr(dist.device_mesh, "_register_distributed_opaque_types")
# Until 2.13: a graph's outputs are miscounted if it writes to an input of symbolic size, with
# gradients.
WRITTEN_INPUTS_MAY_VARY = torch.__version__ >= "2.13"

# Until 2.13: these methods of a process group had other names.
all_gather, reduce_scatter, all_to_all = (
    getattr(dist.ProcessGroup, new, None) or getattr(dist.ProcessGroup, old)
    for new, old in [
        ("all_gather_single", "_allgather_base"),
        ("reduce_scatter_single", "_reduce_scatter_base"),
        ("all_to_all_single", "alltoall_base"),
    ]
)

# Until 2.13: the method in which a pipeline stage runs its module to learn the results' shapes.
STAGE_PROBES = "_forward_metadata_inference", "_shape_inference"


def traced_local(name: str) -> Any:
    """An object in the frame being traced. Until 2.13, `run_while_tracing` code is passed none."""
    tracer = importlib.import_module("torch._dynamo.symbolic_convert").tls.current_tx
    return tracer.output.current_tx.symbolic_locals[name].realize().value


def allow_as_branch_input(kind: type) -> None:
    """Until 2.13, `torch.cond` and `torch.while_loop` refuse subclasses among their operands."""

    def examples_of(usual: Any, items: list[object]) -> list[object]:
        def example(item: object) -> object:
            found = item.meta.get("example_value") if isinstance(item, Node) else None
            return found if isinstance(found, kind) else usual([item])[0]

        return [example(item) for item in items]

    helpers = importlib.import_module("torch._higher_order_ops.utils")
    patches.wrap(helpers, "_collect_fake_inputs", examples_of)


def keep_reads_after_all_reduces() -> None:
    """Until 2.14, a node whose loops are rearranged forgets that what it reads was overwritten.

    Inductor makes an all-reduce in place, so the node would then read one rank's term.
    """
    scheduler = importlib.import_module("torch._inductor.scheduler")
    is_collective = importlib.import_module("torch._inductor.utils").is_collective

    def recompute(usual: Any, node: Any, *args: object, **kwargs: object) -> None:
        usual(node, *args, **kwargs)
        if node.mutation_renames and any(map(is_collective, scheduler.V.graph.operations)):
            node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    patches.wrap(scheduler.SchedulerNode, "recompute_size_and_body", recompute)


def insert_in_own_order(table: dict[int, Any]) -> None:
    """Until 2.13, Dynamo guards an OrderedDict of hooks by insertion order, not by its own."""
    hooks = list(table.items())
    table.clear()
    table.update(hooks)
