"""Context parallel by chunked all-gather of keys and values, on one rank's plain shards.

Each of n ranks holds queries [B, H, S/n, D], and keys and values [B, H_kv, S/n, D]. The queries
stay where they are. A rank first attends to its own keys, and then to the other ranks', which
arrive in at most n chunks. A chunk is 1/n of *every* rank's shard, so it is about as large as one
shard, and the next one travels while this one is computed. The results over the chunks are merged
by their log-sum-exp (`lse`, [B, H, S/n]), as flash attention merges its tiles.

    forward    for each chunk, an all-gather of K and V: [S/n^2, B, H_kv, D + D_v] from each rank
    backward   the same all-gathers, and for each chunk an all-to-all of its dK and dV

This is not ring attention: no shard goes from neighbour to neighbour.

Note [Load balancing]
Under a causal mask a later rank sees more keys, and so has more to do. So rank n-1-i pairs with
rank i, and hands it its last queries until both have as much work. The early rank attends with
these *guest* queries to all keys before the late rank's own. Forward then has three more
all-to-alls (queries out; result and lse back), and so has backward (query, gradient and result out;
lse out; dQ back). A causal call has no `mask`, so guests never need one.

Note [Unread collectives]
A compiled graph drops a collective whose result it never reads. If it did so on only some ranks,
the others would hang. So whatever a rank may leave unread is `tied` to a tensor that it returns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from tshard._torch import attention
from tshard._torch.attention import AttentionChunk
from tshard.comm.collectives import Channel
from tshard.kernels.attention import merge
from tshard.kernels.backend import compute_dtype
from tshard.transfer.parcels import Delivery, start_gather, tied

# Attention over some of the keys: the result [B, H, queries, D_v], and its lse [B, H, queries].
ChunkResult = tuple[Tensor, Tensor]


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class ChunkedAllGather:
    """One attention call, as one rank sees it. Nothing in it waits for the device on the host.

    Args:
        channel: The ranks that share the sequence, in the order of their positions.
        query_lengths: How many queries each of them holds.
        key_lengths: How many keys each of them holds.
        is_causal: Whether a query sees only the keys up to its own position.
        scale: What the scores are multiplied by before the softmax.
    """

    def __init__(
        self,
        channel: Channel,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        is_causal: bool,
        scale: float,
    ) -> None:
        self.channel, self.is_causal, self.scale = channel, is_causal, scale
        self.rank, self.ranks = channel.mesh.position(channel.axes), len(key_lengths)
        self.key_lengths = key_lengths
        self.key_starts = [0, *accumulate(key_lengths)]  # Each shard's place in the sequence.
        self.chunk_width = _ceil_div(max(key_lengths), self.ranks)  # Keys from each rank.
        self.chunks = range(_ceil_div(max(key_lengths), self.chunk_width))

        # See Note [Load balancing].
        self.handed_over = [0] * self.ranks  # How many queries each rank gives its partner.
        if is_causal:
            for late in range(self.ranks // 2, self.ranks):
                self.handed_over[late] = self._queries_to_hand_over(late, query_lengths)
        self.partner = self._partner_of(self.rank)
        self.kept = query_lengths[self.rank] - self.handed_over[self.rank]
        self._maybe_unread: list[Tensor] = []  # See Note [Unread collectives].

    def _partner_of(self, rank: int) -> int:
        return self.ranks - 1 - rank

    def _queries_to_hand_over(self, late: int, query_lengths: Sequence[int]) -> int:
        """How many of a late rank's queries its partner must take for both to work as much."""
        early = self._partner_of(late)
        # Work is counted in pairs of a query and an earlier rank's key.
        late_work = query_lengths[late] * self.key_starts[late]
        early_work = query_lengths[early] * self.key_starts[early]
        # A query that moves takes its work from one side and adds it to the other.
        gain_per_query = 2 * self.key_starts[late]
        return max(late_work - early_work, 0) // max(gain_per_query, 1)

    def _visible_ranks(self, rank: int) -> list[int]:
        """The other ranks whose keys a rank's queries see."""
        later = () if self.is_causal else range(rank + 1, self.ranks)
        return [*range(rank), *later]

    def _ranks_read_by(self, rank: int) -> list[int]:
        """The ranks whose keys a rank works on, for its own queries or for its guests."""
        partner = self._partner_of(rank)
        # Guests come from a later rank, so they see all that this rank's own queries see.
        return self._visible_ranks(partner if self.handed_over[partner] else rank)

    def _keys_in_chunk(self, rank: int, chunk: int) -> int:
        """How many of a rank's keys a chunk holds. The rest of its `chunk_width` is padding."""
        remaining = self.key_lengths[rank] - chunk * self.chunk_width
        return min(max(remaining, 0), self.chunk_width)

    def _positions_of(self, chunk: int) -> slice:
        """Where a chunk's keys lie in each rank's shard."""
        return slice(chunk * self.chunk_width, (chunk + 1) * self.chunk_width)

    def _gather_chunks(self, key: Tensor, value: Tensor) -> Iterator[Tensor]:
        """Each chunk in turn, as [n, chunk_width, B, H_kv, D + D_v].

        The first all-gather starts at once, and each later one when the one before it has arrived.
        """

        def start(chunk: int) -> Callable[[], Tensor]:
            positions = self._positions_of(chunk)
            # Positions go first, so that a rank's keys without their padding are one run of memory.
            part = torch.cat([t[:, :, positions].permute(2, 0, 1, 3) for t in (key, value)], 3)
            # An all-gather takes only equal parts. `F.pad` counts dims from the last.
            padding = (0, 0) * 3 + (0, self.chunk_width - len(part))
            return start_gather(self.channel, F.pad(part, padding))

        def in_turn(wait: Callable[[], Tensor]) -> Iterator[Tensor]:
            for chunk in self.chunks:
                gathered = wait()
                if chunk + 1 in self.chunks:
                    wait = start(chunk + 1)  # It travels while the caller computes.
                yield gathered

        return in_turn(start(0))

    def _remote_inputs(
        self, query: Tensor, mask: Tensor | None, gathered: Tensor, chunk: int, owner: int
    ) -> AttentionChunk | None:
        """The rank `owner`'s queries with the keys of a chunk that they see, if they see any."""
        counts = {
            rank: count
            for rank in self._visible_ranks(owner)
            if (count := self._keys_in_chunk(rank, chunk))
        }
        if not counts or not query.shape[2]:
            return None
        unpadded = [gathered[rank, :count] for rank, count in counts.items()]
        key_value = torch.cat(unpadded).permute(1, 2, 0, 3)  # [B, H_kv, keys, D + D_v]
        if mask is not None:  # It has a column for every key of the sequence.
            offset = chunk * self.chunk_width
            columns = [mask.narrow(3, self.key_starts[r] + offset, n) for r, n in counts.items()]
            mask = torch.cat(columns, 3)
        head_dim = query.shape[3]
        return AttentionChunk(query, key_value[..., :head_dim], key_value[..., head_dim:], mask)

    def _local_inputs(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> AttentionChunk:
        """This rank's queries with its own keys: the only pairs that a causal mask cuts through."""
        if mask is not None:
            mask = mask.narrow(3, self.key_starts[self.rank], self.key_lengths[self.rank])
        return AttentionChunk(query, key, value, mask, self.is_causal)

    def _swap_with_partner(self, tensors: Sequence[Tensor], incoming_rows: int) -> _PartnerSwap:
        """Start sending tensors to the partner, and receiving the like with so many rows."""
        channel = self.channel if any(self.handed_over) else None
        swap = _PartnerSwap(channel, self.partner, tensors, incoming_rows)
        if swap.delivery:
            self._maybe_unread.append(swap.delivery.received)
        return swap

    def _tie_unread(self, result: Tensor, *others: Tensor) -> Tensor:
        """`result`, made to depend on the collectives so far. See Note [Unread collectives]."""
        unread, self._maybe_unread = self._maybe_unread, []
        return tied(result, [*others, *unread])

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> ChunkResult:
        """Attention of this rank's queries over all keys. `mask` is added to the scores."""
        kept, guest_count = self.kept, self.handed_over[self.partner]
        # Start the collectives, and attend to this rank's own keys while they run.
        arriving_guests = self._swap_with_partner([query[:, :, kept:]], guest_count)
        chunks = self._gather_chunks(key, value)
        masked_rows = _MaskedRows(mask)

        def attend(inputs: AttentionChunk) -> ChunkResult:
            result, lse = attention.forward(inputs, self.scale)
            return result, masked_rows.correct_chunk(inputs, lse)

        result, lse = attend(self._local_inputs(query, key, value, mask))
        (guests,) = arriving_guests.wait()

        # Merge each chunk into two running results. An lse of -inf means "no keys yet".
        for_kept = result[:, :, :kept], lse[:, :, :kept]
        for_guests = (
            result.new_zeros(*guests.shape[:3], result.shape[3]),
            lse.new_full(guests.shape[:3], -math.inf),
        )
        for chunk, gathered in enumerate(chunks):
            if inputs := self._remote_inputs(query[:, :, :kept], mask, gathered, chunk, self.rank):
                for_kept = merge(*for_kept, *attend(inputs))
            else:
                lse = tied(lse, [gathered])  # See Note [Unread collectives].
            if inputs := self._remote_inputs(guests, None, gathered, chunk, self.partner):
                for_guests = merge(*for_guests, *attend(inputs))

        # Send the guests' results back. Result and lse differ in dtype, so they travel apart.
        returning = [
            self._swap_with_partner([tensor], self.handed_over[self.rank])
            for tensor in (for_guests[0].to(query.dtype), for_guests[1])
        ]
        # The queries that were handed over met this rank's keys here, and earlier keys there.
        for_handed_over = merge(
            result[:, :, kept:], lse[:, :, kept:], *(swap.wait()[0] for swap in returning)
        )
        result = torch.cat([for_kept[0].to(query.dtype), for_handed_over[0].to(query.dtype)], 2)
        result = self._tie_unread(result, lse)
        return masked_rows.correct_merged(result, torch.cat([for_kept[1], for_handed_over[1]], 2))

    def backward(
        self, local: AttentionChunk, gradient: Tensor, result: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """dQ, dK and dV of this rank's shards, given `forward`'s arguments and what it returned.

        The other ranks' keys and values were not saved, so they are gathered again.
        """
        query, key, value, mask, _ = local
        kept, guest_count = self.kept, self.handed_over[self.partner]
        sum_dtype = compute_dtype(query.dtype)  # Sums of 16-bit terms are kept in fp32.

        # Start the collectives. The lse has a dtype of its own, so it travels apart.
        per_query = query, gradient, result, lse
        outgoing = [tensor[:, :, kept:] for tensor in per_query]
        arriving_guests = [
            self._swap_with_partner(part, guest_count) for part in (outgoing[:3], outgoing[3:])
        ]
        chunks = self._gather_chunks(key, value)

        # Meanwhile, the terms from this rank's own keys.
        local_grads = attention.backward(
            self._local_inputs(query, key, value, mask), self.scale, gradient, result, lse
        )
        grad_query = local_grads[0].to(sum_dtype)
        grad_kv = torch.cat(local_grads[1:], 3).to(sum_dtype)  # [B, H_kv, S/n, D + D_v]
        guests = [tensor for swap in arriving_guests for tensor in swap.wait()]
        grad_guests = torch.zeros_like(guests[0], dtype=sum_dtype)

        # Each entry: whose queries they are, their part of `per_query`, and where their dQ adds up.
        query_sets = [
            (self.rank, [tensor[:, :, :kept] for tensor in per_query], grad_query[:, :, :kept]),
            (self.partner, guests, grad_guests),
        ]
        in_flight = None  # The all-to-all of the previous chunk's dK and dV.
        for chunk, gathered in enumerate(chunks):
            grad_chunk = None
            for owner, (queries, *saved), grad_queries in query_sets:
                if inputs := self._remote_inputs(queries, mask, gathered, chunk, owner):
                    query_term, *kv_terms = attention.backward(inputs, self.scale, *saved)
                    grad_queries += query_term
                    grad_chunk = _add_prefix(grad_chunk, torch.cat(kv_terms, 3))
            if in_flight is not None:
                grad_kv = self._add_received_grads(grad_kv, in_flight, chunk - 1)
            in_flight = self._send_grads_to_owners(grad_chunk, gathered, chunk)

        returning = self._swap_with_partner(
            [grad_guests.to(query.dtype)], self.handed_over[self.rank]
        )
        assert in_flight is not None
        grad_kv = self._add_received_grads(grad_kv, in_flight, self.chunks[-1]).to(query.dtype)
        grad_query[:, :, kept:] += returning.wait()[0]

        # Whichever gradients are wanted, all ranks must make the same calls. So each gradient is
        # tied to the others. See Note [Unread collectives].
        grad_query = self._tie_unread(grad_query.to(query.dtype), grad_kv)
        grad_key, grad_value = tied(grad_kv, [grad_query]).split([key.shape[3], value.shape[3]], 3)
        return grad_query, grad_key, grad_value

    def _send_grads_to_owners(self, grads: Tensor | None, gathered: Tensor, chunk: int) -> Delivery:
        """Start the all-to-all that takes a chunk's dK and dV to the ranks that hold those keys.

        `grads` is [B, H_kv, keys, D + D_v] for the keys that this rank read, in rank order, or None
        if it computed nothing with this chunk.
        """
        ranks, read = range(self.ranks), self._ranks_read_by(self.rank)
        counts = [self._keys_in_chunk(rank, chunk) if rank in read else 0 for rank in ranks]
        batch, heads, features = gathered.shape[2:]
        if grads is None:  # The owners still expect a term.
            grads = tied(gathered.new_zeros(batch, heads, sum(counts), features), [gathered])
        shape = batch, heads, self._keys_in_chunk(self.rank, chunk), features
        incoming = [[shape] if self.rank in self._ranks_read_by(rank) else [] for rank in ranks]
        outgoing = [[part] for part in grads.to(gathered.dtype).split(counts, 2)]
        return Delivery(self.channel, outgoing, incoming, gathered)

    def _add_received_grads(self, grad_kv: Tensor, delivery: Delivery, chunk: int) -> Tensor:
        """Wait for the other ranks' terms of a chunk's dK and dV, and add them in place."""
        rows = grad_kv[:, :, self._positions_of(chunk)]
        for terms in delivery.wait():
            for term in terms:
                rows += term
        if not delivery.received.numel():
            self._maybe_unread.append(delivery.received)
        return grad_kv


def _add_prefix(short: Tensor | None, long: Tensor) -> Tensor:
    """Add gradients in place to the first keys of `long`.

    A rank's own queries see only the first of the keys that its guests see.
    """
    if short is not None:
        long[:, :, : short.shape[2]] += short
    return long


class _PartnerSwap:
    """An all-to-all in which each rank exchanges rows [B, H, rows, ...] with its partner alone.

    Without a channel no rank hands over queries. Nothing is sent then, and the tensors, which have
    no rows, stand for what would arrive.
    """

    def __init__(
        self, channel: Channel | None, partner: int, tensors: Sequence[Tensor], incoming_rows: int
    ) -> None:
        self._partner, self._tensors, self.delivery = partner, tensors, None
        if channel is not None:
            ranks = range(channel.ranks)
            shapes = [(*t.shape[:2], incoming_rows, *t.shape[3:]) for t in tensors]
            outgoing = [tensors if rank == partner else [] for rank in ranks]
            incoming = [shapes if rank == partner else [] for rank in ranks]
            self.delivery = Delivery(channel, outgoing, incoming, tensors[0])

    def wait(self) -> Sequence[Tensor]:
        """The partner's tensors."""
        return self.delivery.wait()[self._partner] if self.delivery else self._tensors


class _MaskedRows:
    """Corrects the lse of queries whose keys are all masked, for which kernels give no useful one.

    One device gives such a row zeros if the mask is -inf. A huge finite mask, such as `finfo.min`,
    instead swallows the scores in rounding, so that the row averages its least masked keys.
    """

    def __init__(self, mask: Tensor | None) -> None:
        # The mask's largest value in each row, over the keys of all ranks.
        self._row_max = None if mask is None else mask.amax(3).to(compute_dtype(mask.dtype))

    @staticmethod
    def _swallows_scores(row_max: Tensor) -> Tensor:
        """Where the mask is finite, but so large that adding a score (16, say) changes nothing."""
        return (row_max + 16 == row_max) & (row_max > -math.inf)

    def correct_chunk(self, inputs: AttentionChunk, lse: Tensor) -> Tensor:
        """A chunk's lse, such that merging gives the chunk its right weight."""
        if self._row_max is None or inputs.mask is None:
            return lse
        sees_a_key = (inputs.mask != -math.inf).any(3)
        lse = lse.masked_fill(~sees_a_key, -math.inf)
        # In a row that averages, a chunk counts by how many of the least masked keys it has.
        least_masked = (inputs.mask == self._row_max.unsqueeze(3)).sum(3).to(lse.dtype)
        return torch.where(self._swallows_scores(self._row_max), least_masked.log(), lse)

    def correct_merged(self, result: Tensor, lse: Tensor) -> ChunkResult:
        """The result as one device gives it, with a finite lse for backward to subtract."""
        if self._row_max is None:
            return result, lse
        sees_no_key = lse == -math.inf
        lse = torch.where(self._swallows_scores(self._row_max), self._row_max, lse)
        lse = lse.masked_fill(sees_no_key, 0)
        return result.masked_fill(sees_no_key.unsqueeze(3), 0), lse
