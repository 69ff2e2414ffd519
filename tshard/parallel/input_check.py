"""A plain tensor counts as replicated, so a sharded model checks that it is, for the whole run.

Its first calls compare their inputs before they send anything. The first, and each 32nd, also notes
each plain tensor that meets a sharded one until backward, and the generators if forward drew from
them. That summary is shared at the next call; see comm/comparisons.py.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from tshard import events
from tshard._torch import autograd, compat, dynamo, objects, pipelining
from tshard.comm import comparisons
from tshard.comm.agreement import fingerprint, gather_objects, require_same
from tshard.comm.meetings import RanksDisagree, where
from tshard.comm.mesh import Mesh
from tshard.core import audit
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels.backend import is_capturing
from tshard.parallel import pipeline
from tshard.parallel.state import ModelState, owner_of
from tshard.propagation.call import leaves

_FIRST_CALLS = 2
_GENERATORS = "the random generators that forward drew from"


class InputCheck:
    """One model's checks, along the mesh axes that are not local."""

    def __init__(self, state: ModelState) -> None:
        self.state, self.calls = state, 0
        self._is_stage = False
        self._is_sharded: bool | None = None
        self._audit: audit.Audit | None = None  # Begun at the last call, and not yet shared.
        self._generators: list[int] | None = None  # Their states as a checked call began.
        self._late = comparisons.LateCheck()
        state.hooks.before(state.model, partial(_before, self), first=True)
        state.hooks.after(state.model, partial(_after, self))
        state.on_compile = self._check_outside

    def _check_outside(self, wrapper: nn.Module) -> None:
        """Hooks inside a compiled model are only traced. Its wrapper's run at every call."""
        wrapper.register_forward_pre_hook(partial(_before, self), with_kwargs=True)
        wrapper.register_forward_hook(partial(_after, self))

    def check_around_compiled_call(self) -> None:
        """`model.compile()` makes no wrapper, so the checks go around the call that it stores."""
        model = self.state.model
        compiled = vars(model).get(objects.COMPILED_CALL_SLOT)
        if compiled is not None and getattr(compiled, "func", None) is not _checked_call:
            checked = partial(_checked_call, self, compiled)
            self.state.hooks.set(model, objects.COMPILED_CALL_SLOT, checked)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_audit": None, "_generators": None}

    def before_forward(self, tensors: list[Tensor], is_traced: bool = False) -> None:
        model, mesh = self.state.model, self.state.mesh
        stage = pipelining.calling_stage(model)
        if stage and stage.sends_results and not self._is_stage:
            self._is_stage = True
            self.state.hooks.after(model, pipeline.whole_results)
        if mesh is None or (stage and stage.is_probing) or not self._may_check(mesh):
            return
        if owner_of(model) is not self.state:  # A compiled wrapper keeps its hooks after `remove`.
            return
        if self._audit is not None:
            self._share_audit(mesh)
        self.calls += 1
        is_audited = not is_traced and (self.calls == 1 or self.calls % comparisons.PERIOD == 0)
        if self.calls > _FIRST_CALLS and not is_audited:
            return
        plain = [tensor for tensor in tensors if audit.is_comparable(tensor)]
        if self.calls <= _FIRST_CALLS and plain:
            self._compare_now(mesh, plain)
        if is_audited:
            self._audit = audit.state.current = audit.Audit(mesh)
            self._audit.note(f"the inputs of {type(model).__name__}", plain)
            self._generators = _digests(mesh)

    def after_forward(self) -> None:
        before, self._generators, mesh = self._generators, None, self.state.mesh
        if before is None or mesh is None or self._audit is None:
            return
        if not torch.is_grad_enabled():  # No loss follows.
            audit.state.current = None
        # Generators may differ as long as the model draws nothing from them.
        drawn = [old * (old != new) for old, new in zip(before, _digests(mesh), strict=True)]
        if self.calls > _FIRST_CALLS:
            self._audit.note(_GENERATORS, [torch.tensor(drawn, device="cpu")])
            return
        if not any(drawn):  # A rank that did draw then finds itself alone, and raises.
            return
        with events.unwatched():
            own = f"state {zlib.crc32(repr(drawn).encode()):08x}"
            everyones = gather_objects(own, mesh.inner(), "comparing the ranks' random generators")
        what = f"{type(self.state.model).__name__} drew random numbers that differ between ranks"
        require_same(what, everyones, mesh.inner(), comparisons.SAME_SEED)

    def _may_check(self, mesh: Mesh) -> bool:
        if mesh.is_fake or mesh.coordinate is None or mesh.count(mesh.inner_axes) == 1:
            return False
        if autograd.is_transforming() or autograd.backward_pass_id() >= 0:
            return False
        if self._is_sharded is None:
            specs = map(spec_of, leaves([*self.state.model.parameters()], ShardedTensor))
            self._is_sharded = any(a in mesh.inner_axes for spec in specs for a in spec.shard_axes)
        # One rank may run a replicated model alone, as long as it does not train it.
        return (self._is_sharded or torch.is_grad_enabled()) and not is_capturing(mesh.device)

    def _compare_now(self, mesh: Mesh, plain: list[Tensor]) -> None:
        own = [(tuple(tensor.shape), fingerprint(tensor)) for tensor in plain]
        with events.unwatched():
            found = gather_objects(own, mesh, "comparing the ranks' plain inputs", mesh.inner_axes)
        for position, other in enumerate(found):
            if other != found[0]:
                what = f"the plain inputs of {type(self.state.model).__name__} at {where()}"
                raise _disagreement(mesh, what, position)

    def _share_audit(self, mesh: Mesh) -> None:
        own, self._audit, audit.state.current = self._audit, None, None
        assert own is not None
        slots = range(audit.SLOTS)
        lines = [zlib.crc32(repr(own.lines.get(slot)).encode()) for slot in slots]
        nothing = torch.zeros(2, dtype=torch.float64, device=mesh.device)
        summaries = torch.stack([own.summaries.get(slot, nothing) for slot in slots])
        numbers = torch.cat([comparisons.on_device(lines, mesh.device)[:, None], summaries], 1)
        self._late.start(numbers, mesh, mesh.inner_axes, partial(_judge, mesh, own.lines, lines))


