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
    """Maps each parameter's name to its placements. Make one with `make_plan` or `Plan.load`.

    Predictions are for one training step of the lowered model, on the first rank, which holds the
    largest shards. They are None if the plan's file was edited.
    """

    @staticmethod
    def of(record: PlanRecord) -> Plan:
        return Plan(**vars(record))

    def __repr__(self) -> str:
        return tabulate(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_plan(self, path)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, with a picture of each layout."""
        pages.save(path, "tshard plan", plan_page.plan_body(self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        return Plan.of(read_plan(path))

    def lower(self, model: nn.Module, mesh: DeviceMesh | None = None) -> LoweredModel:
        """Shard the model in place, and return a module that runs it without per-op dispatch.

        Make the optimizer afterwards. `mesh` defaults to the one that the plan was made on, or
        that the model is already sharded on.
        """
        return LoweredModel(self, model, mesh)
