"""Which rule belongs to which op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tshard.propagation.call import Call
from tshard.propagation.rule import Part, Rule
from tshard.propagation.schemas import CustomOp, Op, OpPacket, functional_form, schema_of

# None means that this particular call has no rule, and is decomposed or gathered.
RuleFunction = Callable[[Call], Rule | Sequence[Part] | None]
_F = TypeVar("_F", bound=RuleFunction)

by_name: dict[str, RuleFunction] = {}  # Covers every overload, and the in-place forms.
families: list[tuple[Callable[[Op], bool], RuleFunction]] = []
_by_overload: dict[Op, RuleFunction] = {}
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


def register_rule(op: Op | OpPacket | CustomOp) -> Callable[[_F], _F]:
    """Decorate a function from a `Call` to a `Rule` to make it the rule of `op`."""
    overloads = overloads_of(op)

    def register(function: _F) -> _F:
        _by_overload.update(dict.fromkeys(overloads, function))
        for callback in on_change:
            callback()
        return function

    return register


def fingerprint() -> list[str]:
    """Changes when the rules that users have registered do."""
    codes = {op: getattr(function, "__code__", None) for op, function in _by_overload.items()}
    texts = {
        op: [c for c in code.co_consts if type(c) is str] for op, code in codes.items() if code
    }
    return sorted(f"{op} {code and code.co_code!r} {texts.get(op)}" for op, code in codes.items())


def overloads_of(op: Op | OpPacket | CustomOp) -> list[Op]:
    if isinstance(op, CustomOp):
        return [op._opoverload]
    if isinstance(op, OpPacket):
        return [getattr(op, name) for name in op.overloads()]
    if isinstance(op, Op):
        return [op]
    raise TypeError(f"{op!r} is not an operator; pass one from torch.ops or a custom_op")


def find_rule(op: Op) -> RuleFunction | None:
    schema = schema_of(op)
    if op in _by_overload or schema.outs:
        return _by_overload.get(op)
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
    return [Part(found, tuple(range(len(actual[0]))), tuple(range(len(actual[1]))))]
