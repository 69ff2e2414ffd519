"""Scalars that any one rank may read, such as a loss or an accuracy.

An op that reduces a sharded tensor to a pending scalar also carries the reduction out, while all
ranks are there. On a GPU that only queues a collective. The scalar still shows as `Partial` and
holds its term, but whatever needs its value finds the total beside it, and sends nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from tshard._torch import autograd, objects
from tshard.comm.agreement import CHECKS_EVERY_OP
from tshard.comm.meetings import meet, meet_at_line
from tshard.comm.mesh import Axes, mesh_in
from tshard.core import captures
from tshard.core.value import Value, in_mode_of
from tshard.propagation.call import Call
from tshard.propagation.spec import Spec

# Clipping combines one norm for each parameter. Only the combined one is reduced, so that all of
# them together take one collective.
_NORMS = "linalg_vector_norm", "linalg__powsum", "norm"


def is_pending_scalar(spec: Spec) -> bool:
    return not spec.ndim and bool(spec.partial_axes)


def reduces_to_scalar(call: Call, results: Sequence[Spec]) -> bool:
    name, is_view = call.schema.name, call.schema.is_view
    if is_view or name.startswith("_foreach_") or not any(map(is_pending_scalar, results)):
        return False
    if name in _NORMS:
        return bool(call.operands[0].partial_axes and call.operands[0].ndim)
    return any(spec.ndim for spec in call.operands)


def reduce_now(values: Sequence[Value]) -> None:
    """Call on every rank, with the results of one op. No gradient is read on one rank alone."""
    pending = [v for v in values if is_pending_scalar(v.spec) and v.root is None]
    if not pending or autograd.backward_pass_id() >= 0 or captures.state.current is not None:
        return
    targets = [value.freshen().spec.without_terms() for value in pending]
    with in_mode_of(pending[0].local):
        totals = Value.transfer(pending, targets, "a scalar, which one rank may then read alone")
    for value, total in zip(pending, totals, strict=True):
        value.total = value.version, total


def settle_if_reduced(value: Value) -> bool:
    """Make a pending scalar replicated if its total is known, and say whether it was."""
    root = value.root or value
    total = root.known_total()
    if total is not None:
        root.hold(root.spec.without_terms(), total)
    return total is not None


def before_host_read(value: Value, what: str) -> None:
    """The host is about to stop anyway, so it can afford to make sure that it is not alone."""
    if axes := _axes_to_gather(value):
        spec = value.shown()[0]
        meet_at_line(mesh_in(spec), axes, f"{what} of {spec}")


def before_full_tensor(value: Value) -> None:
    """Outside forward and backward a gather is for logging or saving, which one rank may skip."""
    axes = _axes_to_gather(value)
    is_in_step = autograd.backward_pass_id() >= 0 or captures.state.current is not None
    if axes and not (is_in_step or CHECKS_EVERY_OP or objects.is_inside_module()):
        meet(mesh_in(value.shown()[0]), axes, "full_tensor()", "full_tensor()")


def _axes_to_gather(value: Value) -> Axes:
    if value.is_traced or (value.root or value).known_total() is not None:
        return ()
    spec = value.shown()[0]
    return tuple(sorted({*spec.shard_axes, *spec.partial_axes}))
