"""DDP: averaging the gradients of replicated weights, whichever of them each rank has used.

Forward sends nothing, so ranks may call any part of the model, any number of times. In backward
each rank's gradient is stored as its term of a pending mean. Groups are then all-reduced in one
fixed order, last block first, as soon as they are complete. Whatever is left goes at the end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from tshard._torch import autograd, subclass
from tshard.comm.meetings import RanksDisagree
from tshard.comm.mesh import Lane, Mesh
from tshard.core.autograd.reducer import GradientReducer
from tshard.core.redistribution import on_mesh, redistribute, terms_of
from tshard.core.tensor import ShardedTensor, spec_of, value_of, wrap
from tshard.core.value import Value
from tshard.parallel.fsdp import reduce_grads, weight_writes
from tshard.parallel.fsdp.param_groups import ParamGroup
from tshard.parallel.fsdp.unused_params import count_ranks
from tshard.propagation.spec import Spec, packed
from tshard.transfer.eager import Flight, fit, transfer_of

Bucket = tuple[ParamGroup | None, list[ShardedTensor]]  # The root's parameters have no one group.


class _Round:
    """The state of one backward pass that adds to the parameters' gradients."""

    def __init__(self, buckets: list[Bucket]) -> None:
        self.buckets = buckets  # Those not yet sent, in order.
        self.parameters = [parameter for _, bucket in buckets for parameter in bucket]
        self.settled: set[ShardedTensor] = set()  # Nothing more will come for these.
        self.expected: set[ShardedTensor] = set()  # These are known to be in the graph.
        self.used: set[ShardedTensor] = set()
        self.filled: dict[ShardedTensor, Value] = {}  # The zeros sent for those that were not.


