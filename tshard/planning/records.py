"""What a plan holds: the layouts that people read and edit, and the solution found for them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from tshard.propagation.graph.prediction import Traffic
from tshard.propagation.placements import Layout
from tshard.propagation.spec import Spec
from tshard.propagation.topology import Topology

COMPLETED = "completed from annotations"


class Entry(NamedTuple):
    """A tensor and its layout."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    placements: Layout

    @classmethod
    def of(cls, spec: Spec) -> Entry:
        return cls(spec.dtype, spec.shape, spec.placements)

    def on(self, mesh: Topology) -> Spec:
        return Spec(mesh, self.shape, self.placements, self.dtype)


def describe_tensor(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts layer 9 before layer 10."""
    return [(len(part) * part.isdigit(), part) for part in re.split(r"(\d+)", name)]


class Solution(NamedTuple):
    """A strategy for every op of one captured graph, and what a training step will then cost."""

    status: str
    step_time: float
    peak_memory: int
    collectives: tuple[Traffic, ...]
    notes: tuple[str, ...]
    graph: str  # Its fingerprint.
    strategies: str


@dataclass(frozen=True, repr=False)
class PlanRecord(Mapping[str, Layout]):
    """A `Plan` without the methods that need the rest of this package."""

    mesh_shape: tuple[int, ...]
    parameters: Mapping[str, Entry]
    inputs: Mapping[str, Entry]
    outputs: Mapping[str, Entry]  # Only those that were fixed.
    submodule_inputs: Mapping[str, Layout]  # What keeps an eager model to the plan.
    memory_budget: int | None
    optimizer_states: int
    solution: Solution | None
    device_mesh: DeviceMesh | None = field(default=None, compare=False)

    def __getitem__(self, name: str) -> Layout:
        return self.parameters[name].placements

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"device_mesh": None}  # It is of no use outside its ranks.

    @property
    def status(self) -> str:
        """How the plan was found, and whether a time limit cut the search short."""
        return self.solution.status if self.solution else "edited"

    @property
    def step_time(self) -> float | None:
        """The predicted seconds for forward and backward, if nothing overlaps."""
        return self.solution.step_time if self.solution else None

    @property
    def peak_memory(self) -> int | None:
        """The predicted most bytes that the first rank holds during a step."""
        return self.solution.peak_memory if self.solution else None

    @property
    def collectives(self) -> tuple[Traffic, ...] | None:
        """The collectives of one step."""
        return self.solution.collectives if self.solution else None

    @property
    def bytes_sent(self) -> int | None:
        """What the first rank sends to others in one step."""
        return sum(each.bytes_sent for each in self.solution.collectives) if self.solution else None

    @property
    def notes(self) -> tuple[str, ...]:
        """The ops that fall back to replicated tensors, and why."""
        return self.solution.notes if self.solution else ()
