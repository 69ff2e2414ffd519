"""One run of one block, and its three places in autograd's graph.

Autograd runs the node that was made last first, so where forward makes a node sets its time in
backward. A token chains the nodes, so that every rank runs all of them, whatever it used.

    forward:   Receive(2)  Show(1)  block 1  Mark(1)  Receive(3)  Show(2)  block 2  Mark(2)
    backward:  Mark(2) takes block 2's weights and asks for block 1's. Show(2) sends block 2's
               gradients off, and Receive(2) hands them to the parameters one block later.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from tshard._torch import autograd, subclass
from tshard._torch.autograd import Context, Function
from tshard.comm.mesh import mesh_in
from tshard.core.redistribution import gradient_for
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels.backend import is_capturing
from tshard.parallel.fsdp import saved_tensors
from tshard.parallel.fsdp.all_gather import Gather, Options, Reduction, shown, write_back
from tshard.parallel.fsdp.param_groups import Block, Slot
from tshard.propagation.spec import Spec

_PROBED_RUNS = 2  # In these, a block's weights are compared with its parameters afterwards.
_OWN_ATTRIBUTES = {*vars(ShardedTensor), *ShardedTensor.__annotations__}


class Schedule(Protocol):
    """What a visit needs from its scheduler."""

    options: Options

    def regather(self, visit: Visit) -> Gather: ...

    def before_backward(self, visit: Visit) -> None: ...

    def reduce(self, visit: Visit, gradients: Sequence[Tensor | None]) -> Reduction: ...


class Visit:
    """Made when the block is expected to run next, which it may never do."""

    def __init__(
        self,
        schedule: Schedule,
        block: Block,
        held: dict[ShardedTensor, list[Slot]],
        device: torch.device,
        known: Gather | None = None,
    ) -> None:
        self.schedule, self.block, self.options = schedule, block, schedule.options
        self.parameters, self._slots = list(held), list(held.values())
        if known is not None and not known.is_of(self.parameters):
            known.shards()
            known = None
        self.gather: Gather | None = known or Gather(self.parameters, self.options)
        self.previous: Visit | None = None  # The one whose backward follows this one's.
        self.weights: list[Tensor] | None = None  # What the slots hold now.
        self.needs_backward = False
        self._trained = [i for i, p in enumerate(self.parameters) if p.requires_grad]
        self._versions = [*map(autograd.version_of, self.parameters)]
        self._hooks: AbstractContextManager[None] | None = None
        self._result: Reduction | list[Tensor | None] = []
        self._zero = torch.empty(0, device=device)  # It keeps each node on the device's thread.
        with torch.enable_grad():
            self._receipt = _Receive.apply(self, *self.trained) if self._trained else None

    @property
    def trained(self) -> list[ShardedTensor]:
        return [self.parameters[i] for i in self._trained]

    def is_of(self, parameters: Sequence[ShardedTensor]) -> bool:
        trained = [i for i, p in enumerate(parameters) if p.requires_grad]
        return (
            self.gather is not None and self.gather.is_of(parameters) and trained == self._trained
        )

    def abandon(self) -> None:
        assert self.gather is not None
        self.gather.shards()  # Its buffers must outlive its collective.
        self.gather = self._receipt = None

    def open(self, token: Tensor, forgets: bool) -> Tensor:
        """Show the block its weights. With `forgets`, backward will gather them again."""
        assert self.gather is not None
        weights, receipt, self._receipt = self._made_from(self.gather), self._receipt, None
        if receipt is not None:  # Forward may turn gradients on by itself.
            with torch.enable_grad():
                token, *tracked = _Show.apply(self, token, receipt, iter(weights))
            for index, weight in zip(self._trained, tracked, strict=True):
                weights[index] = weight
        self._show(weights)
        self._marks = [*map(_mark_of, weights)]
        if forgets and torch.is_grad_enabled() and not autograd.has_saved_tensor_hooks():
            self._hooks = saved_tensors.forgetting(self.gather.shards(), self._saved_weight)
            self._hooks.__enter__()
        return token

    def close(self, forgets: bool) -> None:
        if self._hooks is not None:
            self._hooks.__exit__(None, None, None)
        weights, gather, block = self.hide(), self.gather, self.block
        assert gather is not None
        block.runs += 1
        # `.data` hides a write to a plain tensor, so only a look at the values finds it.
        looks = self.options.shows_plain and (block.runs <= _PROBED_RUNS or block.changes_weights)
        looks = looks and bool(weights) and _has_values(gather.specs[0], self._zero.device)
        for i, weight in enumerate(weights):
            if looks or _mark_of(weight) != self._marks[i]:
                with torch.no_grad():
                    has_changed = write_back(self.parameters[i], gather.specs[i], weight)
                block.changes_weights |= has_changed and looks
        self._hooks, self._marks, self.gather = None, [], None if forgets else gather

    def mark(self, token: Tensor, outputs: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        """The token, and aliases of the outputs whose backward takes it along."""
        tensors: tuple[Tensor, ...] = _Mark.apply(self, token, *outputs)
        return tensors

    def show_in_backward(self, gather: Gather) -> None:
        """A checkpoint inside the block runs part of its forward again."""
        weights = self._made_from(gather)
        for index in self._trained:
            Tensor.requires_grad_(weights[index])
            if autograd.version_of(self.parameters[index]) != self._versions[index]:
                subclass.increment_version([gather.shards()[index]])
        self._show(weights)

    def hide(self) -> list[Tensor]:
        weights, self.weights = self.weights or [], None
        for weight, parameter, slots in zip(weights, self.parameters, self._slots, strict=False):
            for table, name in slots:
                if table.get(name) is weight:
                    table[name] = parameter
        return weights

    def _made_from(self, gather: Gather) -> list[Tensor]:
        pairs = zip(gather.specs, gather.shards(), strict=True)
        return [shown(spec, shard, self.options) for spec, shard in pairs]

    def _show(self, weights: list[Tensor]) -> None:
        self.weights = weights
        for weight, parameter, slots in zip(weights, self.parameters, self._slots, strict=True):
            attributes = vars(parameter)
            for name in attributes.keys() - _OWN_ATTRIBUTES:
                setattr(weight, name, attributes[name])
            for table, name in slots:
                table[name] = weight

    def _saved_weight(self, index: int) -> Tensor:
        if autograd.version_of(self.parameters[index]) != self._versions[index]:
            raise saved_tensors.changed_in_place(f"the parameter {self._slots[index][0].name}")
        return self.schedule.regather(self).shards()[index]

    def send_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        gradients, weights = list(gradients), self.hide()
        for at, index in enumerate(self._trained if weights else ()):
            own, found = gradients[at], weights[index].grad  # From a reentrant checkpoint.
            if found is not None:
                gradients[at] = found if own is None else own + found
        if torch.is_grad_enabled():  # The gradients are differentiated in turn.
            pairs = zip(self.trained, gradients, strict=True)
            self._result = [g if g is None else gradient_for(spec_of(p), g) for p, g in pairs]
        else:
            self._result = self.schedule.reduce(self, gradients)

    def take_gradients(self) -> list[Tensor | None]:
        result, self._result = self._result, []
        return result.gradients() if isinstance(result, Reduction) else result


def _has_values(spec: Spec, device: torch.device) -> bool:
    return not (mesh_in(spec).is_fake or device.type == "meta" or is_capturing(device))


def _mark_of(weight: Tensor) -> object:
    """It changes with each write that can be seen."""
    if isinstance(weight, ShardedTensor):
        return weight._value, weight._value.version
    return autograd.version_of(weight)


class _Receive(Function):
    @staticmethod
    def forward(ctx: Context, visit: Visit, *parameters: Tensor) -> Tensor:
        ctx.visit = visit
        return visit._zero.detach()

    @staticmethod
    def backward(ctx: Context, zero: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.visit.take_gradients()


class _Show(Function):
    @staticmethod
    def forward(
        ctx: Context, visit: Visit, token: Tensor, receipt: Tensor, weights: Iterator[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.visit = visit
        ctx.set_materialize_grads(False)
        trained = set(visit._trained)
        return token.detach(), *(w for i, w in enumerate(weights) if i in trained)

    @staticmethod
    def backward(ctx: Context, _: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.visit.send_gradients(gradients)
        return None, ctx.visit._zero, ctx.visit._zero, None


class _Mark(Function):
    @staticmethod
    def forward(ctx: Context, visit: Visit, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.visit = visit
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)  # Unlike views, these allow writes.

    @staticmethod
    def backward(ctx: Context, _: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.visit.schedule.before_backward(ctx.visit)
        return None, ctx.visit._zero, *gradients
