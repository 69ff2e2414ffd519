"""Tokens on their way to experts and back, on one rank's plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tshard._torch.autograd import Context, Function
from tshard.comm.collectives import Channel, Counts
from tshard.kernels import embedding
from tshard.kernels.boxes import Span

Experts = Callable[[Tensor, Tensor], Tensor]  # From rows and each one's own expert to results.


class _Pick(Function):
    """A row for each pick, or with `sums` the sum of each row's picks, which is its gradient."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor, picks: Tensor, count: int, sums: bool) -> Tensor:
        ctx.picks, ctx.count, ctx.sums, spans = picks, count, sums, [Span(count, 0, count)]
        if sums:
            return embedding.lookup_backward(rows, picks, spans, None)
        return embedding.lookup(rows, picks, spans)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Pick.apply(gradient, ctx.picks, ctx.count, not ctx.sums), None, None, None


class _Send(Function):
    """Rows by all-to-all. Their gradient comes back times `scale`."""

    @staticmethod
    def forward(
        ctx: Context, rows: Tensor, channel: Channel, counts: Counts, scale: float
    ) -> Tensor:
        ctx.back = channel, counts[::-1], scale
        received = rows.new_empty(sum(counts[0]), rows.shape[1])
        incoming, outgoing = ([count * rows.shape[1] for count in side] for side in counts)
        channel.all_to_all(
            received.view(-1), rows.contiguous().view(-1), (incoming, outgoing)
        ).wait()
        return received

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        channel, counts, scale = ctx.back
        returned = _Send.apply(gradient, channel, counts, 1.0)
        return returned if scale == 1 else returned * scale, None, None, None


def places_of(choices: Tensor, held: Sequence[Tensor], experts: int) -> tuple[Tensor, int]:
    """Each chosen expert's place in a grid with a row for each holder, and that grid's width.

    An expert that none of them holds gets the place after the last.
    """
    width = max(max(map(len, held)), 1)
    table = choices.new_full((experts + 1,), len(held) * width)
    for rank, own in enumerate(held):
        table[own] = torch.arange(len(own), device=table.device, dtype=table.dtype) + rank * width
    return table[choices.clamp(max=experts)], width


def route(
    channel: Channel,
    tokens: Tensor,
    places: Tensor,
    weights: Tensor,
    width: int,
    run: Experts,
    expected: int | None,
    averaged: int,
) -> Tensor:
    """Each token's weighted sum over those of its experts that the channel's ranks hold.

    The experts' gradients are divided by `averaged`. Where there are no values to count, each place
    gets the `expected` number of tokens.
    """
    ranks, flat = channel.ranks, places.flatten()
    order = flat.argsort(stable=True)
    counts = flat.new_zeros(ranks * width + 1).index_add_(0, flat, torch.ones_like(flat))[:-1].int()
    arriving = counts
    if ranks > 1:
        arriving = torch.empty_like(counts)
        channel.all_to_all(arriving, counts, ([width] * ranks, [width] * ranks)).wait()
    if expected is None:  # The one wait for the device.
        incoming, outgoing = torch.stack([arriving, counts]).view(2, ranks, -1).sum(2).tolist()
    else:
        incoming = outgoing = [expected * width] * ranks
        arriving = torch.full_like(counts, expected)
    order = order[: sum(outgoing)]
    picks = order // places.shape[1]
    rows = _Pick.apply(tokens, picks, len(tokens), False)
    if ranks > 1:
        rows = _Send.apply(rows, channel, (incoming, outgoing), float(averaged))
    chosen = torch.repeat_interleave(arriving.long(), output_size=len(rows)) % width
    results = run(rows, chosen)
    if ranks > 1:
        results = _Send.apply(results, channel, (outgoing, incoming), 1 / averaged)
    weighted = results * weights.flatten()[order].unsqueeze(1)
    total: Tensor = _Pick.apply(weighted, picks, len(tokens), True)
    return total.to(tokens.dtype)
