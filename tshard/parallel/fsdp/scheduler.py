"""Gathers each block's weights just ahead of it, and sums its gradients just behind it.

Hooks on the modules drive forward, and the nodes of visits.py drive backward. What comes next is
guessed from the last pass, and a gathered copy is used only if its parameters have not changed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from tshard._torch import autograd
from tshard._torch.subclass import pytree
from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor
from tshard.parallel.fsdp import cpu_offload
from tshard.parallel.fsdp.adopt_params import make_resident
from tshard.parallel.fsdp.all_gather import Gather, Options, Reduction, gathered_spec
from tshard.parallel.fsdp.group_call import Visit
from tshard.parallel.fsdp.order_check import Order, Usage
from tshard.parallel.fsdp.param_groups import Block, Slot

_MOST_IN_FLIGHT = 2  # Reductions.


class Scheduler:
    """A pass is one outermost call of any of the model's blocks or frames."""

    def __init__(self, blocks: dict[nn.Module, Block], mesh: Mesh, options: Options) -> None:
        self.blocks, self.mesh, self.options = blocks, mesh, options
        self.may_hold_gradients = False
        self._stack = [block for block in blocks.values() if not block.is_frame]
        parameters = [p for block in blocks.values() for p in self._held_by(block)]
        self.device = mesh.device
        self.gathers = options.offload or any(
            mesh.shape[axis] > 1 and axis in options.gathered_axes
            for parameter in parameters
            for axis in parameter._value.spec.shard_axes
        )
        self.needs_every_rank = self.gathers and mesh.count(mesh.local_axes) > 1
        self._order, self._usage = Order(), Usage()
        self._next: dict[Block, Block | None] = dict(pairwise(self._stack))
        for frame in (block for block in blocks.values() if block.is_frame):
            below = set(frame.module.modules())
            self._next[frame] = next((b for b in self._stack if b.module in below), None)
        self._visits: dict[Block, Visit] = {}  # Those whose weights are shown, in either direction.

        # Of the forward pass.
        self._calls: list[tuple[nn.Module, Visit | None]] = []
        self._token = torch.empty(0)
        self._ahead: Visit | None = None
        self._entered: list[Block] = []
        self._kept_open: list[Visit] = []
        self._last_marked: Visit | None = None

        # Of backward.
        self._backward_passes: list[int] = []  # A reentrant checkpoint nests them.
        self._regathered: dict[Block, Gather] = {}
        self._reductions: deque[Reduction] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._calls and autograd.backward_pass_id() < 0

    @property
    def _copies_to_host(self) -> bool:
        return self.options.offload and self.device.type == "cuda"

    def has_blocks(self, blocks: dict[nn.Module, Block]) -> bool:
        def outline(of: dict[nn.Module, Block]) -> object:
            return [(m, [[(id(t), n) for t, n in s] for s in b.slots]) for m, b in of.items()]

        return outline(blocks) == outline(self.blocks)

    def enter(self, module: nn.Module, has_tracked_inputs: bool) -> None:
        block = self.blocks[module]
        if not self._calls:
            self._begin_pass(module)
        self._calls.append((module, None))
        is_shown = (
            any(b.is_frame for b in self._visits) if block.is_frame else block in self._visits
        )
        if is_shown:
            return
        is_forward, records = autograd.backward_pass_id() < 0, torch.is_grad_enabled()
        if self.needs_every_rank and is_forward:
            self._order.note(block.name, self.mesh)
        if self._catches_up and not block.is_frame:
            self._open_skipped(self._stack[: self._stack.index(block)])
            self._kept_open.append(self._open(block))
            return
        if has_tracked_inputs and records and not self._token.requires_grad:
            self._token.requires_grad_()
        visit = self._open(block)
        visit.needs_backward |= has_tracked_inputs and records
        self._calls[-1] = module, visit

    def exit(self, module: nn.Module, output: object) -> object:
        if not self._calls or self._calls[-1][0] is not module:
            return output
        _, visit = self._calls.pop()
        if visit is not None and self._calls:
            self._close(visit)
        return output if self._calls else self._end_pass(visit, output)

    # Forward.

    @property
    def _catches_up(self) -> bool:
        """With nothing to gather, ranks may skip blocks: all are opened in one fixed order."""
        is_forward = torch.is_grad_enabled() and autograd.backward_pass_id() < 0
        return bool(self.mesh.local_axes) and not self.gathers and is_forward

    def _begin_pass(self, module: nn.Module) -> None:
        if autograd.backward_pass_id() < 0:
            self._clear_backward()  # The last one may have raised.
            self._order.begin()
        first = next(module.parameters())
        self.device = (
            self.mesh.device if self.options.offload and not first.is_meta else first.device
        )
        self._token = torch.empty(0, device=self.device)

    def _held_by(self, block: Block) -> dict[ShardedTensor, list[Slot]]:
        held, options = {}, self.options
        for slots in block.slots:
            parameter = slots[0].table.get(slots[0].name)
            if type(parameter) is ShardedTensor and make_resident(parameter, self.mesh, options):
                own = parameter._value.spec
                seen = gathered_spec(parameter, options)
                is_ready = seen.placements == own.placements and seen.dtype is own.dtype
                if options.local_axes or options.offload or not is_ready:
                    held[parameter] = slots
        return held

    def _open(self, block: Block) -> Visit:
        held, visit = self._held_by(block), self._ahead
        if visit is None or visit.block is not block or not visit.is_of(list(held)):
            self._drop_guess()
            visit = Visit(self, block, held, self.device, self._regathered.pop(block, None))
        self._ahead = None
        self._guess_what_follows(block)
        forgets = self._forgets(block)
        token = visit.open(self._token, forgets)
        self._visits[block] = visit
        if torch.is_grad_enabled():
            self._token, visit.needs_backward = token, bool(visit.trained)
        return visit

    def _forgets(self, block: Block) -> bool:
        """A frame's weights are the first that backward needs."""
        return self.gathers and self.options.reshard_after_forward and not block.is_frame

    def _guess_what_follows(self, block: Block) -> None:
        if autograd.backward_pass_id() >= 0:  # A reentrant checkpoint runs it again.
            self._join_backward()
            index = self._stack.index(block) if block in self._stack else 0
            if index and self.gathers:
                earlier = self._stack[index - 1]
                self._prefetch(earlier, list(self._held_by(earlier)))
            return
        if self._entered:
            self._next[self._entered[-1]] = block
        self._entered.append(block)
        following = self._next.get(block)
        is_alone = len(self._calls) == 1 and not block.is_frame
        if following is not None and following is not block and not is_alone:
            held = self._held_by(following)
            self._ahead = Visit(self, following, held, self.device)

    def _drop_guess(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            ahead.abandon()

    def _open_skipped(self, blocks: Sequence[Block]) -> None:
        entered = set(self._entered)
        self._kept_open += [self._open(block) for block in blocks if block not in entered]

    def _close(self, visit: Visit) -> None:
        visit.close(self._forgets(visit.block))
        del self._visits[visit.block]
        if visit.needs_backward and torch.is_grad_enabled():
            visit.previous, self._last_marked = self._last_marked, visit
            (self._token,) = visit.mark(self._token)

    def _end_pass(self, outermost: Visit | None, output: object) -> object:
        is_forward = autograd.backward_pass_id() < 0
        try:
            if self._catches_up and output is not None and outermost and outermost.block.is_frame:
                self._calls.append((outermost.block.module, None))
                below = set(outermost.block.module.modules())
                self._open_skipped([block for block in self._stack if block.module in below])
            for visit in self._kept_open:
                self._close(visit)
            last = outermost or next(reversed(self._kept_open), None)
            if outermost is not None:
                outermost.close(self._forgets(outermost.block))
                del self._visits[outermost.block]
                outermost.previous = self._last_marked
            if len(self._entered) > 1:
                self._next[self._entered[-1]] = None
            self._drop_guess()
            if self.needs_every_rank and is_forward and output is not None:
                self._order.end(self.mesh, self.device)
            if self._copies_to_host and is_forward:
                cpu_offload.copier_of(self.device).end_pass()
                autograd.keep_backward_on_this_thread()  # Hooks of host leaves may communicate.
            if last is not None and self._token.requires_grad and torch.is_grad_enabled():
                return _tied(last, self._token, output)
            return output
        finally:
            self._calls, self._entered, self._kept_open = [], [], []
            self._token, self._last_marked = torch.empty(0), None

    # Backward.

    def before_backward(self, visit: Visit) -> None:
        gather = self.regather(visit)
        previous = visit.previous
        while previous is not None and previous.gather is not None:
            previous = previous.previous if self.gathers and previous.block.is_frame else None
        if previous is not None:
            self._prefetch(previous.block, previous.parameters)
        if self.gathers:  # A frozen block has no other end.
            for other in [v for v in self._visits.values() if not v.block.is_frame]:
                self._hide(other)
        elif visit.block in self._visits:
            self._hide(self._visits[visit.block])
        visit.show_in_backward(gather)
        self._visits[visit.block] = visit

    def regather(self, visit: Visit) -> Gather:
        if visit.gather is not None:
            self._join_backward()
            return visit.gather
        gather = self._regathered.get(visit.block)
        if gather is None or not gather.is_of(visit.parameters):
            gather = self._prefetch(visit.block, visit.parameters)
        return gather

    def _prefetch(self, block: Block, parameters: list[ShardedTensor]) -> Gather:
        self._join_backward()
        known = self._regathered.get(block)
        if known is not None and known.is_of(parameters):
            return known
        self._release(block)
        while len(self._regathered) > 1:
            self._release(next(iter(self._regathered)))
        gather = self._regathered[block] = Gather(parameters, self.options)
        return gather

    def _release(self, block: Block) -> None:
        if (gather := self._regathered.pop(block, None)) is not None:
            gather.shards()  # Its buffers must outlive its collective.

    def _hide(self, visit: Visit) -> None:
        visit.hide()
        if self._visits.get(visit.block) is visit:
            del self._visits[visit.block]

    def reduce(self, visit: Visit, gradients: Sequence[Tensor | None]) -> Reduction:
        self._join_backward()
        self._hide(visit)
        if visit.previous is None or visit.previous.block is not visit.block:
            self._release(visit.block)
        visit.gather = None
        while len(self._reductions) >= _MOST_IN_FLIGHT:
            self._reductions.popleft().wait()
        if self.mesh.local_axes:
            self._usage.note(visit.trained, gradients)
        self._reductions.append(
            Reduction(visit.trained, gradients, self.options, self.may_hold_gradients)
        )
        return self._reductions[-1]

    def _join_backward(self) -> None:
        this_pass = autograd.backward_pass_id()
        if this_pass >= 0 and this_pass not in self._backward_passes:
            self._backward_passes.append(this_pass)
            autograd.after_backward(lambda: self._end_backward(this_pass))

    def _end_backward(self, this_pass: int) -> None:
        self._backward_passes.remove(this_pass)
        if not self._backward_passes:
            self._clear_backward()
            if not self.may_hold_gradients:
                self._usage.drop_unused(self.mesh, self.device)

    def _clear_backward(self) -> None:
        for visit in list(self._visits.values()):
            self._hide(visit)
        for block in list(self._regathered):
            self._release(block)
        while self._reductions:
            self._reductions.popleft().wait()
        self._backward_passes.clear()
        if self._copies_to_host:
            cpu_offload.copier_of(self.device).end_pass()


def _tied(visit: Visit, token: Tensor, output: object) -> object:
    """The output, such that backward from any part of it runs every block's nodes."""
    if is_dataclass(output) and not isinstance(output, (dict, type)):
        names = [field.name for field in fields(output)]
        parts = _tied(visit, token, [getattr(output, name) for name in names])
        assert isinstance(parts, list)
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(output, name, part)
        return output
    items, structure = pytree.tree_flatten(output)
    floats = [item for item in items if isinstance(item, Tensor) and item.is_floating_point()]
    tracked = {id(t): t for t in [t for t in floats if t.requires_grad] or floats}
    if not tracked:
        return output
    aliases = dict(zip(tracked, visit.mark(token, [*tracked.values()])[1:], strict=True))
    return pytree.tree_unflatten([aliases.get(id(item), item) for item in items], structure)
