"""One call of one parameter group, and its three places in autograd's graph.

Autograd runs the node that was made last first, so where forward makes a node sets its time in
backward. A token chains the nodes, so that every rank runs all of them, whatever it used.

    forward:   Receive(2)  Unshard(1)  block 1  Mark(1)  Receive(3)  Unshard(2)  block 2  Mark(2)
    backward:  Mark(2) takes group 2's weights and asks for group 1's. Unshard(2) sends group 2's
               gradients off, and Receive(2) hands them to the parameters one block later.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from typing import Protocol

import torch
from torch import Tensor

from tshard._torch import autograd, subclass
from tshard._torch.autograd import Context, Function
from tshard.comm.mesh import Mesh
from tshard.core.redistribution import gradient_for
from tshard.core.tensor import ShardedTensor, spec_of, users_attributes
from tshard.parallel.fsdp import casting, saved_tensors
from tshard.parallel.fsdp.all_gather import AllGather, as_weight
from tshard.parallel.fsdp.options import Options
from tshard.parallel.fsdp.param_groups import ParamGroup, Slot
from tshard.parallel.fsdp.reduce_grads import Reduction
from tshard.parallel.fsdp.weight_writes import WriteWatch

Gradients = Reduction | list[Tensor | None]


class CallState(Enum):
    PREFETCHED = auto()  # The all-gather has started. The module may never run.
    UNSHARDED = auto()  # The module's slots hold gathered weights, in forward or in backward.
    RESHARDED = auto()  # They hold the parameters again.
    REDUCING = auto()  # The gradients are on their way.


# With `retain_graph`, or after a failed backward, a call goes through backward's states again.
_NEXT_STATES = {
    CallState.PREFETCHED: {CallState.UNSHARDED},
    CallState.UNSHARDED: {CallState.RESHARDED},
    CallState.RESHARDED: {CallState.UNSHARDED, CallState.REDUCING},
    CallState.REDUCING: {CallState.RESHARDED, CallState.UNSHARDED, CallState.REDUCING},
}


class Schedule(Protocol):
    """What a call needs from its scheduler, in backward."""

    mesh: Mesh
    options: Options
    casts_operands: bool

    def regather(self, call: GroupCall) -> AllGather: ...

    def before_backward(self, call: GroupCall) -> None: ...

    def reduce(self, call: GroupCall, gradients: Sequence[Tensor | None]) -> Gradients: ...


class GroupCall:
    """Made when the group is expected to run next, which starts its all-gather."""

    def __init__(
        self,
        schedule: Schedule,
        group: ParamGroup,
        held: dict[ShardedTensor, list[Slot]],
        device: torch.device,
        known: AllGather | None = None,
    ) -> None:
        self.schedule, self.group, self.options = schedule, group, schedule.options
        self.parameters, self._slots = list(held), list(held.values())
        if known is not None and not known.is_of(self.parameters):
            known.wait()
            known = None
        self.state = CallState.PREFETCHED
        self.gather: AllGather | None = known or AllGather(self.parameters, self.options)
        self.previous: GroupCall | None = None  # The one whose backward follows this one's.
        self.needs_backward = False
        self.weights: list[Tensor] = []  # What the slots hold while it is unsharded.
        self._regathered: list[Tensor] = []  # Their shards, in backward.
        self.before: list[Tensor] | None = None  # Their values at the start, if a write is likely.
        self._displaced: list[Tensor | None] = []  # What the slots held until then.
        self._trained = [i for i, p in enumerate(self.parameters) if p.requires_grad]
        self._versions = [*map(autograd.version_of, self.parameters)]
        self._during_forward = ExitStack()
        self._gradients: Gradients = []
        self._zero = torch.empty(0, device=device)  # It keeps each node on the device's thread.
        with torch.enable_grad():
            self._receipt = _Receive.apply(self, *self.trained) if self._trained else None

    @property
    def trained(self) -> list[ShardedTensor]:
        return [self.parameters[i] for i in self._trained]

    def is_of(self, parameters: Sequence[ShardedTensor]) -> bool:
        """Whether a prefetched call still fits: nothing has been written, frozen or thawed."""
        trained = [i for i, p in enumerate(parameters) if p.requires_grad]
        return (
            self.gather is not None and self.gather.is_of(parameters) and trained == self._trained
        )

    def displaced(self) -> dict[int, Tensor | None]:
        """While it is unsharded: what its weights stand in for, by the id of their slots."""
        return dict(zip(map(id, self._slots), self._displaced, strict=False))

    def abandon(self) -> AllGather:
        """The caller must wait for the result, whose buffers must outlive its collective."""
        gather, self.gather, self._receipt = self.gather, None, None
        assert gather is not None
        return gather

    # Forward.

    def begin_forward(self, token: Tensor, reshards: bool) -> Tensor:
        """Give the module its weights. If it `reshards`, backward will gather them again."""
        assert self.gather is not None
        weights, receipt, self._receipt = self._weights_from(self.gather), self._receipt, None
        if receipt is not None:  # Forward may turn gradients on by itself.
            with torch.enable_grad():
                token, *tracked = _Unshard.apply(self, token, receipt, iter(weights))
            for index, weight in zip(self._trained, tracked, strict=True):
                weights[index] = weight
        self._writes = WriteWatch(weights)
        self._swap_in(weights)
        self._during_forward.callback(self._writes.close)
        if reshards and torch.is_grad_enabled():
            hooks = saved_tensors.without_weights(self.gather.wait(), self._saved_weight)
            self._during_forward.enter_context(hooks)
        return token

    def end_forward(self) -> tuple[list[Tensor], list[int]]:
        """Give the module its parameters back. Returns the weights, and those that it wrote."""
        self._during_forward.close()
        written = self._writes.written()
        del self._writes
        return self.swap_out(), written

    def mark(self, token: Tensor, outputs: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        """The token, and aliases of the outputs whose backward takes it along."""
        tensors: tuple[Tensor, ...] = _Mark.apply(self, token, *outputs)
        return tensors

    # Backward.

    def swap_in_for_backward(self, gather: AllGather) -> None:
        """An activation checkpoint inside the block runs part of its forward again."""
        weights = self._weights_from(gather)
        for index in self._trained:
            Tensor.requires_grad_(weights[index])
            if self._has_changed(index):  # Then autograd raises for a saved weight, as it should.
                subclass.increment_version([gather.wait()[index]])
        self._swap_in(weights)
        self._regathered = gather.wait()

    def send_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        gradients, weights = list(gradients), self.swap_out()
        for at, index in enumerate(self._trained if weights else ()):
            own, weight = gradients[at], weights[index]
            found = weight.grad if weight.is_leaf else None  # From a reentrant checkpoint.
            if found is not None:
                gradients[at] = found if own is None else own + found
        self._become(CallState.REDUCING)
        if factor := self.group.unit.divide_factor:  # The reduction is a mean.
            scale = self.schedule.mesh.count(self.options.local_axes) / factor
            gradients = [None if gradient is None else gradient * scale for gradient in gradients]
        if torch.is_grad_enabled():  # The gradients are differentiated in turn.
            pairs = zip(self.trained, gradients, strict=True)
            self._gradients = [g if g is None else gradient_for(spec_of(p), g) for p, g in pairs]
        else:
            self._gradients = self.schedule.reduce(self, gradients)

    def take_gradients(self) -> list[Tensor | None]:
        found, self._gradients = self._gradients, []
        if self.state is CallState.REDUCING:
            self._become(CallState.RESHARDED)
        return found.gradients() if isinstance(found, Reduction) else found

    # Both.

    def swap_out(self) -> list[Tensor]:
        """Returns the weights that the slots held, if they did."""
        if self.state is not CallState.UNSHARDED:
            return []
        self._become(CallState.RESHARDED)
        weights, self.weights, self._regathered = self.weights, [], []
        if self.schedule.casts_operands:
            casting.stop_casting(weights)
        for weight, displaced, slots in zip(weights, self._displaced, self._slots, strict=True):
            for slot in slots:
                slot.restore(weight, displaced)
        self._displaced = []
        return weights

    def _swap_in(self, weights: list[Tensor]) -> None:
        self._become(CallState.UNSHARDED)
        self.weights = weights
        if self.schedule.casts_operands:
            casting.start_casting(weights)
        self._displaced = [slots[0].table.get(slots[0].name) for slots in self._slots]
        for weight, parameter, slots in zip(weights, self.parameters, self._slots, strict=True):
            for name, item in users_attributes(parameter).items():
                setattr(weight, name, item)
            for slot in slots:
                slot.table[slot.name] = weight

    def _become(self, state: CallState) -> None:
        assert state in _NEXT_STATES[self.state], f"{self.group.name}: {self.state} to {state}"
        self.state = state

    def _weights_from(self, gather: AllGather) -> list[Tensor]:
        pairs = zip(gather.specs, gather.wait(), strict=True)
        weights = [as_weight(spec, shard, self.options) for spec, shard in pairs]
        for index, narrowed in gather.narrowed.items():
            weights[index] = narrowed.weight(weights[index])
        return weights

    def _has_changed(self, index: int) -> bool:
        return autograd.version_of(self.parameters[index]) != self._versions[index]

    def _saved_weight(self, index: int) -> Tensor:
        if self._has_changed(index):
            raise saved_tensors.changed_in_place(f"the parameter {self._slots[index][0].name}")
        return (self._regathered or self.schedule.regather(self).wait())[index]


class _Receive(Function):
    """The parameters' own node. Its backward waits for their reduced gradients."""

    @staticmethod
    def forward(ctx: Context, call: GroupCall, *parameters: Tensor) -> Tensor:
        ctx.call = call
        return call._zero.detach()

    @staticmethod
    def backward(ctx: Context, zero: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.take_gradients()


class _Unshard(Function):
    """The gathered weights' node. Its backward starts the reduction of their gradients."""

    @staticmethod
    def forward(
        ctx: Context, call: GroupCall, token: Tensor, receipt: Tensor, weights: Iterator[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        trained = set(call._trained)
        return token.detach(), *(w for i, w in enumerate(weights) if i in trained)

    @staticmethod
    def backward(ctx: Context, _: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.send_gradients(gradients)
        return None, ctx.call._zero, ctx.call._zero, None


class _Mark(Function):
    """The node after the block. Its backward unshards the group again."""

    @staticmethod
    def forward(ctx: Context, call: GroupCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)  # Unlike views, these allow writes.

    @staticmethod
    def backward(ctx: Context, _: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.schedule.before_backward(ctx.call)
        return None, ctx.call._zero, *gradients
