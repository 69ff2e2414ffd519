"""Which strategies eager mode considers. The cheapest next step is not the cheapest program.

- Follow: shard only a factor that some operand already shards.
- Partial passes through little: only where the rule is linear, and not into a larger result.
- Parameters yield to a batch: where an axis shards both, the parameter is gathered.
- Otherwise parameters stay sharded: a gathered one repeats its work on every rank.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tshard.propagation.choices import combine, count_rows, followed_cuts, partial_choices
from tshard.propagation.placements import REPLICATE, Partial, Placement, Shard
from tshard.propagation.rule import Choice, Part, Rule
from tshard.propagation.spec import Spec, shard_on
from tshard.propagation.strategies import OpStrategy
from tshard.propagation.transfers import transfer_cost

# Combinations of choices are ranked by a per-axis estimate, and this many are planned in full.
_SHORTLIST = 4
_MOST_TRIES = 64  # A bound on the search, since a combination's choices may not go together.
_MOST_KINDS = 4096

# The choices of calls that need no communication, by `_kind_of`. A new length reuses them.
_free_choices: dict[object, list[Choice]] = {}


def shortlist(
    part: Part,
    operands: Sequence[Spec],
    results: Sequence[Spec],
    in_place: bool = False,
    wanted: Spec | None = None,
) -> OpStrategy:
    """The few strategies worth running. `wanted` is a layout to follow for the first result."""
    rule, mesh, layouts = part.rule, operands[0].mesh, [[spec] for spec in operands]
    kind = _kind_of(part, operands, in_place) if wanted is None else None
    known = _free_choices.get(kind)
    if known and (reused := combine(part, known, layouts, results)) and reused.cost < math.inf:
        return OpStrategy([reused])

    # Rank the choices along each axis by itself. An axis is contested if none of its choices is
    # free.
    ranked, contested = [], []
    for axis in range(mesh.ndim):
        choices = _candidates(rule, axis, operands, results, wanted, in_place)
        # One operand must not move, so only the choice that follows it is left.
        if part.kept is not None:
            own = operands[part.kept]
            cuts = [rule.shard(*cut) for cut in followed_cuts(rule, part.kept, own, axis)]
            choices = [c for c in cuts if c.inputs[part.kept] is own.placements[axis]] or cuts
            choices = choices[:1] or [rule.replicate()]
        elif in_place:
            choices = _keeping(choices, operands[0].placements[axis])
        free = next((c for c in choices if _is_free(rule, c, axis, operands)), None)
        if free or len(choices) == 1:
            ranked.append([(0.0, free or choices[0])])
        else:
            contested.append(axis)
            estimates = [(_estimate(rule, c, axis, operands, results), c) for c in choices]
            ranked.append(sorted(estimates, key=lambda entry: entry[0]))

    if kind is not None and not contested:
        if len(_free_choices) >= _MOST_KINDS:
            _free_choices.clear()
        _free_choices[kind] = [options[0][1] for options in ranked]

    # Price the most promising combinations in full.
    strategies = []
    for choices in _cheapest_first(ranked):
        strategy = combine(part, choices, layouts, results)
        if strategy is None or strategy.cost == math.inf:
            continue
        # Where data must move anyway, a new pending reduction is not free either.
        fresh = [a for a in contested if choices[a].factor and rule.reduction in choices[a].outputs]
        if fresh:
            debt = sum(transfer_cost(s, s.replicated(fresh)) for s in strategy.output_specs)
            strategy = replace(strategy, cost=strategy.cost + debt)
        strategies.append(strategy)
        if len(strategies) == _SHORTLIST:
            break
    if not strategies:
        # The axes' favourites clash. One axis's alone cannot, and nor can replicating everything.
        favourites = [options[0][1] for options in ranked]
        for kept in (*range(mesh.ndim), None):
            choices = [c if a == kept else rule.replicate() for a, c in enumerate(favourites)]
            if strategy := combine(part, choices, layouts, results):
                strategies.append(strategy)
    return OpStrategy(strategies)


def _kind_of(part: Part, operands: Sequence[Spec], in_place: bool) -> object:
    """All that the candidates depend on, which leaves out the sizes of dims that are not cut.

    A reused choice must be the one that a search would find, since ranks' caches may differ. None
    if a reduction is pending, because whether that passes depends on all sizes.
    """
    kind: list[object] = [part.rule.key, part.kept, in_place, operands[0].mesh.shape]
    for spec in operands:
        if spec.partial_axes:
            return None
        cut_sizes = [spec.shape[shard_on(spec, axis).dim] for axis in spec.shard_axes]
        kind += spec.placements, spec.ownership, spec.is_parameter, spec.merged_axes, *cut_sizes
    return tuple(kind)


def _candidates(
    rule: Rule,
    axis: int,
    operands: Sequence[Spec],
    results: Sequence[Spec],
    wanted: Spec | None,
    in_place: bool,
) -> list[Choice]:
    """In order of preference among equal costs, which never depends on the operands' order."""
    # The leaders are the tensors whose shards may be followed. See the list atop this file.
    leaders = list(enumerate(operands))
    batches = [(i, spec) for i, spec in leaders if is_batch(spec, axis)]
    has_parameter = any(spec.is_parameter and spec.ownership[axis] for spec in operands)
    if batches and has_parameter:
        leaders = batches
    if wanted is not None:
        leaders.append((len(operands), wanted))
    cuts = {cut for i, spec in leaders for cut in followed_cuts(rule, i, spec, axis)}
    shards = [rule.shard(*cut) for cut in sorted(cuts)]
    if has_parameter and shards and (batches or not in_place):
        return shards
    partials = [
        choice
        for choice in partial_choices(rule, [spec.placements[axis] for spec in operands])
        if stays_small(choice, axis, operands, results)
    ]
    return [*shards, *partials, rule.replicate()]


