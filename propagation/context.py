"""Context parallel: choosing how attention runs when its queries are sharded by position.

Over n ranks the queries are [B, H, S/n, D]. Each method of `ContextParallelMethod` that can run the
call is priced, for forward and backward together, and the quickest is taken.
`tshard.parallel.context` runs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from tshard.propagation.choices import combine
from tshard.propagation.graph.costs import compute_seconds
from tshard.propagation.placements import Layout, Shard
from tshard.propagation.policy import shortlist
from tshard.propagation.rule import Choice, Dim, Part, Rule
from tshard.propagation.rules.dims import broadcast
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import Strategy
from tshard.propagation.transfers import transfer_cost

# Matrix products as large as the scores: QK^T and PV in forward; QK^T again, dV, dP, dQ and dK in
# backward.
_PRODUCTS = 7


class ContextParallelMethod(Enum):
    """How attention runs when the sequence is sharded over n ranks. The cost model chooses."""

    ULYSSES = auto()  # All-to-all from [B, H, S/n, D] to [B, H/n, S, D], attend, and back.
    CHUNKED_ALL_GATHER = auto()  # K and V arrive in chunks, overlapped; merged by log-sum-exp.
    REPLICATED_KV = auto()  # K and V are whole on every rank already, so each attends once.


class AttentionStrategy(NamedTuple):
    """One method for an attention call, with the layouts that it needs and what it costs."""

    method: ContextParallelMethod
    inputs: tuple[Spec, ...]  # Of query, key, value and any mask.
    result: Spec
    divided_axes: tuple[int, ...]  # Along these, a replicated input's gradient is a sum.
    seconds: float  # Predicted, for forward and backward.


def _rule(operands: Sequence[Spec]) -> Rule:
    """Attention's rule: by sample `b`, key/value head `h`, query head `r` within it, and query `s`.

    With grouped-query attention, `r` query heads share each key/value head. The keys' positions are
    not a factor: every query needs all of them.
    """
    (batch, heads, length, _), kv_heads = operands[0].shape, operands[1].shape[1]
    sizes = {"h": kv_heads, "r": heads // kv_heads}
    by_head: Dim = [name for name, size in sizes.items() if size > 1]
    query: list[Dim] = ["b", by_head, "s", ""]
    key: list[Dim] = ["b", "h" * (kv_heads > 1), "", ""]
    masks = [broadcast(mask.shape, query, (batch, heads, length, 0)) for mask in operands[3:]]
    return Rule([query, key, key, *masks], [query], sizes)


def result_layout(query: Spec) -> Layout:
    """The layout in which the result is returned, so that later layers stay sharded as earlier
    ones.

    It is the query's, without pending reductions and with the head dim whole.
    """
    return query.replicated((*query.partial_axes, *query.axes_of(3))).placements


def _shard_heads(
    rule: Rule, factor: str, choices: Sequence[Choice], axes: Sequence[int], query: Spec
) -> list[Choice]:
    """Ulysses' choice for each mesh axis: the sequence's `axes` shard the head `factor` instead.

    Tensor parallel may already shard that factor along other axes. The `axes` then divide only the
    heads that those left a rank, so that the all-to-all does not cross them.
    """
    others = [axis for axis, choice in enumerate(choices) if choice is rule.shard(factor)]
    size, count = rule.sizes[factor], query.mesh.count(others)
    outer, inner = (size // count, count) if size % count == 0 else (1, 1)
    changed = dict.fromkeys(others, rule.shard(factor, 1, outer))
    changed |= dict.fromkeys(axes, rule.shard(factor, inner))
    return [changed.get(axis, choice) for axis, choice in enumerate(choices)]


@lru_cache(maxsize=1024)
def choose_strategy(
    operands: tuple[Spec, ...], is_causal: bool, queries_may_stay: bool
) -> AttentionStrategy | None:
    """The quickest strategy, counting backward too, or None if no method can run the call.

    Args:
        operands: The specs of query, key, value and any mask, each with four dims.
        is_causal: Whether a query sees only the keys up to its own position.
        queries_may_stay: False if only Ulysses can run the call, as with dropout.
    """
    options = attention_strategies(operands, is_causal, queries_may_stay)
    return min(options, key=lambda option: option.seconds, default=None)


def attention_strategies(
    operands: tuple[Spec, ...], is_causal: bool, queries_may_stay: bool
) -> list[AttentionStrategy]:
    """Every strategy that can run the call. The arguments are those of `choose_strategy`."""
    query, key, value = operands[:3]
    mesh, axes, rule = query.mesh, query.axes_of(2), _rule(operands)
    result = Spec(mesh, (*query.shape[:3], value.shape[3]), None, query.dtype, query.strides)
    part = Part(rule, tuple(range(len(operands))), (0,))
    # The other mesh axes do what eager mode would if the sequence were whole.
    elsewhere = [spec.without_terms().replicated(axes) for spec in operands]
    choices = shortlist(part, elsewhere, [result]).best.choices
    choices = tuple(rule.replicate() if choice.factor == "s" else choice for choice in choices)
    # A product takes a multiply and an add for each term. A causal mask skips half of them.
    flops = _PRODUCTS * query.numel * key.shape[2] * (1 if is_causal else 2)

    def priced(
        method: ContextParallelMethod, found: Strategy | None, extra_seconds: float = 0.0
    ) -> list[AttentionStrategy]:
        if found is None:
            return []
        (made,), inputs = found.output_specs, found.input_specs
        result_seconds = transfer_cost(made, made.with_placements(result_layout(query)))
        seconds = 2 * (found.cost + result_seconds)  # Backward makes each move in reverse.
        busiest_flops = flops * inputs[0].largest_shard_bytes / query.nbytes
        seconds += compute_seconds(busiest_flops, query)
        divided = tuple(axis for axis, choice in enumerate(found.choices) if choice.factor)
        return [AttentionStrategy(method, inputs, made, divided, seconds + extra_seconds)]

    layouts, options = [[spec] for spec in operands], []
    # Ulysses can shard the key/value heads, or the query heads that share one.
    for factor in (name for name in "hr" if rule.sizes[name] > 1):
        by_heads = _shard_heads(rule, factor, choices, axes, query)
        options += priced(ContextParallelMethod.ULYSSES, combine(part, by_heads, layouts, [result]))
    # In the other two methods, each rank keeps its queries.
    rows = rule.shard("s")
    if queries_may_stay and not is_causal and not key.axes_of(2):
        by_queries = [rows if axis in axes else choice for axis, choice in enumerate(choices)]
        options += priced(
            ContextParallelMethod.REPLICATED_KV, combine(part, by_queries, layouts, [result])
        )
    elif queries_may_stay and (query.shape[2] == key.shape[2] or not is_causal):
        # The rule would replicate keys and values. Here they stay sharded by position too.
        cut = rows._replace(inputs=(rows.inputs[0], Shard(2), Shard(2), *rows.inputs[3:]))
        by_positions = [cut if axis in axes else choice for axis, choice in enumerate(choices)]
        if found := combine(part, by_positions, layouts, [result]):
            ranks, link = mesh.count(axes), mesh.link(axes)
            kv_bytes = sum(spec.largest_shard_bytes for spec in found.input_specs[1:3])
            chunk_seconds = link.seconds(kv_bytes * (ranks - 1) / ranks, "all_gather")
            # There is a chunk for each rank, and each travels three times: keys and values in
            # forward and in backward, and their gradients.
            gather_seconds = 3 * ranks * chunk_seconds
            options += priced(ContextParallelMethod.CHUNKED_ALL_GATHER, found, gather_seconds)
    return options
