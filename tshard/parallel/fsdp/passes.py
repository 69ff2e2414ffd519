"""All that the scheduler knows of one pass. A pass is made whole, and dropped whole."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import nn

from tshard.core.tensor import ShardedTensor
from tshard.parallel.fsdp.all_gather import AllGather
from tshard.parallel.fsdp.group_call import GroupCall
from tshard.parallel.fsdp.options import Options
from tshard.parallel.fsdp.param_groups import ParamGroup


class Phase(Enum):
    IDLE = auto()
    FORWARD = auto()
    BACKWARD = auto()
    RECOMPUTE = auto()  # An activation checkpoint runs a forward pass during backward.


class ForwardPass:
    """One outermost call of any module that has a group."""

    def __init__(self, device: torch.device, is_recompute: bool) -> None:
        self.is_recompute = is_recompute
        # The modules that are running. One has no call if its weights were unsharded already.
        self.running: list[tuple[nn.Module, GroupCall | None]] = []
        self.token = torch.empty(0, device=device)  # See group_call.py.
        self.prefetched: GroupCall | None = None
        self.last_marked: GroupCall | None = None

    @property
    def unsharded(self) -> list[ParamGroup]:
        return [call.group for _, call in self.running if call is not None]


class BackwardPass:
    """One backward pass, with those that reentrant checkpoints nest in it."""

    def __init__(self, options: Options, ahead: int) -> None:
        """At most `ahead` groups are gathered beside the running one."""
        self._options, self._ahead = options, ahead
        self.unsharded: dict[ParamGroup, GroupCall] = {}
        self.gathers: dict[ParamGroup, AllGather] = {}  # Of the running group and the next.
        self.calls: list[GroupCall] = []

    def prefetch(self, group: ParamGroup, parameters: Sequence[ShardedTensor]) -> AllGather:
        """The group's all-gather, which starts now unless it has already."""
        known = self.gathers.get(group)
        if known is not None and known.is_of(parameters):
            return known
        self.release(group)
        while len(self.gathers) > self._ahead:
            self.release(next(iter(self.gathers)))
        gather = self.gathers[group] = AllGather(parameters, self._options)
        return gather

    def release(self, group: ParamGroup) -> None:
        if (gather := self.gathers.pop(group, None)) is not None:
            gather.wait()  # Its buffers must outlive its collective.

    def swap_out(self, call: GroupCall) -> None:
        call.swap_out()
        if self.unsharded.get(call.group) is call:
            del self.unsharded[call.group]

    def drop(self) -> list[AllGather]:
        """Give every module its parameters back. The caller must wait for what is returned."""
        for call in reversed(self.unsharded.values()):
            call.swap_out()
        for call in self.calls:  # A loss that the user keeps would keep their weights.
            call.gather = None
        return [*self.gathers.values()]