def _judge(
    mesh: Mesh, names: dict[int, list[str]], own_lines: list[int], everyones: Tensor
) -> None:
    """`everyones` is [rank, slot, 3]. A line that only some ranks ran proves nothing."""
    lines, totals, slacks = everyones.unbind(2)
    all_ran = (lines == lines.new_tensor(own_lines)).all(0)
    differs = ((totals - totals[0]).abs() > slacks.amax(0)) & all_ran
    found = differs.nonzero().tolist()
    if any(_GENERATORS in names.get(slot, ()) for _, slot in found):  # Then they are the cause.
        raise RanksDisagree(
            f"{_GENERATORS} differ between ranks. To fix it, {comparisons.SAME_SEED}"
        )
    if found:
        position, slot = found[0]
        raise _disagreement(mesh, " or ".join(names.get(slot, ())), position)


def _digests(mesh: Mesh) -> list[int]:
    return [comparisons.digest_of(each) for each in (torch.default_generator, mesh.generator)]


def _disagreement(mesh: Mesh, what: str, position: int) -> RanksDisagree:
    """`position` is that of a rank, among the inner axes' ranks, that differs from the first."""
    places = itertools.product(*(range(mesh.shape[axis]) for axis in mesh.inner_axes))
    place = next(itertools.islice(places, position, None))
    axis = next(axis for axis, index in zip(mesh.inner_axes, place, strict=True) if index)
    name = mesh.names[axis] if mesh.names else axis
    return RanksDisagree(
        f"{what} differ along mesh axis {name!r}, but count as replicated there. If each rank has "
        f"its own batch, pass local_batch={name!r} to shard_module, or join the batches with "
        "shard_batch; under a trainer, also call tshard.prepare. Otherwise pass the same tensors, "
        "and seed these ranks alike"
    )


def _before(check: InputCheck, model: nn.Module, args: object, kwargs: object) -> None:
    if torch.compiler.is_dynamo_compiling():
        _while_tracing(*leaves((args, kwargs), Tensor))
    else:
        check.before_forward([*leaves((args, kwargs), Tensor)])


def _after(check: InputCheck, model: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        check.after_forward()


def _checked_call(
    check: InputCheck, compiled: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    _before(check, check.state.model, args, kwargs)
    output = compiled(*args, **kwargs)
    _after(check, check.state.model, args, output)
    return output


@dynamo.run_while_tracing
def _while_tracing(*tensors: Tensor) -> None:
    """Only the very first call is sure to be traced on every rank."""
    check = compat.traced_local("check")
    check.check_around_compiled_call()
    if not check.calls:
        check.before_forward(list(tensors), is_traced=True)


dynamo.skip_own_frame(_checked_call)
dynamo.never_compile_alone(_before)
dynamo.never_compile_alone(_after)
