"""Sharding propagation: layouts, rules, strategies, costs and transfer plans.

This layer needs no data and no process group. For one call of an op, it works in this order:

    call, spec     describe the call, with a `Spec` in place of each tensor
    registry       finds the op's `Rule`, from `rules/` or from the user
    choices        lists what the rule allows along each mesh axis; one for each is a `Strategy`
    policy         keeps the few strategies that eager mode should consider
    transfers      prices the redistributions that each strategy needs
    propagate      picks the cheapest

`graph/` makes the same choice for all ops of a training step at once.
"""

from tshard.propagation import rules as rules
from tshard.propagation.call import Call
from tshard.propagation.factors import LayoutError
from tshard.propagation.placements import Partial, Placement, Replicate, Shard
from tshard.propagation.profiles import CPU, H100_NVLINK, INFINIBAND, CostProfile, Link
from tshard.propagation.propagate import Selection, op_strategy, rule_strategy, select_strategy
from tshard.propagation.registry import register_rule
from tshard.propagation.rule import Linear, Rule, classify_einsum
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import OpStrategy, Strategy, StrategyType, TupleStrategy
from tshard.propagation.topology import Topology
from tshard.propagation.transfers import TransferPlan, plan_transfer, transfer_cost

__all__ = [
    "CPU",
    "H100_NVLINK",
    "INFINIBAND",
    "Call",
    "CostProfile",
    "LayoutError",
    "Linear",
    "Link",
    "OpStrategy",
    "Partial",
    "Placement",
    "Replicate",
    "Rule",
    "Selection",
    "Shard",
    "Spec",
    "Strategy",
    "StrategyType",
    "Topology",
    "TransferPlan",
    "TupleStrategy",
    "classify_einsum",
    "op_strategy",
    "plan_transfer",
    "register_rule",
    "rule_strategy",
    "select_strategy",
    "transfer_cost",
]
