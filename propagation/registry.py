"""Which rule belongs to which op."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tshard.propagation.call import Call
from tshard.propagation.rule import Part, Rule
from tshard.propagation.schemas import CustomOp, Op, OpPacket, functional_form, schema_of

# None means that this particular call has no rule, and is decomposed or gathered.
RuleFunction = Callable[[Call], Rule | Sequence[Part] | None]
_F = TypeVar("_F", bound=RuleFunction)


class UserRule(NamedTuple):
    function: RuleFunction
    local: Callable[..., Any] | None
    token: str  # Unique, since nothing short of running a function shows what it depends on.


by_name: dict[str, RuleFunction] = {}  # Covers every overload, and the in-place forms.
families: list[tuple[Callable[[Op], bool], RuleFunction]] = []
user_rules: dict[Op, UserRule] = {}
on_change: list[Callable[[], None]] = []  # Lets the layer above drop plans made from old rules.


def rule(names: str) -> Callable[[_F], _F]:
    """Give a rule to ATen ops. Naming them lets the list cover several torch versions."""

    def register(function: _F) -> _F:
        by_name.update(dict.fromkeys(names.split(), function))
        return function

    return register


def family(has_member: Callable[[Op], bool]) -> Callable[[_F], _F]:
    """Give a rule to every op that passes a test and has no rule by name."""

    def register(function: _F) -> _F:
        families.append((has_member, function))
        return function

    return register


def register_rule(
    op: Op | OpPacket | CustomOp, *, local: Callable[..., object] | None = None
) -> Callable[[_F], _F]:
    """Give an op a sharding rule, so that it runs on shards instead of on gathered tensors.

    It decorates a function from a `Call` to a `Rule`. That may return None for a call that has no
    rule. The rule replaces any built-in one. Register it on every rank, and test it with
    `tshard.testing.check_rule`.

    Args:
        op: A custom op, one overload from `torch.ops`, or a packet, which means all its overloads.
        local: Runs on each rank's shards in place of the op, as `local(exchange, *args, **kwargs)`.
            `exchange(tensor)` stacks the tensors of all ranks that share the rule's `exchanged`
            factors, along a new first dim. Without `local` those factors stay whole.

    Returns:
        A decorator, which returns the function unchanged.

    Raises:
        TypeError: If `op` is not an operator, or `local` is not callable.

    Example:
        ```python
        @tshard.register_rule(torch.ops.mylib.row_scale.default)
        def row_scale(call):
            return Rule.einsum("mn,m->mn")
        ```
    """
    overloads = overloads_of(op)
    if not (local is None or callable(local)):
        raise TypeError(f"register_rule: local is a function of the shards, not {local!r}")

    def register(function: _F) -> _F:
        user_rules.update(dict.fromkeys(overloads, UserRule(function, local, uuid.uuid4().hex)))
        for callback in on_change:
            callback()
        return function

    return register


def fingerprint() -> list[str]:
    """Changes whenever a user registers a rule, so that no stored graph outlives one."""
    return [each.token for each in user_rules.values()]


def overloads_of(op: Op | OpPacket | CustomOp) -> list[Op]:
    """The overloads that a user means by a custom op, a packet or an overload."""
    if isinstance(op, CustomOp):
        return [op._opoverload]
    if isinstance(op, OpPacket):
        return [getattr(op, name) for name in op.overloads()]
    if isinstance(op, Op):
        return [op]
    raise TypeError(f"{op!r} is not an operator; pass one from torch.ops or a custom_op")


def find_rule(op: Op) -> RuleFunction | None:
    """The op's rule function: the user's, else the one for its name, else its family's."""
    schema = schema_of(op)
    if op in user_rules:
        return user_rules[op].function
    if schema.outs:
        return None
    if schema.name in by_name:
        return by_name[schema.name]
    functional = functional_form(op) if schema.written else None
    for has_member, function in families:
        if has_member(op) or (functional and has_member(functional)):
            return function
    return None


def parts_of(call: Call) -> Sequence[Part] | None:
    """The call's rule, checked against its tensors; None if it has none."""
    function = find_rule(call.op)
    found = function(call) if function else None
    if not isinstance(found, Rule):
        return found
    written = [len(dims) for dims in found.inputs], [len(dims) for dims in found.outputs]
    actual = [spec.ndim for spec in call.operands], [spec.ndim for spec in call.results]
    if written != actual:
        raise ValueError(
            f"the rule {found} does not fit {call}: it describes tensors with {written[0]} -> "
            f"{written[1]} dims, but they have {actual[0]} -> {actual[1]}"
        )
    if found.exchanged and call.op in user_rules and not user_rules[call.op].local:
        found = found.without(found.exchanged)
    return [Part(found, tuple(range(len(actual[0]))), tuple(range(len(actual[1]))))]
