"""Attention for queries that stay where they are, on one rank's plain shards.

A rank starts on its own keys. The others' come in as many pieces as there are ranks, each a slice
of every shard, so a piece is about as large as a shard. The next travels while one is computed.

Under a causal mask later ranks have more to do. So the last rank lends some queries to the first,
the second last to the second, and so on, until both have as much.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from tshard._torch import attention
from tshard._torch.attention import Block
from tshard.comm.collectives import Channel
from tshard.kernels.attention import merge
from tshard.kernels.backend import compute_dtype
from tshard.transfer.parcels import Delivery, start_gather, tied

Partial = tuple[Tensor, Tensor]  # The result over some of the keys, and its log-sum-exp.


class Passing:
    """One call, as one rank of the channel sees it. `queries` and `keys` are all ranks' lengths."""

    def __init__(
        self,
        channel: Channel,
        queries: Sequence[int],
        keys: Sequence[int],
        is_causal: bool,
        scale: float,
    ) -> None:
        self.channel, self.keys, self.is_causal, self.scale = channel, keys, is_causal, scale
        self.own, self.starts = channel.mesh.position(channel.axes), [0, *accumulate(keys)]
        self.width = -(-max(keys) // len(keys))  # Of each rank's part of a piece.
        self.pieces = range(-(-max(keys) // self.width))
        self.lent = [0] * len(keys)
        for late in range(len(keys) // 2, len(keys)) if is_causal else ():
            early, before = self._partner(late), self.starts
            excess = queries[late] * before[late] - queries[early] * before[early]
            self.lent[late] = max(excess, 0) // max(2 * before[late], 1)
        self.partner = self._partner(self.own)
        self.kept = queries[self.own] - self.lent[self.own]
        self._maybe_unread: list[Tensor] = []  # What collectives brought. See `tied`.

    def _partner(self, rank: int) -> int:
        return len(self.keys) - 1 - rank

    def _sources(self, rank: int) -> list[int]:
        """The other ranks whose keys a rank's queries see."""
        return [*range(rank), *range(rank + 1, 0 if self.is_causal else len(self.keys))]

    def _reads(self, rank: int) -> list[int]:
        """The ranks whose keys a rank works on, for itself or for its partner."""
        partner = self._partner(rank)
        return self._sources(partner if self.lent[partner] else rank)

    def _count(self, rank: int, piece: int) -> int:
        return min(max(self.keys[rank] - piece * self.width, 0), self.width)

    def _arrivals(self, key: Tensor, value: Tensor) -> Iterator[Tensor]:
        """Each piece as [rank, position, sample, head, key and value]. The first starts at once."""

        def start(piece: int) -> Callable[[], Tensor]:
            rows = slice(piece * self.width, (piece + 1) * self.width)
            part = torch.cat([t[:, :, rows].permute(2, 0, 1, 3) for t in (key, value)], 3)
            return start_gather(self.channel, F.pad(part, (0, 0) * 3 + (0, self.width - len(part))))

        def in_turn(wait: Callable[[], Tensor]) -> Iterator[Tensor]:
            for piece in self.pieces:
                arrived = wait()
                wait = start(piece + 1) if piece + 1 in self.pieces else wait
                yield arrived

        return in_turn(start(0))

    def _block(
        self, query: Tensor, mask: Tensor | None, arrived: Tensor, piece: int, owner: int
    ) -> Block | None:
        """For the queries of the rank `owner`."""
        counts = {r: n for r in self._sources(owner) if (n := self._count(r, piece))}
        if not counts or not query.shape[2]:
            return None
        both = torch.cat([arrived[rank, :n] for rank, n in counts.items()]).permute(1, 2, 0, 3)
        if mask is not None:
            first = piece * self.width
            mask = torch.cat(
                [mask.narrow(3, self.starts[r] + first, n) for r, n in counts.items()], 3
            )
        return Block(query, both[..., : query.shape[3]], both[..., query.shape[3] :], mask)

    def _own_block(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Block:
        if mask is not None:
            mask = mask.narrow(3, self.starts[self.own], self.keys[self.own])
        return Block(query, key, value, mask, self.is_causal)

    def _swap(self, tensors: Sequence[Tensor], rows: int) -> _Swap:
        """Send tensors to the partner, and get the like with so many rows."""
        swap = _Swap(self.channel if any(self.lent) else None, self.partner, tensors, rows)
        self._maybe_unread += [swap.delivery.received] if swap.delivery else []
        return swap

    def _finished(self, result: Tensor, *others: Tensor) -> Tensor:
        unread, self._maybe_unread = self._maybe_unread, []
        return tied(result, [*others, *unread])

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Partial:
        loan = self._swap([query[:, :, self.kept :]], self.lent[self.partner])
        arrivals, masked = self._arrivals(key, value), _MaskedRows(mask)

        def attend(block: Block) -> Partial:
            result, lse = attention.forward(block, self.scale)
            return result, masked.in_block(block, lse)

        result, lse = attend(self._own_block(query, key, value, mask))
        (guests,) = loan.wait()
        own = result[:, :, : self.kept], lse[:, :, : self.kept]
        theirs = (
            result.new_zeros(*guests.shape[:3], result.shape[3]),
            lse.new_full(guests.shape[:3], -math.inf),
        )
        for piece, arrived in enumerate(arrivals):
            if block := self._block(query[:, :, : self.kept], mask, arrived, piece, self.own):
                own = merge(*own, *attend(block))
            else:
                lse = tied(lse, [arrived])
            if block := self._block(guests, None, arrived, piece, self.partner):
                theirs = merge(*theirs, *attend(block))
        returns = [
            self._swap([t], self.lent[self.own]) for t in (theirs[0].to(query.dtype), theirs[1])
        ]
        lent = merge(
            result[:, :, self.kept :], lse[:, :, self.kept :], *(r.wait()[0] for r in returns)
        )
        result = torch.cat([own[0].to(query.dtype), lent[0].to(query.dtype)], 2)
        return masked.at_last(self._finished(result, lse), torch.cat([own[1], lent[1]], 2))

    def backward(
        self, block: Block, gradient: Tensor, result: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, mask, _ = block
        rows, kept, wide = (query, gradient, result, lse), self.kept, compute_dtype(query.dtype)
        lent = [tensor[:, :, kept:] for tensor in rows]
        loans = [self._swap(part, self.lent[self.partner]) for part in (lent[:3], lent[3:])]
        arrivals = self._arrivals(key, value)
        found = attention.backward(self._own_block(*block[:4]), self.scale, *rows[1:])
        of_query, of_both = found[0].to(wide), torch.cat(found[1:], 3).to(wide)
        guests = [tensor for loan in loans for tensor in loan.wait()]
        of_guests = torch.zeros_like(guests[0], dtype=wide)
        jobs = [
            (self.own, [tensor[:, :, :kept] for tensor in rows], of_query[:, :, :kept]),
            (self.partner, guests, of_guests),
        ]
        returning = None
        for piece, arrived in enumerate(arrivals):
            terms = None
            for owner, (queries, *saved), total in jobs:
                if part := self._block(queries, mask, arrived, piece, owner):
                    of_queries, *of_keys = attention.backward(part, self.scale, *saved)
                    total += of_queries
                    terms = _sum_of_prefixes(terms, torch.cat(of_keys, 3))
            if returning is not None:
                of_both = self._add_returned(of_both, returning, piece - 1)
            returning = self._return(terms, arrived, piece)
        repaid = self._swap([of_guests.to(query.dtype)], self.lent[self.own])
        assert returning is not None
        of_both = self._add_returned(of_both, returning, self.pieces[-1]).to(query.dtype)
        of_query[:, :, kept:] += repaid.wait()[0]
        # Whichever gradients are wanted, all ranks must make the same calls.
        of_query = self._finished(of_query.to(query.dtype), of_both)
        of_key, of_value = tied(of_both, [of_query]).split([key.shape[3], value.shape[3]], 3)
        return of_query, of_key, of_value

    def _return(self, terms: Tensor | None, arrived: Tensor, piece: int) -> Delivery:
        """Start each rank's part of a piece's gradient on its way home."""
        reads, ranks = self._reads(self.own), range(len(self.keys))
        counts = [self._count(rank, piece) * (rank in reads) for rank in ranks]
        samples, heads, width = arrived.shape[2:]
        if terms is None:
            terms = tied(arrived.new_zeros(samples, heads, sum(counts), width), [arrived])
        shape = samples, heads, self._count(self.own, piece), width
        incoming = [[shape] * (self.own in self._reads(rank)) for rank in ranks]
        outgoing = [[part] for part in terms.to(arrived.dtype).split(counts, 2)]
        return Delivery(self.channel, outgoing, incoming, arrived)

    def _add_returned(self, total: Tensor, delivery: Delivery, piece: int) -> Tensor:
        rows = total[:, :, piece * self.width : (piece + 1) * self.width]
        for terms in delivery.wait():
            for term in terms:
                rows += term
        self._maybe_unread += [] if delivery.received.numel() else [delivery.received]
        return total


def _sum_of_prefixes(short: Tensor | None, long: Tensor) -> Tensor:
    """A rank's own queries see the first of the keys that its partner's see."""
    if short is not None:
        long[:, :, : short.shape[2]] += short
    return long


class _Swap:
    """Rows that go to a rank's partner, and those that come from it. Without a channel, none do."""

    def __init__(
        self, channel: Channel | None, partner: int, tensors: Sequence[Tensor], rows: int
    ) -> None:
        self._partner, self._tensors, self.delivery = partner, tensors, None
        if channel is not None:
            shapes = [(*t.shape[:2], rows, *t.shape[3:]) for t in tensors]
            goes = [rank == partner for rank in range(channel.ranks)]
            outgoing, incoming = ([[*side] * to for to in goes] for side in (tensors, shapes))
            self.delivery = Delivery(channel, outgoing, incoming, tensors[0])

    def wait(self) -> Sequence[Tensor]:
        return self.delivery.wait()[self._partner] if self.delivery else self._tensors


class _MaskedRows:
    """Kernels give no useful log-sum-exp for a row whose keys are all masked.

    If a finite mask swallows the scores, one device averages the least masked keys. If it is
    infinite, the result is zero.
    """

    def __init__(self, mask: Tensor | None) -> None:
        self._top = None if mask is None else mask.amax(3).to(compute_dtype(mask.dtype))

    @staticmethod
    def _is_swallowed(top: Tensor) -> Tensor:
        return (top + 16 == top) & (top > -math.inf)

    def in_block(self, block: Block, lse: Tensor) -> Tensor:
        if self._top is None or block.mask is None:
            return lse
        lse = lse.masked_fill(~(block.mask != -math.inf).any(3), -math.inf)
        ties = (block.mask == self._top.unsqueeze(3)).sum(3).to(lse.dtype)
        return torch.where(self._is_swallowed(self._top), ties.log(), lse)

    def at_last(self, result: Tensor, lse: Tensor) -> Partial:
        if self._top is None:
            return result, lse
        is_blind = lse == -math.inf
        lse = torch.where(self._is_swallowed(self._top), self._top, lse).masked_fill(is_blind, 0)
        return result.masked_fill(is_blind.unsqueeze(3), 0), lse
