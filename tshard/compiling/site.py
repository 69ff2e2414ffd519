"""Runs the local forms of tshard/local/ in a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from tshard.comm.mesh import mesh_in
from tshard.compiling.shapes import Shaped
from tshard.kernels import graph_ops
from tshard.kernels.boxes import Span
from tshard.local.site import Function, Site, form_of, function_at
from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.propagate import Selection
from tshard.propagation.spec import Spec
from tshard.transfer import sizes
from tshard.transfer.sizes import Sizes, hint
from tshard.transfer.traced import Held, transfer


class TracedSite(Site):
    """A site that answers with symbolic sizes. `numbers` are the call's symbolic arguments."""

    is_traced = True

    def __init__(
        self,
        call: Call,
        selection: Selection,
        inputs: Sequence[Shaped],
        results: Sequence[Shaped],
        numbers: Sequence[SymInt],
    ) -> None:
        mesh = mesh_in(call.operands[0])
        assert mesh.coordinate is not None
        super().__init__(call, selection, mesh, mesh.coordinate)
        self.tensors, self.results, self.numbers = [*inputs, *results], results, numbers

    def whole_shape(self, spec: Spec) -> Sizes:
        """Tensors that look alike in the example cannot be told apart, so they must stay alike."""
        if len(self.results) == 1 and spec is self.results[0][0]:
            return self.results[0][1]
        shapes = [shape for known, shape in self.tensors if known is spec] or [spec.shape]
        for other in shapes[1:]:
            for pair in zip(shapes[0], other, strict=True):
                sizes.require_equal(*pair, self.call)
        return shapes[0]

    def shape(self, spec: Spec) -> Sizes:
        return sizes.local_shape(spec, self.whole_shape(spec), self.here)

    def strides(self, spec: Spec) -> Sizes:
        return sizes.dense_strides(self.shape(spec), spec)

    def spans(self, spec: Spec, dim: int) -> list[Span]:
        sizes.fixed(self.whole_shape(spec)[dim])
        return super().spans(spec, dim)

    def fix_sizes(self, dim: int | None = None) -> None:
        for size in (*self.numbers, *(shape[dim] for _, shape in self.tensors if dim is not None)):
            sizes.fixed(size)

    def blank(self, spec: Spec, like: Tensor, device: torch.device | None = None) -> Tensor:
        """Torch must see a write to an empty view on this rank too, as it does on the others."""
        if self.call.schema.is_view and spec.dtype is like.dtype and not hint(like.numel()):
            return like.reshape(self.shape(spec))
        return super().blank(spec, like, device)

    def skip(self, *args: Any, **kwargs: Any) -> Any:
        """Torch must see the write on this rank too, or its backward would leave the op out."""
        if not self.call.written:
            return super().skip(*args, **kwargs)
        return args[0].copy_(graph_ops.after(args[0].clone(), list(leaves((args, kwargs), Tensor))))

    def narrowed(self, whole: Tensor, spec: Spec, borrow: bool = False) -> Tensor:
        return transfer([Held(spec.replicated(), self.whole_shape(spec), whole)], [spec])[0].shard


def function_for(site: TracedSite) -> Function:
    """Guards are the same on every rank, whichever function it ends up with."""
    call, form = site.call, form_of(site.call)
    is_sharded = any(spec.shard_axes for spec, _ in site.tensors)
    if form is not None and not form.any_size:
        if not is_sharded:
            return site.op
        site.fix_sizes()
        for _, shape in site.tensors:
            for size in shape:
                sizes.fixed(size)
    function = function_at(site)
    if function is site.op or not site.is_empty or call.written or call.schema.is_view:
        return function

    def after_operands(*args: object, **kwargs: object) -> object:
        operands = list(leaves((args, kwargs), Tensor))
        result = function(*args, **kwargs)
        return map_leaves(lambda tensor: graph_ops.after(tensor, operands), result, Tensor)

    return after_operands
