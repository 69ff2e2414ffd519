"""Foreach ops and fused optimizers: one rule for each element of their lists."""

from __future__ import annotations

import torch

from tshard.propagation.call import Call
from tshard.propagation.placements import SUM, Partial
from tshard.propagation.registry import family, rule
from tshard.propagation.rule import Part, Rule
from tshard.propagation.rules.dims import letters
from tshard.propagation.rules.pointwise import elementwise, is_pointwise
from tshard.propagation.rules.reductions import norm_reduction
from tshard.propagation.schemas import Op, schema_of


def is_pointwise_foreach(op: Op) -> bool:
    name = schema_of(op).name
    packet = getattr(torch.ops.aten, name.removeprefix("_foreach_"), None)
    if packet is None or not name.startswith("_foreach_"):
        return False
    return any(is_pointwise(getattr(packet, overload)) for overload in packet.overloads())


@family(is_pointwise_foreach)
@rule(
    "_amp_foreach_non_finite_check_and_unscale _fused_adagrad _fused_adam _fused_adamw _fused_sgd"
)
def each_pointwise(call: Call) -> list[Part] | None:
    """One elementwise rule for each index of the lists, so each parameter keeps its own layout."""
    # The indices of the operands that belong to each argument.
    columns: dict[str, list[int]] = {}
    for operand, name in enumerate(call.owners):
        columns.setdefault(name, []).append(operand)
    lists = [column for name, column in columns.items() if isinstance(call.given[name], list)]
    if len(set(map(len, lists))) != 1:
        return None
    # A lone tensor, such as a learning rate, goes whole to every element.
    shared = [column[0] for column in columns.values() if column not in lists]
    returned = () if call.written else call.results  # Spares an optimizer step the meta kernels.
    if returned and len(returned) != len(lists[0]):
        return None
    parts = []
    for i, own in enumerate(zip(*lists, strict=True)):
        bare = elementwise([call.operands[j] for j in own], returned[i : i + 1])
        inputs = [*bare.inputs, *([""] * call.operands[j].ndim for j in shared)]
        parts.append(Part(Rule(inputs, bare.outputs), (*own, *shared), (i,) * bool(returned)))
    return parts


@rule("_foreach_max _foreach_norm _foreach_powsum")
def each_reduced(call: Call) -> list[Part] | None:
    """Each tensor reduces to a scalar of its own, which is pending if the tensor is sharded."""
    name = call.schema.name
    kinds = {"_foreach_max": Partial("max"), "_foreach_powsum": SUM}
    reduction = kinds.get(name) or norm_reduction(call.ord)
    if reduction is None:
        return None
    return [
        Part(Rule([letters(spec.ndim)], [[]], reduction=reduction), (i,), (i,))
        for i, spec in enumerate(call.operands)
    ]
