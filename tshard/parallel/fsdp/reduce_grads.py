"""A group's gradients on their way back: a reduce-scatter from [N, K] to [N/n, K].

Under hybrid sharding an all-reduce of [N/n, K] follows. Along `local_batch` axes the sum is a mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from tshard._torch import autograd, subclass
from tshard.comm.mesh import Lane, mesh_in
from tshard.core.dispatch.local_batch import inner_spec, is_sharded_inside
from tshard.core.redistribution import gradient_layout, on_mesh, terms_of
from tshard.core.tensor import ShardedTensor, spec_of, value_of, wrap
from tshard.core.value import Value
from tshard.parallel.fsdp import cpu_offload
from tshard.parallel.fsdp.all_gather import gathered_spec, is_shown_plain
from tshard.parallel.fsdp.options import Options
from tshard.propagation.spec import Spec, packed
from tshard.transfer.eager import Flight, fit, transfer_of

CAUSE = "summing a block's gradients"


class Reduction:
    """Starts when it is made, unless the gradients are to stay pending sums."""

    def __init__(
        self,
        parameters: Sequence[ShardedTensor],
        gradients: Sequence[Tensor | None],
        options: Options,
        may_hold: bool,
    ) -> None:
        # A rank with its own batch sends zeros for a weight that it did not use.
        self._places = [i for i, g in enumerate(gradients) if g is not None or options.local_axes]
        self._results: list[Tensor | None] = [None] * len(parameters)
        self._leaves = leaves = [parameters[i] for i in self._places]
        self._flight: Flight | None = None
        terms = terms_on_mesh(leaves, [gradients[i] for i in self._places], options)

        # Under `no_sync` the terms add up at their whole size, unless a shard has been begun.
        holds = may_hold and all(p.grad is None or _is_held(p) for p in leaves)
        holds = holds and not any(map(cpu_offload.is_on_host, leaves))
        for at, (place, leaf) in enumerate(zip(self._places, leaves, strict=True)):
            if holds:
                self._results[place] = wrap(_cast(terms[at], leaf.dtype))
            elif _is_held(leaf) and autograd.will_accumulate(leaf):  # Send those terms along.
                assert leaf.grad is not None
                total = wrap(_cast(terms[at], leaf.dtype)) + leaf.grad
                assert isinstance(total, ShardedTensor)
                terms[at] = value_of(total)
                subclass.set_gradient(leaf, None)
            leaf._holds_gradient = holds
        if terms and not holds:
            self._start(terms)

    def _start(self, terms: list[Value]) -> None:
        moves = []
        for term, leaf in zip(terms, self._leaves, strict=True):
            dtype, settings = leaf.grad_dtype or leaf.dtype, leaf._settings
            specs = term.spec, leaf._value.spec
            moves.append(reduction_specs(*specs, dtype, settings.wire_dtype, settings.offload))
        shards = [term.local for term in terms]
        self._targets = [target for _, target in moves]
        self._flight = Flight(transfer_of(*moves), shards, CAUSE, Lane.GRADIENTS)

    def gradients(self) -> list[Tensor | None]:
        """Waits for the first collective. What follows it goes on until the gradients are read."""
        flight, self._flight = self._flight, None
        results, self._results = self._results, []
        if flight is None:
            return results
        targets, first = self._targets, self._leaves[0]
        arrive = flight.finish
        if cpu_offload.is_on_host(first):
            arrive = cpu_offload.copier_of(mesh_in(targets[0]).device).download(arrive())
        elif flight.has_more_rounds:
            flight.advance()
        else:
            arrived = [_arrived(arrive, i, target) for i, target in enumerate(targets)]
            values = [*map(Value, targets, arrived)]
            return self._placed(results, values)
        like = first._value.local
        waits = [partial(_arrived, arrive, i, target) for i, target in enumerate(targets)]
        values = [Value.later(spec, like, wait) for spec, wait in zip(targets, waits, strict=True)]
        autograd.after_backward(lambda: _freshen(values))
        return self._placed(results, values)

    def wait(self) -> None:
        """Free the buffers of whole gradients."""
        if self._flight is not None:
            self._flight.finish()

    def _placed(self, results: list[Tensor | None], values: list[Value]) -> list[Tensor | None]:
        for place, value in zip(self._places, values, strict=True):
            results[place] = wrap(value)
        return results


def _freshen(values: list[Value]) -> None:
    for value in values:
        value.freshen()


def _arrived(arrive: cpu_offload.Arrival, index: int, target: Spec) -> Tensor:
    return fit(arrive()[index], target)


def _is_held(leaf: ShardedTensor) -> bool:
    gradient = leaf.grad if leaf._holds_gradient else None
    return isinstance(gradient, ShardedTensor) and bool(spec_of(gradient).partial_axes)


def _cast(term: Value, dtype: torch.dtype) -> Value:
    spec = packed(term.spec.replace(dtype=dtype, sum_dtype=None))
    return Value(spec, fit(term.local, spec))


@lru_cache(maxsize=4096)
def reduction_specs(
    term: Spec, own: Spec, dtype: torch.dtype, wire: torch.dtype | None, is_offloaded: bool
) -> tuple[Spec, Spec]:
    """The source has the target's dtype and not its shard's, so the pack does the only cast."""
    sums_all = is_offloaded or mesh_in(own).local_axes
    layout = own.placements if sums_all else gradient_layout(own, term)
    wire = wire if dtype.is_floating_point else None
    source = term.replace(dtype=dtype, strides=packed(own).strides, is_parameter=False)
    source = source.replace(sum_dtype=wire)
    return source, source.with_placements(layout).replace(sum_dtype=None)


def terms_on_mesh(
    parameters: Sequence[ShardedTensor], gradients: Sequence[Tensor | None], options: Options
) -> list[Value]:
    """The gradients on their parameters' mesh, each in a layout that all ranks agree on."""
    specs = [gathered_spec(parameter, options) for parameter in parameters]
    if not options.local_axes:
        pairs = zip(gradients, specs, strict=True)
        return [value_of(on_mesh(g, mesh_in(spec))) for g, spec in pairs if g is not None]
    shards, inner = [], {}
    for index, (gradient, spec) in enumerate(zip(gradients, specs, strict=True)):
        mesh = mesh_in(spec)
        if gradient is None:
            assert mesh.coordinate is not None
            device = "meta" if parameters[index].is_meta else mesh.device
            shape = spec.local_shape(mesh.coordinate)
            gradient = torch.zeros(shape, dtype=spec.dtype, device=device)
        elif not is_shown_plain(spec, options):
            inner[index] = value_of(on_mesh(gradient, mesh.inner()))
        elif isinstance(gradient, ShardedTensor):
            gradient = gradient.full_tensor()
        elif gradient.layout is not torch.strided:
            gradient = gradient.to_dense()
        shards.append(gradient)
    if inner:  # Each program may have left other sums pending.
        targets = [inner_spec(specs[index]) for index in inner]
        cause = "bringing a block's gradients to its parameters' layouts"
        for index, shard in zip(
            inner, Value.transfer([*inner.values()], targets, cause, borrow=True), strict=True
        ):
            shards[index] = shard
    return [Value(terms_of(spec), shard) for spec, shard in zip(specs, shards, strict=True)]


def own_gradients(
    parameters: Sequence[ShardedTensor], gradients: Sequence[Tensor | None], options: Options
) -> list[Tensor | None]:
    """Under DDP: this rank's gradients, in their parameters' layouts along the other axes.

    They are not yet marked as terms, so that autograd adds several up without communicating.
    """
    used = [index for index, gradient in enumerate(gradients) if gradient is not None]
    terms = terms_on_mesh([parameters[i] for i in used], [gradients[i] for i in used], options)
    found: list[Tensor | None] = [None] * len(parameters)
    for index, term in zip(used, terms, strict=True):
        spec = term.spec.without_terms().replace(dtype=term.local.dtype, is_parameter=False)
        is_plain = not is_sharded_inside(spec)
        found[index] = (
            term.local if is_plain else wrap(Value(inner_spec(spec), fit(term.local, spec)))
        )
    return found
