"""A block's parameters made whole along the batch's axes, and their gradients' way back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from tshard._torch import autograd, subclass
from tshard.comm.mesh import Axes, Lane, mesh_in
from tshard.core import mirrors
from tshard.core.dispatch.local_batch import inner_spec, is_sharded_inside
from tshard.core.redistribution import gradient_layout, on_mesh, terms_of
from tshard.core.tensor import ShardedTensor, spec_of, value_of, wrap
from tshard.core.value import Value
from tshard.parallel.fsdp import cpu_offload
from tshard.propagation.spec import Spec, packed
from tshard.transfer.eager import Flight, fit, transfer_of


@dataclass(frozen=True)
class Options:
    """What `shard_module` was asked for. It names no mesh, so that a model can be pickled."""

    gathered_axes: Axes
    local_axes: Axes
    shows_plain: bool  # Of the weights that no other axis shards.
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    reshard_after_forward: bool
    offload: bool


def gathered_spec(parameter: ShardedTensor, options: Options) -> Spec:
    own = parameter._value.spec
    return _gathered(own, options.gathered_axes, parameter._kept_axes, options.param_dtype)


@lru_cache(maxsize=4096)
def _gathered(own: Spec, axes: Axes, kept: Axes, dtype: torch.dtype | None) -> Spec:
    spec = packed(own.replicated([axis for axis in axes if axis not in kept]))
    return spec.replace(dtype=dtype) if dtype and own.dtype.is_floating_point else spec


def _key(parameters: Sequence[ShardedTensor]) -> list[tuple[Value, int]]:
    return [(p._value, (p._value.root or p._value).version) for p in parameters]


class Gather:
    """Starts when it is made. `shards` waits for it."""

    def __init__(self, parameters: Sequence[ShardedTensor], options: Options) -> None:
        values = [value_of(parameter) for parameter in parameters]
        self._key = _key(parameters)
        self.specs = [gathered_spec(parameter, options) for parameter in parameters]
        self.shards: Callable[[], list[Tensor]] = list
        if values:
            shards, device = [value.local for value in values], mesh_in(self.specs[0]).device
            transfer = transfer_of(*zip([v.spec for v in values], self.specs, strict=True))

            def start(shards: list[Tensor]) -> Flight:
                return Flight(transfer, shards, "gathering a block's parameters", Lane.WEIGHTS)

            if _is_on_host(parameters[0]):
                copier = cpu_offload.copier_of(device)
                self.shards = copier.upload_and(lambda there: start(there).finish(), shards)
            else:
                self.shards = start(shards).finish

    def is_of(self, parameters: Sequence[ShardedTensor]) -> bool:
        """Whether these are the same parameters, unchanged since it started."""
        return self._key == _key(parameters)


def _is_on_host(parameter: ShardedTensor) -> bool:
    is_cuda = mesh_in(parameter._value.spec).device_type == "cuda"
    return parameter._is_offloaded and is_cuda and parameter._value.local.is_cpu


def _is_plain(spec: Spec, options: Options) -> bool:
    return options.shows_plain and not is_sharded_inside(spec)


def shown(spec: Spec, shard: Tensor, options: Options) -> Tensor:
    """What a block sees of a gathered parameter."""
    if _is_plain(spec, options):
        weight = shard.detach()
    else:
        weight = wrap(Value(inner_spec(spec) if options.local_axes else spec, shard))
    if spec.shard_axes and any(axis in options.local_axes for axis in spec.shard_axes):
        vars(weight)["tshard_shared_spec"] = spec
    return weight


def shared_spec(weight: object) -> Spec | None:
    """The whole of which a shown weight is a part, if other programs hold the rest."""
    return getattr(weight, "tshard_shared_spec", None)


def write_back(parameter: ShardedTensor, spec: Spec, weight: Tensor) -> bool:
    """Keep what forward changed in this rank's part of a weight, and say if that was anything."""
    whole = value_of(weight).local if isinstance(weight, ShardedTensor) else weight.detach()
    value = value_of(parameter)
    part = Value(spec, fit(whole, spec)).moved_shard(
        spec.with_placements(value.spec.placements), "narrowing", borrow=True
    )
    own = value.local.to(part.device)
    old = own.to(part.dtype)
    is_new = (part != old) & ~(part.isnan() & old.isnan())
    has_changed = bool(is_new.any())
    if has_changed:
        value.local.copy_(torch.where(is_new, part, own))
    if not mesh_in(spec).local_axes:  # Else only this rank may be here.
        mirrors.note_writes([value])
    return has_changed


class Reduction:
    """Starts when it is made, unless the gradients are to stay pending sums."""

    def __init__(
        self,
        parameters: Sequence[ShardedTensor],
        gradients: Sequence[Tensor | None],
        options: Options,
        may_hold: bool,
    ) -> None:
        self._places = [i for i, g in enumerate(gradients) if g is not None or options.local_axes]
        self._results: list[Tensor | None] = [None] * len(parameters)
        self._leaves = leaves = [parameters[i] for i in self._places]
        self._flight: Flight | None = None
        terms = _terms(leaves, [gradients[i] for i in self._places], options)
        holds = may_hold and all(p.grad is None or _is_held(p) for p in leaves)
        holds = holds and not any(map(_is_on_host, leaves))
        for at, (place, leaf) in enumerate(zip(self._places, leaves, strict=True)):
            if holds:
                self._results[place] = wrap(_cast(terms[at], leaf.dtype))
            elif _is_held(leaf) and autograd.will_accumulate(leaf):
                assert leaf.grad is not None
                total = wrap(_cast(terms[at], leaf.dtype)) + leaf.grad
                assert isinstance(total, ShardedTensor)
                terms[at] = value_of(total)
                subclass.set_gradient(leaf, None)
            leaf._holds_gradient = holds
        if terms and not holds:
            self._start(terms, options.reduce_dtype or options.param_dtype)

    def _start(self, terms: list[Value], wire: torch.dtype | None) -> None:
        moves = [
            _reduction(t.spec, p._value.spec, p.grad_dtype or p.dtype, wire, p._is_offloaded)
            for t, p in zip(terms, self._leaves, strict=True)
        ]
        shards = [term.local for term in terms]
        self._targets = [target for _, target in moves]
        cause = "summing a block's gradients"
        self._flight = Flight(transfer_of(*moves), shards, cause, Lane.GRADIENTS)

    def gradients(self) -> list[Tensor | None]:
        """Waits for the first collective. What follows it goes on until the gradients are read."""
        flight, self._flight = self._flight, None
        results, self._results = self._results, []
        if flight is None:
            return results
        targets, first = self._targets, self._leaves[0]
        arrive = flight.finish
        if _is_on_host(first):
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
def _reduction(
    term: Spec, own: Spec, dtype: torch.dtype, wire: torch.dtype | None, is_offloaded: bool
) -> tuple[Spec, Spec]:
    """The source has the target's dtype and not its shard's, so the pack does the only cast."""
    sums_all = is_offloaded or mesh_in(own).local_axes
    layout = own.placements if sums_all else gradient_layout(own, term)
    wire = wire if dtype.is_floating_point else None
    source = term.replace(dtype=dtype, strides=packed(own).strides, is_parameter=False)
    source = source.replace(sum_dtype=wire)
    return source, source.with_placements(layout).replace(sum_dtype=None)


def _terms(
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
        elif not _is_plain(spec, options):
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