class DDPGradients:
    """One model's `GradientCollector`, and a participant of its mesh's reducer."""

    def __init__(
        self,
        mesh: Mesh,
        buckets: Callable[[], list[Bucket]],
        at_end: Callable[[], None],
    ) -> None:
        self.may_hold_gradients = False
        self._mesh, self._buckets, self._at_end = mesh, buckets, at_end
        self._reducer = mesh.own(GradientReducer)
        self._round: _Round | None = None
        self._last_pass = -1, False  # Its id, and whether it stores gradients.
        # Since gradients were last summed:
        self._calls: Counter[ParamGroup] = Counter()
        self._recomputed: set[ParamGroup] = set()  # By a reentrant checkpoint, outside the graph.
        self._reopened: set[Value] = set()  # Earlier means, which have become terms again.
        self._written: dict[ShardedTensor, Tensor | None] = {}  # With the values from before.

    # Forward.

    def note_call(self, group: ParamGroup) -> None:
        if autograd.is_inside_function():
            self._recomputed.add(group)
        elif not torch.is_grad_enabled():
            return
        self._calls[group] += 1

    def note_write(self, parameter: ShardedTensor, before: Tensor | None) -> None:
        self._written.setdefault(parameter, before)

    # Backward.

    def before_accumulating(self, leaf: ShardedTensor, gradient: Tensor | None) -> Tensor | None:
        if self._last_pass[0] != autograd.backward_pass_id():
            self._last_pass = autograd.backward_pass_id(), autograd.will_accumulate(leaf)
        is_stored = self._last_pass[1] and not torch.is_grad_enabled()
        if gradient is None:
            if is_stored:
                self._note_settled(self.begin(), leaf)
            return None
        term, own = on_mesh(gradient, self._mesh), leaf._value.spec
        if not is_stored:  # `autograd.grad` returns it, or it will be differentiated in turn.
            return redistribute(term, None, own.placements)
        self.begin().used.add(leaf)
        # A copy, since autograd may have handed the same memory to another tensor too.
        return wrap(self._own_term(term, own))

    def after_accumulating(self, leaf: ShardedTensor) -> None:
        if self._round is not None:
            self._note_settled(self._round, leaf)

    def join(self, token: Tensor) -> None:
        """A hook on a forward pass's token."""
        if not torch.is_grad_enabled():
            self.begin()

    def begin(self) -> _Round:
        if self._round is None:
            trained = [(g, [p for p in bucket if p.requires_grad]) for g, bucket in self._buckets()]
            self._round = _Round([(group, bucket) for group, bucket in trained if bucket])
            self._reducer.join(self)
            for parameter in self._round.parameters:
                if parameter.grad is not None:
                    self._reopen(parameter)
        return self._round

    def end_backward(self) -> None:
        current = self._round
        assert current is not None
        if not self.may_hold_gradients:
            while current.buckets:
                self._send(current, current.buckets.pop(0)[1])
            self._reducer.wait()
            self._settle_differences(current)
            self._at_end()
            self._reopened.clear()
        self._end_round()

    def abort_backward(self) -> None:
        """Ranks on other paths may have sent more buckets, so the rest are still owed to them."""
        if self._round is not None and not self.may_hold_gradients:
            for _, bucket in self._round.buckets:
                self._reducer.owed.append(partial(self._send_zeros, bucket))
        self._end_round()

    def _end_round(self) -> None:
        self._round = None
        self._calls.clear()
        self._recomputed.clear()

    def _own_term(self, term: ShardedTensor, own: Spec) -> Value:
        spec = terms_of(packed(own.replace(dtype=term.dtype, is_parameter=False)))
        local = value_of(redistribute(term, None, spec.placements)).local
        return Value(spec, fit(local.clone(), spec))

    def _reopen(self, parameter: ShardedTensor) -> None:
        """An earlier mean is the same on all ranks, so it is also its own mean. Nothing is sent."""
        gradient, own = parameter.grad, parameter._value.spec
        assert gradient is not None
        if isinstance(gradient, ShardedTensor) and gradient._value.spec.mesh is self._mesh:
            value = value_of(gradient)
            if value.spec.placements == terms_of(own).placements:  # It was held by `no_sync`.
                return
            if value.root is None and value.spec.placements == own.placements:
                value.hold(terms_of(value.spec), value.local)
                self._reopened.add(value)
                return
        subclass.set_gradient(parameter, wrap(self._own_term(on_mesh(gradient, self._mesh), own)))

    def _note_settled(self, current: _Round, leaf: ShardedTensor) -> None:
        current.settled.add(leaf)
        if self.may_hold_gradients or not self._is_first_in_line():
            return
        while current.buckets and self._is_complete(current, leaf, *current.buckets[0]):
            self._send(current, current.buckets.pop(0)[1])

    def _is_first_in_line(self) -> bool:
        """Two models in one backward must not interleave their all-reduces differently by rank."""
        for other in self._reducer.participants:
            if isinstance(other, DDPGradients) and other._round and other._round.buckets:
                return other is self
        return False

    def _is_complete(
        self,
        current: _Round,
        latest: ShardedTensor,
        group: ParamGroup | None,
        bucket: list[ShardedTensor],
    ) -> bool:
        if group is None or (group in self._recomputed and self._calls[group] > 1):
            return False  # Gradients may come from several nested passes.
        missing = [parameter for parameter in bucket if parameter not in current.settled]
        if not missing:
            return True
        # Another group's gradient has come first, so this rank may have skipped this one.
        # Only the outermost pass knows: a nested one sees just its own small graph.
        is_outermost = self._reducer.pass_id == autograd.backward_pass_id()
        may_ask = is_outermost and group not in self._recomputed
        if not may_ask or missing[0] in current.expected or any(latest is p for p in bucket):
            return False
        current.expected.update(filter(autograd.will_accumulate, missing))
        return not current.expected.intersection(missing)

    def _send(self, current: _Round, bucket: Sequence[ShardedTensor]) -> None:
        terms = {p: term for p in bucket if (term := self._term_of(current, p)) is not None}
        if terms:
            self._all_reduce(terms)

    def _send_zeros(self, bucket: Sequence[ShardedTensor]) -> None:
        self._all_reduce({parameter: _zero_term(parameter) for parameter in bucket})

    def _all_reduce(self, by_parameter: dict[ShardedTensor, Value]) -> None:
        terms, moves = [*by_parameter.values()], []
        for parameter, term in by_parameter.items():
            spec, wire = term.spec, parameter._settings.wire_dtype
            # What micro-batches have added up must not be rounded to a narrower dtype on the wire.
            if wire and self._reopened and spec.dtype.itemsize > wire.itemsize:
                wire = None
            moves.append(
                reduce_grads.reduction_specs(spec, spec.without_terms(), spec.dtype, wire, False)
            )
        self._reducer.make_room()
        shards = [term.local for term in terms]
        flight = Flight(transfer_of(*moves), shards, reduce_grads.CAUSE, Lane.GRADIENTS)
        sent = [(term, term.spec, term.version) for term in terms]
        self._reducer.add(partial(self._arrive, flight, sent))

    def _term_of(self, current: _Round, parameter: ShardedTensor) -> Value | None:
        """None if a hook has already read the gradient, or has used it up."""
        gradient = parameter.grad
        if gradient is None and parameter not in current.used:
            return current.filled.setdefault(parameter, _zero_term(parameter))
        value = value_of(gradient) if isinstance(gradient, ShardedTensor) else None
        return value if value is not None and value.spec.partial_axes else None

    def _arrive(self, flight: Flight, sent: Iterable[tuple[Value, Spec, int]]) -> None:
        for (term, spec, version), mean in zip(sent, flight.finish(), strict=True):
            if term.spec is spec and term.version == version:  # Else a hook has been at it.
                settled = spec.without_terms()
                # The user may hold an alias of an earlier gradient, so that keeps its memory.
                mean = term.local.copy_(mean) if term in self._reopened else fit(mean, settled)
                term.hold(settled, mean)

    def _settle_differences(self, current: _Round) -> None:
        """Find the weights that only some ranks used, and merge those that forward has written."""
        everyone = [parameter for _, bucket in self._buckets() for parameter in bucket]
        written, self._written = self._written, {}
        if not everyone:
            return
        has_gradient = [parameter not in current.filled for parameter in everyone]
        flags = [*has_gradient, *(parameter not in written for parameter in everyone)]
        device = everyone[0]._value.local.device
        counts = count_ranks(flags, self._mesh, device, needs_answer=not all(flags))
        users = counts[: len(everyone)] if counts else [1] * len(everyone)
        abstainers = counts[len(everyone) :] if counts else [0] * len(everyone)
        for parameter, count in zip(everyone, users, strict=True):
            if count and parameter in current.filled:
                subclass.set_gradient(parameter, wrap(current.filled[parameter]))
        for parameter, count in zip(everyone, abstainers, strict=True):
            if parameter in written:
                self._merge(parameter, written[parameter], others_abstained=count > 0)

    def _merge(
        self, parameter: ShardedTensor, before: Tensor | None, others_abstained: bool
    ) -> None:
        value = value_of(parameter)
        if others_abstained:
            raise RanksDisagree(
                f"forward changed the replicated weight {value.spec} on only some ranks, so they "
                "would train apart. Have every rank run the module that writes to it"
            )
        value.local.data.copy_(weight_writes.merged(value.spec, value.local, before))


def _zero_term(parameter: ShardedTensor) -> Value:
    dtype = parameter.grad_dtype or parameter.dtype
    spec = terms_of(packed(spec_of(parameter).replace(dtype=dtype, is_parameter=False)))
    return Value(spec, fit(torch.zeros_like(parameter._value.local, dtype=dtype), spec))
