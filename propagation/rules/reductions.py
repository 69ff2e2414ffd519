"""Reductions. Along a sharded dim they leave a pending result, or swap row statistics."""

from __future__ import annotations

import math
from collections.abc import Collection

from tshard.propagation.call import Call
from tshard.propagation.placements import SUM, Partial
from tshard.propagation.registry import rule
from tshard.propagation.rule import Dim, Linear, Rule
from tshard.propagation.rules.dims import (
    LETTERS,
    along,
    broadcast,
    is_exact_cast,
    letters,
    wrap_dims,
)

# How the ranks' results of each op combine. A mean is a sum of weighted means; see `tshard.local`.
_KINDS = {
    name: Partial(reduce_op)
    for reduce_op, names in {
        "sum": "count_nonzero linalg__powsum mean nansum sum",
        "product": "prod",
        "max": "amax any max",
        "min": "all amin min",
    }.items()
    for name in names.split()
}
ELEMENTWISE_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss
    soft_margin_loss
"""
# Ops that add up or multiply many elements. Local forms give their terms in the shard's dtype.
ACCUMULATING = f"""
    _foreach_norm _foreach_powsum linalg__powsum linalg_vector_norm mean nansum nll_loss_forward
    prod sum {ELEMENTWISE_LOSSES}
""".split()


def reduced_dims(call: Call) -> set[int]:
    """The dims that the call reduces, counted from the front."""
    ndim, dim = call.operands[0].ndim, call.get("dim")
    # An empty list means every dim, except to `any` and `all`.
    if dim is None or (dim in ([], ()) and call.schema.name not in ("any", "all")):
        return set(range(ndim))
    return wrap_dims(dim, ndim)


def _after(call: Call, reduced: Collection[int]) -> list[list[Dim]]:
    """The dims of each result."""
    dims = letters(call.operands[0].ndim, reduced)
    return [dims if call.get("keepdim") else [dim for dim in dims if dim]] * len(call.results)


def norm_reduction(order: float) -> Partial | None:
    """How the norms of shards combine into the whole's. Those of a finite negative order do not."""
    if math.isinf(order):
        return Partial("max" if order > 0 else "min")
    return SUM if order == 0 else Partial("norm", order) if order > 0 else None


@rule("all amax amin any count_nonzero linalg__powsum mean nansum prod sum")
def pending(call: Call) -> Rule:
    """Each rank reduces its shard. Along a sharded dim, that is its term of a pending result."""
    name, source = call.schema.name, call.self
    is_linear = name in ("sum", "mean") and is_exact_cast(source.dtype, call.results[0].dtype)
    return Rule(
        [letters(source.ndim)],
        _after(call, reduced_dims(call)),
        reduction=_KINDS[name],
        linear=[Linear((0,))] * is_linear,
    )


@rule("linalg_vector_norm")
def vector_norm(call: Call) -> Rule:
    reduced, reduction = reduced_dims(call), norm_reduction(call.ord)
    dims = letters(call.self.ndim, () if reduction else reduced)
    return Rule([dims], _after(call, reduced), reduction=reduction or SUM)


@rule("max min")
def extreme(call: Call) -> Rule | None:
    """`max` and `min` of everything stay pending. Along a dim they also need the winner's index."""
    if len(call.operands) > 1:
        return None
    return pending(call) if call.get("dim") is None else by_statistics(call)


@rule("argmax argmin logsumexp std std_mean var var_mean")
def by_statistics(call: Call) -> Rule:
    """Reductions whose results do not simply combine, so ranks exchange statistics of each row."""
    reduced, source = reduced_dims(call), call.self
    compares = call.schema.name.endswith(("max", "min"))
    if not (compares or source.dtype.is_floating_point) or source.numel == 0:
        return separately(call)
    exchanged = "".join(LETTERS[dim] for dim in sorted(reduced))
    return Rule([letters(source.ndim)], _after(call, reduced), exchanged=exchanged)


@rule("kthvalue median mode nanmedian")
def separately(call: Call) -> Rule:
    """Reductions that need each row whole."""
    reduced = reduced_dims(call)
    return Rule([letters(call.self.ndim, reduced)], _after(call, reduced))


@rule("topk")
def topk(call: Call) -> Rule:
    ndim = call.self.ndim
    busy = wrap_dims(call.dim, ndim)
    # Candidates carry their indices, so for a large k it is cheaper to gather the rows.
    if not ndim or not 0 < 4 * call.k <= call.self.shape[call.dim]:
        return along(call, busy)
    return Rule([letters(ndim)], [letters(ndim, busy)] * 2, exchanged=LETTERS[call.dim % ndim])


@rule("_log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data")
def softmax(call: Call) -> Rule:
    """Any dim may be sharded. Along the softmax's own, ranks exchange each row's max and sum."""
    ndim = call.operands[0].ndim
    if not ndim or call.operands[0].numel == 0:
        return along(call, wrap_dims(call.dim, ndim))
    dims = letters(ndim)
    return Rule([dims] * len(call.operands), [dims], exchanged=LETTERS[call.dim % ndim])


@rule(ELEMENTWISE_LOSSES)
@rule("binary_cross_entropy_backward huber_loss_backward mse_loss_backward")
@rule("smooth_l1_loss_backward soft_margin_loss_backward")
def elementwise_loss(call: Call) -> Rule | None:
    shape = call.self.shape
    if call.target.shape != shape:
        return None
    dims = letters(len(shape))
    inputs, outputs = (
        [broadcast(spec.shape, dims, shape) for spec in specs]
        for specs in (call.operands, call.results)
    )
    return Rule(inputs, outputs)
