"""Gathers each group's weights just ahead of its block, and sums its gradients just behind.

Hooks on the modules drive forward, and the nodes of group_call.py drive backward. What comes next
is predicted from earlier passes, and a gathered copy is used only if its parameters are unchanged.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest

import torch
from torch import Tensor, nn

from tshard._torch import autograd
from tshard._torch.subclass import pytree
from tshard.comm.meetings import meet_unless_predicted
from tshard.comm.mesh import Mesh
from tshard.core.autograd.reducer import GradientReducer
from tshard.core.tensor import ShardedTensor
from tshard.kernels.backend import is_capturing
from tshard.parallel.fsdp import buffers, casting, cpu_offload, outputs, weight_writes
from tshard.parallel.fsdp.adopt_params import adopt
from tshard.parallel.fsdp.all_gather import AllGather, gathered_spec
from tshard.parallel.fsdp.ddp import Bucket, DDPGradients
from tshard.parallel.fsdp.group_call import Gradients, GroupCall
from tshard.parallel.fsdp.kept_gathers import KeptGathers
from tshard.parallel.fsdp.options import Options
from tshard.parallel.fsdp.order_check import CallOrder, Step
from tshard.parallel.fsdp.param_groups import ParamGroup, Slot
from tshard.parallel.fsdp.passes import BackwardPass, ForwardPass, Phase
from tshard.parallel.fsdp.reduce_grads import Reduction, own_gradients
from tshard.parallel.fsdp.sparse_grads import SparseGradients
from tshard.parallel.fsdp.unused_params import UsedParams
from tshard.parallel.wrappers import outermost_wrappers

# In a group's first runs its weights' values are compared too, which finds a kernel's writes.
_PROBED_RUNS = 2


class FSDPScheduler:
    """Runs one model's groups. It is made anew when the model's structure changes."""

    def __init__(
        self, model: nn.Module, groups: dict[nn.Module, ParamGroup], mesh: Mesh, options: Options
    ) -> None:
        self.groups, self.mesh, self.options = groups, mesh, options
        self.device = mesh.device
        self.ddp: DDPGradients | None = None
        self._forward: ForwardPass | None = None
        self._backward: BackwardPass | None = None
        self._unawaited: list[AllGather] = []  # What a failed pass had in flight.
        self._may_hold_gradients = False
        self._kept = KeptGathers(mesh, options)
        self._unsharded_by_hand: dict[ParamGroup, GroupCall] = {}
        self._used = UsedParams()
        self._reducer = mesh.own(GradientReducer)
        self._modules_with_state = buffers.modules_with_state(model)
        self._sparse = SparseGradients(model, mesh)
        self._wrappers = outermost_wrappers(model)
        self.casts_operands = False  # See casting.py.
        for group in groups.values() if options.casts else ():
            self.note_floats(group, group.module.buffers(recurse=not group.is_root_group))

        parameters = [p for group in groups.values() for p in self._held_by(group)]
        sharded_axes = {axis for p in parameters for axis in p._value.spec.shard_axes}
        is_split = any(mesh.shape[a] > 1 and a in sharded_axes for a in options.gathered_axes)
        self.all_gathers_params = is_split or options.offload
        has_local_batches = mesh.count(mesh.local_axes) > 1
        self.needs_every_rank = self.all_gathers_params and has_local_batches
        if has_local_batches and not self.all_gathers_params:
            self.ddp = DDPGradients(mesh, self._buckets, self._after_all_reduces)
        has_experts = any(parameter._settings.expert_axes for parameter in parameters)
        self._order = CallOrder(mesh, self.needs_every_rank, has_experts)

        # Until a pass has shown better, each block is taken to follow the one before it.
        self._blocks = [group for group in groups.values() if not group.is_root_group]
        self._successors = dict(pairwise(self._blocks))
        for root in (group for group in groups.values() if group.is_root_group):
            below = set(root.module.modules())
            if first := next((block for block in self._blocks if block.module in below), None):
                self._successors[root] = first

    @property
    def phase(self) -> Phase:
        if self._forward is not None:
            return Phase.RECOMPUTE if self._forward.is_recompute else Phase.FORWARD
        return Phase.IDLE if self._backward is None else Phase.BACKWARD

    @property
    def may_hold_gradients(self) -> bool:
        """Whether backward leaves gradients unsummed, as under `no_sync`."""
        return self._may_hold_gradients

    @may_hold_gradients.setter
    def may_hold_gradients(self, holds: bool) -> None:
        self._may_hold_gradients = holds
        if self.ddp is not None:
            self.ddp.may_hold_gradients = holds

    def group_of(self, module: nn.Module) -> ParamGroup | None:
        return self.groups.get(self._wrappers.get(module, module))

    def has_groups(self, groups: dict[nn.Module, ParamGroup]) -> bool:
        def outline(of: dict[nn.Module, ParamGroup]) -> object:
            return [
                (module, {frozenset((id(s.table), s.name) for s in each) for each in group.slots})
                for module, group in of.items()
            ]

        return outline(groups) == outline(self.groups)

    def broadcast_buffers(self) -> None:
        if autograd.backward_pass_id() < 0:
            self._reducer.recover()
        if self.options.syncs_buffers and self.mesh.count(self.mesh.local_axes) > 1:
            buffers.broadcast_buffers(self._modules_with_state, self.mesh)

    def _after_all_reduces(self) -> None:
        self._sparse.reduce()
        self.broadcast_buffers()

    def _held_by(
        self, group: ParamGroup, call: GroupCall | None = None
    ) -> dict[ShardedTensor, list[Slot]]:
        """The group's parameters that its module cannot use as they are.

        If a `call` has put its weights in their slots, the parameters are those that it displaced.
        """
        held, options, displaced = {}, self.options, call.displaced() if call else None
        for slots in group.slots:
            table, name, module = slots[0]
            parameter = displaced.get(id(slots), table.get(name)) if displaced else table.get(name)
            # A computed weight, as `functional_call` may be given, is gathered where it is used.
            if type(parameter) is not ShardedTensor or not parameter.is_leaf:
                continue
            if not adopt(parameter, self.mesh):
                continue
            is_away = parameter._value.local.device != self.mesh.device
            if is_away and any(map(cpu_offload.is_offloaded_by_library, (module, group.module))):
                continue  # It is then gathered where it is used.
            if options.local_axes or parameter._settings.offload:
                held[parameter] = slots
                continue
            own, gathered = parameter._value.spec, gathered_spec(parameter, options)
            if gathered.placements != own.placements or gathered.dtype is not own.dtype:
                held[parameter] = slots
        return held

    def _buckets(self) -> list[Bucket]:
        """DDP's fixed order: the blocks from last to first, and then all that the roots hold."""

        def parameters_of(group: ParamGroup) -> list[ShardedTensor]:
            call = self._backward.unsharded.get(group) if self._backward else None
            return [each for each in self._held_by(group, call) if each not in self._sparse.terms]

        roots = [group for group in self.groups.values() if group.is_root_group]
        left_over = dict.fromkeys(p for root in roots for p in parameters_of(root))
        return [*((b, parameters_of(b)) for b in reversed(self._blocks)), (None, [*left_over])]

    def _reshards(self, group: ParamGroup) -> bool:
        """A root group stays gathered, since its weights are the first that backward needs."""
        wanted = self.all_gathers_params and group.unit.reshard_after_forward
        return wanted and not group.is_root_group

    def _keeps(self, group: ParamGroup) -> bool:
        """Whether the gather stays for the next call, since no backward will come to free it."""
        if group.unit.reshard_after_forward or torch.is_grad_enabled():
            return False
        return self.all_gathers_params and not is_capturing(self.device)

    def _groups_of(self, modules: Iterable[nn.Module]) -> list[ParamGroup]:
        return [*filter(None, map(self.group_of, modules))] if self.all_gathers_params else []

    def note_floats(self, group: ParamGroup, tensors: Iterable[Tensor]) -> None:
        """Call with what the group's module is about to compute with."""
        if self.casts_operands or not group.unit.casts_at_weights:
            return
        dtype = group.unit.param_dtype or next(group.module.parameters()).dtype
        self.casts_operands = casting.has_other_floats(tensors, dtype)
        for _, call in self._forward.running if self._forward and self.casts_operands else ():
            casting.start_casting(call.weights if call else ())

    # By hand, between passes. Inside one, a weight that is not gathered is so where it is used.

    def unshard(self, group: ParamGroup, waits: bool) -> None:
        """Give the group's module its weights, until `reshard` or the next pass."""
        if self.phase is not Phase.IDLE or group in self._unsharded_by_hand:
            return
        axes, held = self.options.gathered_axes, self._held_by(group)
        if self.all_gathers_params:
            meet_unless_predicted(self.mesh, axes, self.mesh.group(axes))
        self._kept.start(group, [*held])
        if waits:
            call = GroupCall(self, group, held, self.device, self._kept.take(group, [*held]))
            call.begin_forward(torch.empty(0, device=self.device), reshards=False)
            self._unsharded_by_hand[group] = call

    def reshard(self, group: ParamGroup) -> None:
        self.restore_parameters([group])
        self._kept.drop(lambda other: other is group)

    def restore_parameters(self, groups: Iterable[ParamGroup] | None = None) -> None:
        """Undo `unshard`, by default for all groups. The gathers stay for the next call."""
        for group in [*self._unsharded_by_hand] if groups is None else groups:
            if (call := self._unsharded_by_hand.pop(group, None)) is None:
                continue
            gather, (weights, written) = call.gather, call.end_forward()
            if gather is None or not weights:  # A backward pass has ended it.
                continue
            for index in written:
                new = weight_writes.local_part(weights[index])
                weight_writes.write_back(call.parameters[index], gather.specs[index], new)
            if not written:
                self._kept.keep(group, call.parameters, gather)

    @property
    def _copies_to_host(self) -> bool:
        return self.options.offload and self.device.type == "cuda"

    # Forward.

    @property
    def depth(self) -> int:
        """How many of the model's modules are running."""
        return 0 if self._forward is None else len(self._forward.running)

    def enter(self, module: nn.Module, has_tracked_inputs: bool) -> None:
        forward, group = self._forward or self._begin_forward(module), self.groups[module]
        unsharded = [*forward.unsharded, *(self._backward.unsharded if self._backward else ())]
        if any(g.is_root_group for g in unsharded) if group.is_root_group else group in unsharded:
            forward.running.append((module, None))
            return
        records = torch.is_grad_enabled()
        if not forward.is_recompute:
            if self.ddp is not None:
                self.ddp.note_call(group)
            else:
                name = f"forward of {group.name}" + ("" if records else " without gradients")
                self._order.take(Step(name, group), self._stand_in)
        if has_tracked_inputs and records and not forward.token.requires_grad:
            forward.token.requires_grad_()
        call = self._call_of(forward, group)
        self._prefetch_after(forward, group)
        token = call.begin_forward(forward.token, self._reshards(group))
        forward.running.append((module, call))
        if self.ddp is not None and (group.runs < _PROBED_RUNS or group.writes_weights):
            call.before = [parameter._value.local.clone() for parameter in call.parameters]
        if records:
            forward.token, call.needs_backward = token, bool(call.trained) or has_tracked_inputs

    def exit(self, module: nn.Module, output: object) -> object:
        forward = self._forward
        if forward is None or not forward.running or forward.running[-1][0] is not module:
            return output
        _, call = forward.running.pop()
        if call is not None:
            self._end_call(call)
            call.previous = forward.last_marked
        if not forward.running:
            return self._end_forward(forward, call, output)
        if call is not None and call.needs_backward and torch.is_grad_enabled():
            forward.last_marked = call
            (forward.token,) = call.mark(forward.token)
        return output

    def unwind(self, depth: int) -> None:
        """After an exception: leave all modules that began to run at this depth or below it."""
        forward = self._forward
        if forward is None:
            return
        while len(forward.running) > depth:
            if (call := forward.running.pop()[1]) is not None:
                call.end_forward()
                call.gather = None if self._reshards(call.group) else call.gather
        if not depth:
            self._forward = None
            if forward.prefetched is not None:
                self._unawaited.append(forward.prefetched.abandon())
            if not forward.is_recompute:
                self._order.abort()

    def _begin_forward(self, module: nn.Module) -> ForwardPass:
        is_recompute = autograd.backward_pass_id() >= 0
        if is_recompute:
            self._join_backward()
        else:
            self._reducer.recover()
            self.restore_parameters()
            while self._unawaited:
                self._unawaited.pop().wait()
        first = next(module.parameters())
        self.device = (
            self.mesh.device if self.options.offload and not first.is_meta else first.device
        )
        forward = self._forward = ForwardPass(self.device, is_recompute)
        ddp = self.ddp
        is_trained = ddp and any(parameter.requires_grad for parameter in module.parameters())
        if ddp is not None and is_trained and torch.is_grad_enabled():
            # This rank must join the all-reduces even if it turns out to use no weight at all.
            forward.token.requires_grad_().register_post_accumulate_grad_hook(ddp.join)
        return forward

    def _call_of(self, forward: ForwardPass, group: ParamGroup) -> GroupCall:
        held, call, forward.prefetched = self._held_by(group), forward.prefetched, None
        if call is not None:
            if call.group is group and call.is_of([*held]):
                return call
            call.abandon().wait()
        known = self._backward.gathers.pop(group, None) if self._backward else None
        return GroupCall(self, group, held, self.device, known or self._kept.take(group, [*held]))

    def _prefetch_after(self, forward: ForwardPass, group: ParamGroup) -> None:
        if self.ddp is not None:
            return
        if forward.is_recompute:  # By a reentrant checkpoint. The block before comes next.
            index = self._blocks.index(group) if group in self._blocks else 0
            if index and self.all_gathers_params:
                earlier = self._blocks[index - 1]
                self._join_backward().prefetch(earlier, [*self._held_by(earlier)])
            return
        if self._order.is_predicted:
            following = self._order.next_group()
        else:
            is_called_alone = not forward.running and not group.is_root_group
            following = None if is_called_alone else self._successors.get(group)
        if following is not None and following is not group:
            held = self._held_by(following)
            known = self._kept.take(following, [*held])
            forward.prefetched = GroupCall(self, following, held, self.device, known)
        for asked in self._asked_ahead(group):
            if asked is not following:
                self._kept.start(asked, [*self._held_by(asked)])

    def _asked_ahead(self, group: ParamGroup) -> list[ParamGroup]:
        wanted = group.unit.forward_prefetch
        return [other for other in self._groups_of(wanted) if other is not group] if wanted else []

    def _stand_in(self, groups: Sequence[ParamGroup]) -> None:
        """Run the all-gathers that other ranks are waiting in. The first may be under way."""
        forward = self._forward
        running = {call.group: call for _, call in forward.running if call} if forward else {}
        if forward is not None and (call := forward.prefetched) is not None:
            forward.prefetched = None
            self._kept.keep(call.group, call.parameters, call.abandon())

        def parameters_of(group: ParamGroup) -> list[ShardedTensor]:
            return running[group].parameters if group in running else [*self._held_by(group)]

        for group, following in zip_longest(groups, groups[1:]):  # In the order of `enter`.
            for started in filter(None, [group, following, *self._asked_ahead(group)]):
                self._kept.start(started, parameters_of(started))
            if not self._keeps(group):
                self.reshard(group)

    def _end_call(self, call: GroupCall) -> None:
        group, gather = call.group, call.gather
        assert gather is not None
        weights, written = call.end_forward()
        before, call.before = call.before, None
        call.gather = None if self._reshards(group) else gather
        if self._keeps(group) and not written and self.phase is Phase.FORWARD:
            self._kept.keep(group, call.parameters, gather)
        group.runs += 1
        group.writes_weights |= bool(written)
        is_probed = self.options.shows_plain and (group.runs <= _PROBED_RUNS or group.hides_writes)
        has_values = not (self.mesh.is_fake or self.device.type == "meta")
        is_probed = is_probed and has_values and not is_capturing(self.device)
        if not (written or is_probed):
            return
        if written and self.needs_every_rank and self.phase is Phase.FORWARD:
            self._order.take(Step(f"a write to the weights of {group.name}"), self._stand_in)
        with torch.no_grad():
            for index, parameter in enumerate(call.parameters):
                if index in gather.narrowed:
                    if index in written:
                        raise RuntimeError(
                            f"{group.name} wrote to a weight that is only a narrow copy"
                        )
                    continue
                spec, new = gather.specs[index], weight_writes.local_part(weights[index])
                if index in written:
                    if self.ddp is not None:
                        self.ddp.note_write(parameter, before[index] if before else None)
                    elif self.needs_every_rank:
                        (old,) = AllGather([parameter], self.options).wait()
                        new = weight_writes.merged(spec, new, old)
                    weight_writes.write_back(parameter, spec, new)
                elif is_probed:  # A host sync.
                    group.hides_writes |= bool(weight_writes.write_back(parameter, spec, new))

    def _end_forward(self, forward: ForwardPass, call: GroupCall | None, output: object) -> object:
        if not forward.is_recompute and self.ddp is None:
            self._order.end(self.device, self._stand_in)
        self._forward = None
        if forward.prefetched is not None:
            forward.prefetched.abandon().wait()
        if self._copies_to_host and not forward.is_recompute:
            cpu_offload.copier_of(self.device).end_pass()
            autograd.keep_backward_on_this_thread()  # Hooks of host leaves may communicate.
        if call is not None and forward.token.requires_grad and torch.is_grad_enabled():
            return _tied(call, forward.token, output)
        return output

    # Backward.

    def before_backward(self, call: GroupCall) -> None:
        backward = self._join_backward()
        backward.calls.append(call)
        gather = self.regather(call)
        previous = call.previous
        while previous is not None and previous.gather is not None:  # It has stayed gathered.
            skips = self.all_gathers_params and previous.group.is_root_group
            previous = previous.previous if skips else None
        if previous is not None:
            backward.prefetch(previous.group, previous.parameters)
        for asked in self._groups_of(call.group.unit.backward_prefetch):
            if asked not in backward.unsharded:
                backward.prefetch(asked, [*self._held_by(asked)])
        for other in [*backward.unsharded.values()]:
            is_around = other.group.is_root_group or call.group.module in other.group.nested
            # A frozen block has no gradients to send, and so no other end.
            if (self.all_gathers_params and not is_around) or other.group is call.group:
                backward.swap_out(other)
                other.gather = None if other.group.nested else other.gather
        if call.group.nested:  # The gathers of the blocks inside it would push its own out.
            call.gather = gather
        call.swap_in_for_backward(gather)
        backward.unsharded[call.group] = call

    def regather(self, call: GroupCall) -> AllGather:
        if call.gather is not None:
            return call.gather
        if autograd.backward_pass_id() < 0:  # The user reads a saved tensor.
            return AllGather(call.parameters, self.options)
        return self._join_backward().prefetch(call.group, call.parameters)

    def reduce(self, call: GroupCall, gradients: Sequence[Tensor | None]) -> Gradients:
        backward = self._join_backward()
        backward.swap_out(call)
        if self.all_gathers_params and not call.group.unit.reshard_after_backward:
            self._kept.keep(call.group, call.parameters, self.regather(call))
        if call.previous is None or call.previous.group is not call.group:
            backward.release(call.group)
        call.gather = None
        if self.ddp is not None:  # The parameters' hooks take it from here.
            if self._sparse.terms:
                gradients = self._sparse.take(call.trained, gradients)
            return own_gradients(call.trained, gradients, self.options)
        self._reducer.make_room()
        if self.mesh.count(self.mesh.local_axes) > 1:
            self._used.note(call.trained, gradients)
        holds = self.may_hold_gradients or not call.group.unit.syncs_gradients
        reduction = Reduction(call.trained, gradients, self.options, holds)
        self._reducer.add(reduction.wait)
        return reduction

    def _join_backward(self) -> BackwardPass:
        if self._backward is None:
            if self.phase is Phase.IDLE and self.ddp is None:
                try:
                    self._order.take_backward(self._stand_in)
                finally:
                    self._order.abort()
            asked = [len(group.unit.backward_prefetch) for group in self.groups.values()]
            self._backward = BackwardPass(self.options, 1 + max(asked))
            self._reducer.join(self)
        return self._backward

    def end_backward(self) -> None:
        self.abort_backward()
        self.restore_parameters()  # The optimizer is about to outdate what is gathered.
        self._kept.drop(lambda group: group.unit.reshard_after_backward)
        while self._unawaited:
            self._unawaited.pop().wait()
        if self.ddp is None:
            self._reducer.wait()
        if self._copies_to_host:
            cpu_offload.copier_of(self.device).end_pass()
        if self._used.is_used and not self.may_hold_gradients:
            used, self._used = self._used, UsedParams()
            used.drop_unused(self.mesh, self.device)
            self.broadcast_buffers()

    def abort_backward(self) -> None:
        backward, self._backward = self._backward, None
        if backward is not None:
            self._unawaited += backward.drop()


def _tied(call: GroupCall, token: Tensor, output: object) -> object:
    """The output, such that backward from any part of it runs every group's nodes."""
    tracked: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.requires_grad and tensor.is_floating_point():
            tracked[id(tensor)] = tensor
        return tensor

    outputs.map_tensors(note, output)
    if not tracked:  # This rank has used no weight, but others may have.
        leaves = pytree.tree_leaves(output)
        tracked = {id(t): t for t in leaves if isinstance(t, Tensor) and t.is_floating_point()}
    if not tracked:
        return output
    aliases = dict(zip(tracked, call.mark(token, [*tracked.values()])[1:], strict=True))
    return outputs.map_tensors(lambda tensor: aliases.get(id(tensor), tensor), output)
