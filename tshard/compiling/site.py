"""Runs the shard-local forms of tshard/local/ in a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tshard import events
from tshard.compiling import ops, sizes
from tshard.compiling.shapes import Shaped
from tshard.compiling.sizes import Sizes, Untraceable
from tshard.compiling.transfer import Held, move, stack_of
from tshard.core.tensor import mesh_in
from tshard.kernels.boxes import Span
from tshard.local.site import Function, Site, function_at, has_local_form
from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.propagate import Selection
from tshard.propagation.rules.pointwise import is_random_fill
from tshard.propagation.spec import Spec

# Local forms that learn sizes only from `Site.shape` and `Site.spans`, and so suit any size.
_SYMBOLIC = """
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data
    _unsafe_view argmax argmin diagonal_backward embedding embedding_dense_backward expand
    logsumexp max min new_empty new_full new_ones new_zeros nll_loss_backward nll_loss_forward
    select_backward slice_backward squeeze unfold_backward view
"""
# Those that need only a shard's share of the whole, which is the same at any even size.
_PROPORTIONAL = """
    _foreach_max _foreach_norm _foreach_powsum binary_cross_entropy binary_cross_entropy_backward
    huber_loss huber_loss_backward mean mse_loss mse_loss_backward smooth_l1_loss
    smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
"""
_NORMS = "_fused_rms_norm _fused_rms_norm_backward native_layer_norm native_layer_norm_backward"
_CUTS = ("slice", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")


class TracedSite(Site):
    def __init__(
        self, call: Call, selection: Selection, inputs: Sequence[Shaped], outputs: Sequence[Shaped]
    ) -> None:
        mesh = mesh_in(call.operands[0])
        assert mesh.coordinate is not None
        super().__init__(call, selection, mesh, mesh.coordinate)
        self.tensors = [*inputs, *outputs]
        self.results = outputs
        self.is_symbolic = call.schema.name in _SYMBOLIC.split()

    def _whole_shape(self, spec: Spec) -> Sizes:
        """Tensors that look alike in the example cannot be told apart, so they must stay alike."""
        shapes = [shape for known, shape in self.tensors if known is spec] or [spec.shape]
        for other in shapes[1:]:
            for pair in zip(shapes[0], other, strict=True):
                sizes.require_equal(*pair, self.call)
        return shapes[0]

    def shape(self, spec: Spec) -> Sizes:
        if not self.is_symbolic:
            return spec.local_shape(self.here)
        if len(self.results) == 1 and spec is self.results[0][0]:
            return sizes.local_shape(*self.results[0], self.here)
        return sizes.local_shape(spec, self._whole_shape(spec), self.here)

    def spans(self, spec: Spec, dim: int) -> list[Span]:
        sizes.fixed(self._whole_shape(spec)[dim])
        return super().spans(spec, dim)

    @property
    def is_empty(self) -> bool:
        return any(
            spec.axes_of(dim) and not held
            for spec in (*self.strategy.input_specs, *self.strategy.output_specs)
            for dim, held in enumerate(spec.local_shape(self.here))
        )

    def stack(self, statistics: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
        return stack_of(statistics, self.mesh, axes or self.exchange_axes)

    def blank(self, spec: Spec, like: Tensor, device: Any = None) -> Tensor:
        shape = sizes.local_shape(spec, self._whole_shape(spec), self.here)
        filler = self.filler(spec)
        return sizes.fit(like.new_full(shape, filler, dtype=spec.dtype, device=device), spec)


def function_for(site: TracedSite, args: Any, kwargs: Any) -> Function:
    """Guards are the same on every rank, whichever function it ends up with."""
    call, name = site.call, site.call.schema.name
    if is_random_fill(call.op):
        return _draw_whole(site)
    if name == "new_empty_strided":
        spec, shape = site.results[0]
        shape = sizes.local_shape(spec, shape, site.here)
        return site.with_arguments(size=shape, stride=sizes.dense_strides(shape, spec))
    if not any(spec.shard_axes for spec, _ in site.tensors):
        return site.op
    if name in _CUTS and not site.inputs[0].axes_of(call.dim % site.inputs[0].ndim):
        return site.op
    for size in _sizes_built_in(site, args, kwargs):
        sizes.fixed(size)
    function = function_at(site)
    return function if function is site.op else _checked(site, function)


def _sizes_built_in(site: TracedSite, args: Any, kwargs: Any) -> list[Any]:
    """The sizes that the local form takes from the example."""
    call, name = site.call, site.call.schema.name
    if site.is_symbolic or name in _PROPORTIONAL.split() or not has_local_form(call):
        return []
    numbers = list(leaves((args, kwargs), torch.SymInt))
    if name in _NORMS.split():
        return numbers
    if name in _CUTS:
        return numbers + [shape[call.dim] for _, shape in site.tensors]
    return numbers + [size for _, shape in site.tensors for size in shape]


def _checked(site: TracedSite, function: Function) -> Function:
    def refuse(traffic: events.Traffic) -> None:
        raise Untraceable(f"{site.call}, which runs a collective that cannot be traced")

    def run(*args: Any, **kwargs: Any) -> Any:
        events.observers.append(refuse)
        try:
            with ops.registered_kernels():
                result = function(*args, **kwargs)
        finally:
            events.observers.remove(refuse)
        if site.is_empty and not site.call.written:
            operands = list(leaves((args, kwargs), Tensor))
            return map_leaves(lambda tensor: ops.after(tensor, operands), result, Tensor)
        return result

    return run


def _draw_whole(site: TracedSite) -> Function:
    """Draw as one device would, and keep this rank's part. Inductor computes only that."""
    source, shape = site.call.operands[0], site.tensors[0][1]

    def narrowed(drawn: Tensor, index: int) -> Tensor:
        spec = site.outputs[index]
        return move(Held(spec.replicated(), shape, drawn), spec).shard

    def run(shard: Tensor, *args: Any, **kwargs: Any) -> Any:
        whole = shard.new_empty_strided(shape, sizes.dense_strides(shape, source))
        if site.call.schema.name == "native_dropout":
            noise, kept = site.op(torch.ones_like(whole), *args, **kwargs)
            return shard * narrowed(noise, 0), narrowed(kept, 1)
        drawn = narrowed(site.op(whole, *args, **kwargs), 0)
        return shard.copy_(drawn) if site.call.written else drawn

    return run
