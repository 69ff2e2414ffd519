"""The order in which groups run: predicted for prefetching, and checked between ranks.

Ranks with their own batches may take other branches, but an all-gather needs all of them at the
same group. So all ranks predict the next pass from the passes that they have agreed on.

- A rank that follows the prediction sends without asking. Its pass ends with one all-gather of a
  flag, which says whether any rank departed.
- A rank that departs meets the others before it sends. If all depart alike, the pass goes on.
- If others are following, they are waiting in its all-gathers. It runs the rest of those, and sets
  its flag, so that every rank raises and no collective is left half done.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tshard._torch import subclass
from tshard.comm.agreement import gather_objects, require_same
from tshard.comm.collectives import Channel
from tshard.comm.meetings import RanksDisagree, WentElsewhere, meet, where
from tshard.comm.mesh import Mesh
from tshard.kernels.backend import is_capturing
from tshard.parallel.fsdp.param_groups import ParamGroup

logger = logging.getLogger("tshard")

_CAUSE = "checking that all ranks run the same blocks"
_RULE = "with local_batch and fully_shard, every rank must run the same blocks in the same order"
_FIX = (
    "make the same calls on every rank, and pass shard_module `blocks` that all ranks run, with "
    "the branches inside them"
)
_CONTEXT = 8  # Passes. Enough to tell apart the several forward and backward passes of a step.
_MOST_CONTEXTS = 4096


class Step(NamedTuple):
    """One thing that a pass does. Only a group's forward has a `group`."""

    name: str
    group: ParamGroup | None = None


END, BACKWARD = Step("the end of forward"), Step("backward")


class _Numbers:
    """Tells a mesh's models apart, alike on all ranks."""

    def __init__(self) -> None:
        self.next = itertools.count().__next__


class CallOrder:
    """One model's passes. Without `is_checked` it only predicts.

    Experts exchange tokens inside a block, which no departing rank could stand in for. A model that
    `has_experts` compares every step instead, at the price of a host sync that it makes anyway.
    """

    def __init__(self, mesh: Mesh, is_checked: bool, has_experts: bool) -> None:
        self._mesh, self._has_experts = mesh, has_experts
        self._is_checked = is_checked and not mesh.is_fake
        self._name = f"{hash(mesh.ranks)}/{mesh.own(_Numbers).next()}"
        self._passes = 0
        self._paths: dict[Step, list[Step]] = {}  # The last pass that began with each step.
        self._recent: tuple[Step, ...] = ()  # The first steps of the latest passes.
        self._successors: dict[tuple[Step, ...], Step] = {}
        self._taken: list[Step] = []  # In this pass.
        self._predicted: list[Step] | None = None  # None once this pass has left it.

    @property
    def is_predicted(self) -> bool:
        return self._predicted is not None

    def next_group(self) -> ParamGroup | None:
        return self._predicted[len(self._taken)].group if self._predicted else None

    def take(self, step: Step, gather: Callable[[Sequence[ParamGroup]], None]) -> None:
        """Call before the step sends anything. `gather` must run these groups' all-gathers."""
        if not self._taken:
            expected = self._successors.get(self._recent) or self._successors.get(self._recent[-1:])
            self._predicted = self._paths.get(expected) if expected else None
        is_on_path = self._predicted is not None and self._predicted[len(self._taken)] == step
        if self._is_checked and not (is_on_path and self._may_follow):
            self._agree_on(step, gather)
        if not is_on_path:
            self._predicted = None if self._taken else self._paths.get(step)
        self._taken.append(step)
        if self._is_checked and self._may_follow:
            self._mesh.world.watchdog.following[self._name] = self._passes

    def end(self, device: torch.device, gather: Callable[[Sequence[ParamGroup]], None]) -> None:
        self.take(END, gather)
        if self._is_checked and self._may_follow:
            self._require_no_departure(device)
        self._learn()

    def take_backward(self, gather: Callable[[Sequence[ParamGroup]], None]) -> None:
        """Backward runs the groups that forward did, so only its start needs a check."""
        self.take(BACKWARD, gather)
        self._learn()

    def abort(self) -> None:
        self._taken, self._predicted = [], None
        self._mesh.world.watchdog.following.pop(self._name, None)

    @property
    def _may_follow(self) -> bool:
        """Whether a departing rank could stand in for all that the predicted pass sends."""
        if self._predicted is None or (self._has_experts and not is_capturing(self._mesh.device)):
            return False
        return all(step.group is not None for step in self._predicted[:-1])

    def _learn(self) -> None:
        first = self._taken[0]
        if len(self._successors) > _MOST_CONTEXTS:
            self._successors.clear()
        self._successors[self._recent] = self._successors[self._recent[-1:]] = first
        self._recent = (*self._recent, first)[-_CONTEXT:]
        self._paths[first], self._passes = self._taken, self._passes + 1
        self._taken, self._predicted = [], None

    def _forget(self) -> None:
        self._successors.clear()
        self._paths.clear()
        self._recent = ()

    def _agree_on(self, step: Step, gather: Callable[[Sequence[ParamGroup]], None]) -> None:
        mesh = self._mesh
        if self._has_experts and self._taken and not is_capturing(mesh.device):
            found = gather_objects(f"reached {step.name}", mesh, _CAUSE, meets_first=False)
            require_same(_RULE, found, mesh, _FIX)
            return
        following = mesh.world.watchdog.following
        following.pop(self._name, None)
        try:
            meet(mesh, mesh.axes, step.name, step.name, _FIX)
        except WentElsewhere as error:
            message = f"{_RULE}: {error}"
            others_follow = any(each.get(self._name) == self._passes for each in error.following)
            if (
                others_follow
                and self._predicted
                and self._may_follow
                and self._predicted[-1] is END
            ):
                logger.error(message)  # First, in case a block waits in a collective of its own.
                following[self._name] = self._passes
                gather([s.group for s in self._predicted[len(self._taken) :] if s.group])
                self._exchange_flags(mesh.device, has_departed=True)
                self._forget()
            raise RanksDisagree(message) from None

    def _exchange_flags(self, device: torch.device, has_departed: bool) -> torch.Tensor:
        own = torch.full((1,), int(has_departed), device=device)
        return Channel(self._mesh, self._mesh.local_axes, _CAUSE, meets_first=False).stack(own)

    def _require_no_departure(self, device: torch.device) -> None:
        all_followed = ~self._exchange_flags(device, has_departed=False).any()
        if all_followed.is_meta:
            return
        if not all_followed.is_cpu:  # The host must not wait for the GPU, so the GPU checks.
            subclass.assert_later(all_followed, f"{_RULE}; {_FIX}")
        elif not all_followed:
            self._forget()
            raise RanksDisagree(f"{_RULE}, and at {where()} they did not. To fix it, {_FIX}")
