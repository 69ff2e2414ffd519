"""How attention divides its work when the positions of its queries are sharded."""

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

_PRODUCTS = 7  # Of the size of the scores: two in forward and five in backward.


class Way(Enum):
    TRADE = auto()  # Each rank gets all positions of some heads.
    PASS = auto()  # Queries stay, and keys and values come by piece after piece.
    STAY = auto()  # Queries stay, and every rank has all keys and values.


class Division(NamedTuple):
    way: Way
    inputs: tuple[Spec, ...]  # Of query, key, value and any mask.
    result: Spec
    divided_axes: tuple[int, ...]  # Along these, a replicated input's gradient is a sum.
    seconds: float


def _rule(operands: Sequence[Spec]) -> Rule:
    """By sample `b`, key/value head `h`, the query heads `r` that share one, and query `s`."""
    (batch, heads, length, _), shared = operands[0].shape, operands[1].shape[1]
    sizes = {"h": shared, "r": heads // shared}
    by_head: Dim = [name for name, size in sizes.items() if size > 1]
    query: list[Dim] = ["b", by_head, "s", ""]
    key: list[Dim] = ["b", "h" * (shared > 1), "", ""]
    masks = [broadcast(mask.shape, query, (batch, heads, length, 0)) for mask in operands[3:]]
    return Rule([query, key, key, *masks], [query], sizes)


def home_of(query: Spec) -> Layout:
    """Where the result goes, so that the layers after it stay sharded as those before."""
    return query.replicated((*query.partial_axes, *query.axes_of(3))).placements


def _by_heads(
    rule: Rule, factor: str, choices: Sequence[Choice], axes: Sequence[int], query: Spec
) -> list[Choice]:
    """The `axes` divide the heads that other axes left a rank, so nothing crosses those."""
    others = [axis for axis, choice in enumerate(choices) if choice is rule.shard(factor)]
    size, count = rule.sizes[factor], query.mesh.count(others)
    outer, inner = (size // count, count) if size % count == 0 else (1, 1)
    changed = dict.fromkeys(others, rule.shard(factor, 1, outer))
    changed |= dict.fromkeys(axes, rule.shard(factor, inner))
    return [changed.get(axis, choice) for axis, choice in enumerate(choices)]


@lru_cache(maxsize=1024)
def divide(operands: tuple[Spec, ...], is_causal: bool, may_stay: bool) -> Division | None:
    """The quickest way, counting backward too. `may_stay` is false if queries must be traded."""
    options = divisions(operands, is_causal, may_stay)
    return min(options, key=lambda option: option.seconds, default=None)


def divisions(operands: tuple[Spec, ...], is_causal: bool, may_stay: bool) -> list[Division]:
    query, key, value = operands[:3]
    mesh, axes, rule = query.mesh, query.axes_of(2), _rule(operands)
    result = Spec(mesh, (*query.shape[:3], value.shape[3]), None, query.dtype, query.strides)
    part = Part(rule, tuple(range(len(operands))), (0,))
    elsewhere = [spec.without_terms().replicated(axes) for spec in operands]
    choices = shortlist(part, elsewhere, [result]).best.choices
    choices = tuple(rule.replicate() if choice.factor == "s" else choice for choice in choices)
    flops = _PRODUCTS * query.numel * key.shape[2] * (1 if is_causal else 2)

    def priced(way: Way, found: Strategy | None, more: float = 0.0) -> list[Division]:
        if found is None:
            return []
        (made,), inputs = found.output_specs, found.input_specs
        seconds = 2 * (found.cost + transfer_cost(made, made.with_placements(home_of(query))))
        seconds += compute_seconds(flops * inputs[0].largest_shard_bytes / query.nbytes, query)
        divided = tuple(axis for axis, choice in enumerate(found.choices) if choice.factor)
        return [Division(way, inputs, made, divided, seconds + more)]

    layouts, options = [[spec] for spec in operands], []
    for factor in (name for name in "hr" if rule.sizes[name] > 1):
        traded = _by_heads(rule, factor, choices, axes, query)
        options += priced(Way.TRADE, combine(part, traded, layouts, [result]))
    rows = rule.shard("s")
    if may_stay and not is_causal and not key.axes_of(2):
        staying = [rows if axis in axes else choice for axis, choice in enumerate(choices)]
        options += priced(Way.STAY, combine(part, staying, layouts, [result]))
    elif may_stay and (query.shape[2] == key.shape[2] or not is_causal):
        cut = rows._replace(inputs=(rows.inputs[0], Shard(2), Shard(2), *rows.inputs[3:]))
        passing = [cut if axis in axes else choice for axis, choice in enumerate(choices)]
        if found := combine(part, passing, layouts, [result]):
            # Keys and values travel twice, and their gradients once.
            ranks, link = mesh.count(axes), mesh.link(axes)
            piece = sum(s.largest_shard_bytes for s in found.input_specs[1:3]) * (ranks - 1) / ranks
            options += priced(Way.PASS, found, 3 * ranks * link.seconds(piece, "all_gather"))
    return options
