"""Expert parallel's token dispatch and combine, on one rank's plain tensors.

A rank has T tokens of D features, and each token has chosen k experts. Each of the n ranks holds at
most `width` experts.

    permute     copy each token once for each choice, sorted by expert: [T, D] -> [T * k, D]
    counts      all-to-all of the rows for each expert, [n * width]; the host waits for it
    dispatch    all-to-all of the rows to the ranks of their experts: [T * k, D] -> [received, D]
    experts     each row goes through its one expert
    combine     all-to-all of the results back: [received, D] -> [T * k, D]
    unpermute   weight each row, and sum each token's rows: [T * k, D] -> [T, D]

There is no capacity limit, so no token is dropped and none is padded. Backward makes the two
all-to-alls of rows in reverse, with the counts that forward found.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tshard._torch.autograd import Context, Function
from tshard.comm.collectives import Channel, Counts
from tshard.kernels import embedding
from tshard.kernels.boxes import Span

# This rank's experts: from rows [received, D] and each row's local expert [received] to results.
Experts = Callable[[Tensor, Tensor], Tensor]


class _Permute(Function):
    """Copy the row of each of `token_ids`, or with `unpermute` sum the rows of each token.

    Each is the other's gradient. They are an embedding's lookup and its backward, in a table of
    `count` tokens, and so use those kernels.
    """

    @staticmethod
    def forward(
        ctx: Context, rows: Tensor, token_ids: Tensor, count: int, unpermute: bool
    ) -> Tensor:
        ctx.token_ids, ctx.count, ctx.unpermute = token_ids, count, unpermute
        spans = [Span(count, 0, count)]  # This rank holds the whole table.
        if unpermute:
            return embedding.lookup_backward(rows, token_ids, spans, None)
        return embedding.lookup(rows, token_ids, spans)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (
            _Permute.apply(gradient, ctx.token_ids, ctx.count, not ctx.unpermute),
            None,
            None,
            None,
        )


class _AllToAll(Function):
    """An all-to-all of rows. Their gradient comes back by the reverse one, times `scale`.

    `counts` has the rows that come from each rank, and then those that go to each.
    """

    @staticmethod
    def forward(
        ctx: Context, rows: Tensor, channel: Channel, counts: Counts, scale: float
    ) -> Tensor:
        ctx.back = channel, counts[::-1], scale
        received = rows.new_empty(sum(counts[0]), rows.shape[1])
        # The collective counts elements, not rows.
        incoming, outgoing = ([count * rows.shape[1] for count in side] for side in counts)
        channel.all_to_all(
            received.view(-1), rows.contiguous().view(-1), (incoming, outgoing)
        ).wait()
        return received

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        channel, counts, scale = ctx.back
        returned = _AllToAll.apply(gradient, channel, counts, 1.0)
        return returned if scale == 1 else returned * scale, None, None, None


def places_of(choices: Tensor, held: Sequence[Tensor], experts: int) -> tuple[Tensor, int]:
    """Number the chosen experts so that sorting by number sorts by the rank that holds them.

    An expert's *place* is `rank * width + its index on that rank`. An expert that none of the ranks
    holds gets the place after the last, `n * width`.

    Args:
        choices: The experts that each token chose, [T, k].
        held: For each of the n ranks, the experts that it holds.
        experts: How many experts the model has. A choice of this or more means no expert.

    Returns:
        The places, [T, k], and `width`: the most experts that one rank holds.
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
    """Dispatch tokens to their experts, run those, and combine the results.

    Args:
        channel: The n ranks that hold the experts. All of them must make this call.
        tokens: This rank's tokens, [T, D].
        places: Their chosen experts as `places_of` numbers them, [T, k].
        weights: The router's weight for each choice, [T, k].
        width: The most experts that one rank holds.
        run: This rank's experts.
        expected: None, except in a dry run, which has no values to count. Each expert is then taken
            to get this many rows from each rank.
        averaged: What the experts' gradients are divided by: the number of ranks whose losses are
            averaged. The tokens' gradients are not divided.

    Returns:
        Each token's weighted sum over those of its experts that the channel's ranks hold, [T, D].
    """
    ranks, flat = channel.ranks, places.flatten()
    order = flat.argsort(stable=True)  # [T * k]: the choices, by rank and then by expert.

    # Count the rows for each expert. `bincount` would wait for the device to learn its size. The
    # last bin, which is dropped, has the choices of experts that none of these ranks holds.
    bins = flat.new_zeros(ranks * width + 1)
    counts = bins.index_add_(0, flat, torch.ones_like(flat))[:-1].int()  # [n * width]
    arriving = counts
    if ranks > 1:
        arriving = torch.empty_like(counts)
        channel.all_to_all(arriving, counts, ([width] * ranks, [width] * ranks)).wait()
    if expected is None:
        rows_per_rank = torch.stack([arriving, counts]).view(2, ranks, -1).sum(2)  # [2, n]
        # Host sync, the only one here: the all-to-all takes its sizes as Python ints.
        incoming, outgoing = rows_per_rank.tolist()
    else:
        incoming = outgoing = [expected * width] * ranks
        arriving = torch.full_like(counts, expected)

    # Permute and dispatch. Choices of experts that are held elsewhere sort last, and are cut off.
    order = order[: sum(outgoing)]
    token_ids = order // places.shape[1]
    rows = _Permute.apply(tokens, token_ids, len(tokens), False)
    if ranks > 1:
        rows = _AllToAll.apply(rows, channel, (incoming, outgoing), float(averaged))

    # Rows arrive by sender, and then by expert. Giving `output_size` avoids a second host sync.
    local_experts = torch.repeat_interleave(arriving.long(), output_size=len(rows)) % width
    results = run(rows, local_experts)

    # Combine. In backward this divides the gradient that the experts see by `averaged`, and the
    # dispatch multiplies it again on its way to the tokens.
    if ranks > 1:
        results = _AllToAll.apply(results, channel, (outgoing, incoming), 1 / averaged)
    weighted = results * weights.flatten()[order].unsqueeze(1)
    total: Tensor = _Permute.apply(weighted, token_ids, len(tokens), True)
    return total.to(tokens.dtype)