def is_batch(spec: Spec, axis: int) -> bool:
    """Whether the axis shards the tensor as data parallel does: an activation, by its first dim."""
    shard = spec.placements[axis]
    is_outermost = isinstance(shard, Shard) and (shard.dim, shard.groups) == (0, 1)
    return is_outermost and not spec.is_parameter and axis not in spec.merged_axes


def stays_small(
    choice: Choice, axis: int, operands: Sequence[Spec], results: Sequence[Spec]
) -> bool:
    """Whether a pending reduction passes through without being broadcast, or met by a shard."""
    joined = [s for s, p in zip(operands, choice.inputs, strict=True) if p is not REPLICATE]
    pending = [spec for spec in joined if isinstance(spec.placements[axis], Partial)]
    if not pending or any(spec.ownership[axis] for spec in joined):
        return False
    size = max((spec.numel for spec in results), default=0)
    is_concatenation = size == sum(spec.numel for spec in joined)
    return is_concatenation or size <= max(spec.numel for spec in pending)


def _keeping(choices: list[Choice], placement: Placement) -> list[Choice]:
    """The choices that leave the destination where it is, if there are any."""
    kept = [
        c for c in choices if c.inputs[0] is placement and placement in (c.outputs or c.inputs)[:1]
    ]
    if isinstance(placement, Partial):  # It stays partial only by linearity; else it settles.
        kept = [choice for choice in kept if choice.factor is None]
    return kept or [choice for choice in choices if choice.inputs[0] is REPLICATE][-1:] or choices


def _is_free(rule: Rule, choice: Choice, axis: int, operands: Sequence[Spec]) -> bool:
    """Whether a choice needs no communication along the axis. Narrowing a replica needs none."""
    if choice.factor and choice.factor in rule.exchanged:
        return False
    return all(
        spec.placements[axis] in (placement, REPLICATE)
        or i in rule.unread
        or _cuts_alike(spec, axis, placement)
        for i, (spec, placement) in enumerate(zip(operands, choice.inputs, strict=True))
    )


def _cuts_alike(spec: Spec, axis: int, new: Placement) -> bool:
    """Whether a shard differs from the spec's only in a unit, which an even cut does not show."""
    old = spec.placements[axis]
    if not (isinstance(old, Shard) and isinstance(new, Shard) and spec.axes_of(new.dim) == (axis,)):
        return False
    step = new.groups * spec.mesh.shape[axis] * math.lcm(old.unit, new.unit)
    return old.groups == new.groups and spec.shape[new.dim] % step == 0


def _estimate(
    rule: Rule, choice: Choice, axis: int, operands: Sequence[Spec], results: Sequence[Spec]
) -> float:
    """Roughly the bytes that a choice moves if no other axis changes."""
    ranks = operands[0].mesh.shape[axis]
    volume = 0
    for spec, new in zip(operands, choice.inputs, strict=True):
        old = spec.placements[axis]
        if old is new or old is REPLICATE:
            continue
        if isinstance(old, Partial):
            # A reduce-scatter, or an all-reduce, which sends twice as much.
            volume += spec.largest_shard_bytes * (1 if isinstance(new, Shard) else 2)
        elif isinstance(old, Shard) and isinstance(new, Shard):
            # An all-to-all, unless the two shards are the same but for their unit.
            realigns = old.is_shard(new.dim) and spec.shape[new.dim] % (new.unit * ranks) == 0
            if not (realigns and old.groups == new.groups):
                volume += spec.largest_shard_bytes
        else:
            volume += spec.largest_shard_bytes * ranks  # An all-gather.
    if choice.factor:
        # A result that is left partial will need an all-reduce later.
        pairs = zip(results, choice.outputs, strict=True)
        volume += sum(2 * spec.nbytes for spec, new in pairs if isinstance(new, Partial))
        if choice.factor in rule.exchanged:
            volume += count_rows(rule, operands[0]) * ranks
    return volume * (ranks - 1) / ranks  # A rank does not send its own part.


def _cheapest_first(ranked: list[list[tuple[float, Choice]]]) -> Iterator[list[Choice]]:
    """Combinations of one choice per axis, by rising total estimate."""
    start = (0,) * len(ranked)
    queue, seen = [(0.0, start)], {start}
    for _ in range(_MOST_TRIES):
        if not queue:
            return
        total, picks = heapq.heappop(queue)
        yield [options[pick][1] for options, pick in zip(ranked, picks, strict=True)]
        for axis, (options, pick) in enumerate(zip(ranked, picks, strict=True)):
            after = (*picks[:axis], pick + 1, *picks[axis + 1 :])
            if pick + 1 < len(options) and after not in seen:
                seen.add(after)
                heapq.heappush(queue, (total + options[pick + 1][0] - options[pick][0], after))
