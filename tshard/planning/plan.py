"""A whole model's plan, as users hold it."""

from __future__ import annotations

import os

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.display import pages
from tshard.planning import plan_page
from tshard.planning.lowering import LoweredModel
from tshard.planning.plan_file import read_plan, write_plan
from tshard.planning.records import Entry, PlanRecord, Solution
from tshard.planning.table import tabulate

__all__ = ["Entry", "Plan", "Solution"]  # Pickled plans look for all three here.


class Plan(PlanRecord):
    """A mapping from each parameter's name to its placements, with predictions of time and memory.

    Make one with `make_plan`, `complete_plan` or `Plan.load`, and print it for a table. Pass it to
    `shard_module`, or call `lower`.

    The predictions (`step_time`, `peak_memory`, `collectives` and `bytes_sent`) are for one
    training step of the lowered model, on the first rank, which holds the largest shards. They are
    None if the plan's file was edited.

    Example:
        ```python
        plan = tshard.make_plan(model, (2, 8), (tokens,))
        print(plan.step_time, plan["lm_head.weight"])
        plan.save("plan.json")
        ```
    """

    @staticmethod
    def of(record: PlanRecord) -> Plan:
        """The same record, with a plan's methods."""
        return Plan(**vars(record))

    def __repr__(self) -> str:
        return tabulate(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as a JSON file, whose layouts may be edited by hand.

        Args:
            path: The file. One that exists is replaced.

        Raises:
            OSError: If the file cannot be written.
        """
        write_plan(self, path)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as one self-contained page, with a picture of each layout.

        Args:
            path: The file. One that exists is replaced.

        Raises:
            OSError: If the file cannot be written.
        """
        pages.save(path, "tshard plan", plan_page.plan_body(self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Read a plan that `save` wrote.

        Args:
            path: The file.

        Returns:
            The plan. It has no predictions if the file was edited.

        Raises:
            OSError: If the file cannot be read.
            ValueError: If it is not a valid plan, or is of a later version than this tshard reads.
        """
        return Plan.of(read_plan(path))

    def lower(self, model: nn.Module, mesh: DeviceMesh | None = None) -> LoweredModel:
        """Shard the model in place, and return a module that runs it without per-op dispatch.

        Make the optimizer afterwards.

        Args:
            model: A model like the one that was planned.
            mesh: The mesh to run on. By default, the one that the plan was made on, or that the
                model is already sharded on.

        Returns:
            A module that takes the model's arguments, and runs forward and backward by the plan.

        Raises:
            ValueError: If there is no mesh, or the plan does not fit the mesh or the model.

        Example:
            ```python
            lowered = plan.lower(model, mesh)
            optimizer = torch.optim.AdamW(lowered.parameters())
            ```
        """
        return LoweredModel(self, model, mesh)
