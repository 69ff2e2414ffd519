"""Megatron's linear layers on plain shards, with their collectives behind their products.

On n ranks, for activations [B, S, H] and a rank's share K of the inner features:

                       forward                           backward
    tensor    columns  [B, S, H] -> [B, S, K]            all-reduce [B, S, H]
              row      all-reduce [B, S, H], in pieces
    sequence  columns  all-gather [B, S/n, H], pieces    all-gather it again; reduce-scatter
              row      reduce-scatter, in pieces         all-gather the gradient, in pieces

Between the columns and the row, values are *split*: each rank has other features, and the gradient
of anything that all hold is a term of a sum. Everywhere else they are *whole*.

The columns that read one input are one autograd node. Its backward starts the sum of the input's
gradient, and computes the weights' gradients meanwhile. It computes the row's too: the row hands
over its two factors as the "gradients" of two *carriers*, stand-ins that take no memory. So all is
ordinary data flow, which hooks, `autograd.grad`, checkpoints and the compiler see as they should.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from tshard._torch.autograd import Context, Function
from tshard.parallel.tensor.group import Arrival, TensorGroup


class Cut(NamedTuple):
    """How one call's products and collectives are arranged."""

    group: TensorGroup
    pieces: int
    by_position: bool  # Sequence parallel: outside the split part, each rank has its own positions.

    def own_shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        ranks = self.group.size if self.by_position else 1
        return (*whole[:-2], whole[-2] // ranks, whole[-1])

    def by_rank(self, whole: Tensor) -> Tensor:
        """[B, S, H] as [n, B, S/n, H]."""
        return torch.unflatten(whole, -2, (self.group.size, -1)).movedim(-3, 0)

    def gather_in_pieces(self, own: Tensor) -> list[Arrival]:
        return [self.group.all_gather(part, self.pieces) for part in own.chunk(self.pieces, -2)]


def _in_order(pieces: Sequence[Tensor]) -> Tensor:
    """Pieces [n, B, s, H] of every rank's positions as [B, S, H], with one copy."""
    moved = [piece.movedim(0, -3) for piece in pieces]
    return (torch.cat(moved, -2) if len(moved) > 1 else moved[0]).flatten(-3, -2)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def _stand_in(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(()).expand(shape)


def _leave_unused_gradients_out(ctx: Context) -> None:
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)


class ToSplit(Function):
    """Megatron's f: the way into the split part. It blocks, as does `ToWhole`.

    Each is the other's backward, so they can be differentiated any number of times.
    """

    @staticmethod
    def forward(ctx: Context, own: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        return _in_order([cut.group.all_gather(own)()]) if cut.by_position else own.view_as(own)

    @staticmethod
    def backward(ctx: Context, terms: Tensor) -> tuple[Tensor, None]:
        return to_whole(terms, ctx.cut), None


class ToWhole(Function):
    """Megatron's g. It may overwrite its input, which must be a product's fresh result."""

    @staticmethod
    def forward(ctx: Context, terms: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        return _sum(terms.detach(), cut)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        needs_node = ctx.cut.by_position or torch.is_grad_enabled()
        return (ToSplit.apply(gradient, ctx.cut) if needs_node else gradient), None


def _sum(terms: Tensor, cut: Cut) -> Tensor:
    if cut.by_position:
        return cut.group.reduce_scatter(cut.by_rank(terms))()
    return cut.group.all_reduce(terms)()


def to_whole(terms: Tensor, cut: Cut) -> Tensor:
    found: Tensor = ToWhole.apply(terms, cut) if terms.requires_grad else _sum(terms, cut)
    return found


class Columns(Function):
    """Returns the whole input, the row's two carriers, and the product with each weight."""

    @staticmethod
    def forward(
        ctx: Context, own: Tensor, cut: Cut, row: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.cut, ctx.needs_input = cut, any(weight.requires_grad for weight in weights)
        ctx.save_for_backward(*weights, *[own] * ctx.needs_input)
        _leave_unused_gradients_out(ctx)
        if cut.by_position:
            parts, by_piece = [], []
            for arrival in cut.gather_in_pieces(own):
                parts.append(arrival())
                by_piece.append([linear(parts[-1], weight) for weight in weights])
            whole = _in_order(parts)
            products = [_in_order([each[i] for each in by_piece]) for i in range(len(weights))]
        else:
            whole, products = own.view_as(own), [linear(own, weight) for weight in weights]
        tokens = whole.numel() // whole.shape[-1]
        carriers = _stand_in(own, tokens, row.shape[0]), _stand_in(own, tokens, row.shape[1])
        return whole, *carriers, *products

    @staticmethod
    def backward(
        ctx: Context, of_whole: Any, of_row: Any, row_input: Any, *gradients: Any
    ) -> tuple[Tensor | None, ...]:
        cut, tensors = ctx.cut, ctx.saved_tensors
        weights, saved = tensors[: len(gradients)], tensors[-1]
        is_twice = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        # The link serves collectives in order, so the one that is needed first goes first.
        regathers = ctx.needs_input and cut.by_position and not is_twice
        if regathers and torch.compiler.is_compiling():
            saved = _only_after(gradients[0], saved)
        whole_input = cut.group.all_gather(saved, 1) if regathers else None
        terms = _input_terms(of_whole, gradients, weights) if ctx.needs_input_grad[0] else None
        summed = None
        if terms is not None and not is_twice and cut.by_position:
            summed = cut.group.reduce_scatter(cut.by_rank(terms), 1)
        elif terms is not None and not is_twice:
            summed = cut.group.all_reduce(terms, 1)

        has_row = ctx.needs_input_grad[2] and of_row is not None
        of_row_weight = of_row.t().mm(row_input) if has_row else None
        if whole_input is not None:
            saved = _in_order([whole_input()])
        elif is_twice and ctx.needs_input:
            saved = ToSplit.apply(saved, cut)
        of_weights = [
            _rows(gradient).t().mm(_rows(saved)) if is_needed and gradient is not None else None
            for gradient, is_needed in zip(gradients, ctx.needs_input_grad[3:], strict=True)
        ]
        of_input = summed() if summed else None if terms is None else to_whole(terms, cut)
        return of_input, None, of_row_weight, *of_weights


def _only_after(gradient: Tensor, tensor: Tensor) -> Tensor:
    """The same tensor. The compiler moves a collective that needs no gradient into forward."""
    return torch.where(gradient.flatten()[0] > 0, tensor, tensor)


def _input_terms(
    of_whole: Tensor | None, gradients: Sequence[Tensor | None], weights: Sequence[Tensor]
) -> Tensor | None:
    """This rank's term of the input's gradient, in new memory."""
    terms, shape = None, None
    for gradient, weight in zip(gradients, weights, strict=True):
        if gradient is not None:
            rows, shape = _rows(gradient), (*gradient.shape[:-1], -1)
            terms = rows.mm(weight) if terms is None else terms.addmm_(rows, weight)
    if terms is None or shape is None:
        return None if of_whole is None else of_whole.clone()
    return terms.view(shape) if of_whole is None else terms.view(shape) + of_whole


def row_product(split: Tensor, weight: Tensor, cut: Cut, carriers: Sequence[Tensor]) -> Tensor:
    """`carriers` are those of `Columns`, or none."""
    if not (torch.is_grad_enabled() and (split.requires_grad or weight.requires_grad)):
        return _row_in_pieces(split, weight, cut)
    stand_in = RowGradients.apply(split, weight, cut, *carriers)
    found: Tensor = _RowResult.apply(stand_in, split.detach(), weight.detach(), cut)
    return found


def _row_in_pieces(split: Tensor, weight: Tensor, cut: Cut) -> Tensor:
    group, pieces = cut.group, cut.pieces
    if cut.by_position:
        parts = cut.by_rank(split).chunk(pieces, -2)
        sums = [group.reduce_scatter(linear(part.contiguous(), weight), pieces) for part in parts]
        return torch.cat([arrival() for arrival in sums], -2)
    shape, parts = (*split.shape[:-1], weight.shape[0]), _rows(split).chunk(pieces)
    if torch.compiler.is_compiling():
        sums = [group.all_reduce(linear(part, weight), pieces) for part in parts]
        return torch.cat([arrival() for arrival in sums]).view(shape)
    # Each piece is computed into its place in the result, and summed there.
    result = split.new_empty(shape)
    places = zip(parts, _rows(result).chunk(pieces), strict=True)
    sums = [group.all_reduce(torch.mm(part, weight.t(), out=into), pieces) for part, into in places]
    for arrival in sums:
        arrival()
    return result


class RowGradients(Function):
    """The row's backward. It saves its operands before the product is made, as torch's own ops do,
    so that an activation checkpoint can stop short of a block's last product and its sum.
    """

    @staticmethod
    def forward(ctx: Context, split: Tensor, weight: Tensor, cut: Cut, *carriers: Tensor) -> Tensor:
        ctx.cut, ctx.carriers = cut, len(carriers)
        ctx.save_for_backward(weight, *[split] * weight.requires_grad)
        return _stand_in(split, *cut.own_shape((*split.shape[:-1], weight.shape[0])))

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cut, (weight, *saved) = ctx.cut, ctx.saved_tensors
        is_twice = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if cut.by_position and not is_twice:
            parts, products = [], []
            for arrival in cut.gather_in_pieces(gradient):
                parts.append(arrival())
                products.append(parts[-1].matmul(weight))
            gradient, of_split = _in_order(parts), _in_order(products)
        else:
            gradient = ToSplit.apply(gradient, cut) if is_twice else gradient
            of_split = gradient.matmul(weight)
        if not saved:
            return of_split, None, None, *[None] * ctx.carriers
        factors = _rows(gradient), _rows(saved[0])
        if ctx.carriers and not is_twice:
            return of_split, None, None, *factors
        return of_split, factors[0].t().mm(factors[1]), None, *[None] * ctx.carriers


class _RowResult(Function):
    @staticmethod
    def forward(ctx: Context, stand_in: Tensor, split: Tensor, weight: Tensor, cut: Cut) -> Tensor:
        return _row_in_pieces(split, weight, cut)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None, None
