"""A plain input counts as replicated, so a model's first calls check that it is."""

from __future__ import annotations

import itertools
import warnings
from functools import partial

import torch
from torch import Tensor, nn

from tshard import events
from tshard._torch import autograd, dynamo, state_dicts
from tshard.comm.agreement import RanksDisagree, fingerprint, gather_objects, where
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels.backend import is_capturing
from tshard.parallel.hooks import as_pin
from tshard.parallel.pipeline import meet_pipeline
from tshard.propagation.call import leaves

_CHECKED_CALLS = 2


class _Calls:
    def __init__(self, mesh: Mesh) -> None:
        self.count, self.axes = 0, mesh.inner_axes
        self.is_alone = mesh.count(self.axes) == 1


def check_first_calls(model: nn.Module, mesh: Mesh) -> None:
    """Along the axes that are not local."""
    for key, hook in list((hooks := state_dicts.forward_hooks(model)[0]).items()):
        if isinstance(hook, partial) and hook.func is _before:
            del hooks[key]
    if not mesh.inner_axes:
        return
    hook = as_pin(partial(_before, _Calls(mesh)))
    state_dicts.run_first(model, hook)


def _before(calls: _Calls, model: nn.Module, args: object, kwargs: object) -> None:
    if torch.compiler.is_dynamo_compiling():
        _while_tracing(*leaves((args, kwargs), Tensor))
    elif calls.count < _CHECKED_CALLS:
        _check(calls, model, list(leaves((args, kwargs), Tensor)))


@dynamo.run_while_tracing
def _while_tracing(*tensors: Tensor) -> None:
    """Only the very first call is sure to be traced on every rank."""
    calls, model = dynamo.traced_local("calls"), dynamo.traced_local("model")
    if not calls.count:
        _check(calls, model, list(tensors))


dynamo.never_compile_alone(_before)


def _check(calls: _Calls, model: nn.Module, tensors: list[Tensor]) -> None:
    if meet_pipeline(model):
        return
    parameters = [p for p in model.parameters() if isinstance(p, ShardedTensor)]
    plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and not t.is_meta]
    if not parameters or autograd.is_transforming() or autograd.backward_pass_id() >= 0:
        return
    mesh = mesh_in(spec_of(parameters[0]))
    specs = [spec_of(p) for p in parameters if spec_of(p).mesh is mesh]
    sharding = {axis for spec in specs for axis in spec.shard_axes if mesh.shape[axis] > 1}
    axes = calls.axes
    if mesh.is_fake or mesh.coordinate is None or calls.is_alone:
        calls.count = _CHECKED_CALLS
        return
    if is_capturing(mesh.device):
        return
    if not (sharding or torch.is_grad_enabled()):  # One rank may run such a call alone.
        return
    calls.count += 1
    if not plain or mesh.ndim <= max(axes):
        return
    own = [(tuple(tensor.shape), fingerprint(tensor)) for tensor in plain]
    with events.unwatched():
        found = gather_objects(own, mesh, "comparing the ranks' plain inputs")
    held = dict(zip(itertools.product(*map(range, mesh.shape)), found, strict=True))
    differing = [
        a for a in axes if any(held[at] != held[(*at[:a], 0, *at[a + 1 :])] for at in held)
    ]
    if not differing:
        return
    axis = next((axis for axis in differing if axis in sharding), differing[0])
    name = mesh.names[axis] if mesh.names else axis
    message = (
        f"the plain inputs of {type(model).__name__} at {where()} differ along mesh axis {name!r}, "
        "but count as replicated there. If each rank has its own batch, pass "
        f"local_batch={name!r} to shard_module, or join the batches with shard_batch; under a "
        "trainer, also call tshard.prepare. Otherwise pass the same inputs"
    )
    if axis in sharding:
        calls.count = 0
        raise RanksDisagree(message)
    warnings.warn(message, stacklevel=events.user_frame()[1])
