"""A block whose author vouches for it runs its own Python on plain shards.

That saves a trip into Python for each op. Its regions communicate; see regions.py. The engine stays
the definition of what is right: each new kind of call is first compared with it (trial.py), and it
takes over whenever anything could tell the difference (promise.py).
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from tshard import events, patches
from tshard._torch import autograd, dynamo, objects, state_dicts
from tshard.comm.meetings import meet_unless_predicted
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core import audit
from tshard.core.redistribution import redistribute
from tshard.core.tensor import ShardedTensor, value_of
from tshard.kernels.backend import is_capturing, is_deterministic
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.huggingface import checkpointing
from tshard.parallel.tensor import dynamic_cache, pins, trial
from tshard.parallel.tensor.boundary import shards_of, whole_of_shard
from tshard.parallel.tensor.products import Cut
from tshard.parallel.tensor.promise import Promise
from tshard.parallel.tensor.regions import COLUMN, ROW, Region, group_of, split_of
from tshard.parallel.tensor.trial import Verdict
from tshard.propagation.call import leaves
from tshard.propagation.placements import REPLICATE, Shard
from tshard.propagation.spec import Spec

Forward = Callable[..., Any]

_MOST_KINDS = 256
_BY_VALUE = {bool, str, type(None), torch.dtype, torch.device}
# Among the kinds of arguments: one through which split values could enter or leave. The residual
# stream alone may be such.
_UNKNOWN = object()
_SETTINGS = {int, float}  # Such as a length. Their values are no part of a call's kind.


class PlainBlock:
    def __init__(self, module: nn.Module, regions: list[Region], is_first: bool) -> None:
        self.module, self.regions, self._is_first = module, regions, is_first
        self.own_forward: Callable[..., Any] | None = vars(module).get("forward")
        self.is_compiled_alone = False  # It is what `torch.compile` was given.
        self.slots = [
            (table, name)
            for table in map(state_dicts.parameter_table, module.modules())
            for name, parameter in table.items()
            if parameter is not None
        ]
        self.promise: Promise | None = None
        self._verdicts: dict[object, Verdict] = {}
        self._pinned: list[nn.Module] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"promise": None, "_verdicts": {}}

    def usual(self, *args: Any, **kwargs: Any) -> Any:
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def weights(self) -> list[Any]:
        return [table.get(name) for table, name in self.slots]

    @contextmanager
    def holding(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Other tensors in the weights' places."""
        own = self.weights()
        self.put(weights)
        try:
            yield
        finally:
            self.put(own)

    def put(self, weights: Sequence[Tensor]) -> None:
        for (table, name), weight in zip(self.slots, weights, strict=True):
            table[name] = weight

    def prepare(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> PlainCall | None:
        """None if the engine must run this call."""
        call = self._plain_call(forward, args, kwargs)
        for observer in events.block_observers:
            observer(self.module, f"on the engine: {call}" if isinstance(call, str) else call.way)
        return None if isinstance(call, str) else call

    def _plain_call(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> PlainCall | str:
        """Or the reason why there can be none."""
        weights = self.weights()
        if {*map(type, weights)} != {ShardedTensor} or weights[0]._value.is_traced:
            return "its weights are not all sharded tensors here"
        if autograd.is_transforming() or is_deterministic():
            return "torch.func, or a deterministic sum, needs the engine"
        if not args or type(args[0]) not in (Tensor, ShardedTensor) or args[0].ndim < 2:
            return "its first argument is no tensor of activations"
        if self.promise is None:  # It is a copy.
            self.promise = Promise(self.module)
        specs = [weight._value.spec for weight in weights]
        mesh = mesh_in(specs[0])
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(mesh.device_type)
        kind = (self.promise.state(), modes, *specs, *kwargs, *_kinds_of((*args, *kwargs.values())))
        verdict = self._verdicts.get(kind)
        if verdict is None:
            if is_capturing(args[0].device):
                return "it has not been compared before this CUDA graph"
            verdict = self._judge(kind, forward, mesh, args, kwargs)
        if verdict.objection is not None:
            return verdict.objection
        if self._is_first:
            meet_unless_predicted(mesh, (0,), mesh.group((0,)))
        return PlainCall(self, mesh, args, kwargs, weights, verdict.are_terms)

    def _judge(
        self, kind: object, forward: Forward, mesh: Mesh, args: Any, kwargs: dict[str, Any]
    ) -> Verdict:
        assert self.promise is not None
        self._pinned = [module for module in self.promise.modules[1:] if pins.has_pins(module)]
        objection = self.promise.state()[0] or self._objection(mesh, args, kwargs)
        if len(self._verdicts) >= _MOST_KINDS:
            self._verdicts.clear()
        run = partial(_run_for_trial, self, forward, mesh)
        subject = trial.Subject(self.module, self.weights(), self.holding, forward, run)
        verdict = self._verdicts[kind] = trial.judge(subject, mesh, args, kwargs, objection)
        return verdict

    def _objection(self, mesh: Mesh, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
        """What can be told without running the block."""
        split: set[int] = set()
        for region in self.regions:
            for dim, layers in ((COLUMN, region.columns), (ROW, region.rows)):
                if not all(split_of(layer.weight, dim) for layer in layers):
                    return "a weight is split unevenly, or over more than one axis"
                split.update(id(layer.weight) for layer in layers)
            biases = [layer.bias for layer in region.columns if layer.bias is not None]
            if not all(split_of(bias, 0) for bias in biases):
                return "a bias is not split like its weight"
            split.update(map(id, biases))
        for weight in self.weights():
            spec = weight._value.spec
            if spec.mesh is not mesh or not (spec.is_replicated or id(weight) in split):
                return "a weight that belongs to no linear layer is sharded"
        stream = args[0]._value.spec if type(args[0]) is ShardedTensor else None
        if stream and (stream.mesh is not mesh or (stream.shard_axes and not _by_position(stream))):
            return "its input is split, and not evenly by position"
        if not args[0].numel():
            return "its input is empty"
        others = _kinds_of((*args[1:], *kwargs.values()))
        return "an argument could hold or receive split values" if _UNKNOWN in others else None


def _kinds_of(items: Sequence[Any]) -> list[object]:
    """What of some arguments may steer a block's code. Their sizes may not."""
    kinds: list[object] = []
    for item in items:
        kind = type(item)
        if kind in _BY_VALUE:
            kinds.append(item)
        elif kind is Tensor or kind is ShardedTensor:
            shape = item.shape
            kinds.append(_tensor_kind(shape, item.dtype, item.requires_grad))
            spec = item._value.spec if kind is ShardedTensor else None
            if spec is not None and spec.shard_axes:
                kinds += spec.placements, spec.is_even, _UNKNOWN
            if 0 in shape or item.requires_grad:
                kinds += 0 in shape, _UNKNOWN
        elif kind is tuple:
            kinds += len(item), *_kinds_of(item)
        elif kind in _SETTINGS:
            kinds.append(kind)
        else:
            kinds.append(kind if dynamic_cache.is_dynamic(item) else _UNKNOWN)
    return kinds


@lru_cache(maxsize=1024)
def _tensor_kind(shape: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> int:
    return hash((dtype, requires_grad, *[size > 1 for size in shape]))


def _by_position(spec: Spec) -> bool:
    return spec.placements == (Shard(spec.ndim - 2),) and spec.is_even


@lru_cache(maxsize=1024)
def _cut_and_spec(
    mesh: Mesh, shape: tuple[int, ...], dtype: torch.dtype, by_position: bool
) -> tuple[Cut, Spec]:
    spec = Spec(mesh, shape, [Shard(len(shape) - 2) if by_position else REPLICATE], dtype)
    group = group_of(mesh)
    return Cut(group, group.pieces_for(spec.nbytes), by_position), spec


class PlainCall:
    """Between `begin` and `end` the block's modules hold plain shards."""

    def __init__(
        self,
        block: PlainBlock,
        mesh: Mesh,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        weights: list[Any],
        are_terms: Sequence[bool],
    ) -> None:
        self._block, self._mesh, self._weights = block, mesh, weights
        stream, by_position = args[0], False
        if type(stream) is ShardedTensor:
            spec = value_of(stream).spec
            by_position = bool(spec.shard_axes)
            stream = redistribute(stream, None, [REPLICATE]) if spec.partial_axes else stream
            stream, *self.shards = shards_of([stream, *weights], [False, *are_terms])
        else:
            self.shards = list(shards_of(weights, are_terms))
        self.cut, self._spec = _cut_and_spec(mesh, args[0].shape, args[0].dtype, by_position)
        self._caches: list[Any] = []
        self.args: tuple[Any, ...] = (stream, *map(self._as_plain, args[1:]))
        self.kwargs = dict(zip(kwargs, map(self._as_plain, kwargs.values()), strict=True))
        self._hidden_hooks: list[tuple[dict[str, Any], str, object]] = []
        if audit.state.current is not None and torch.is_grad_enabled():
            audit.state.current.note_inputs(block.module, (args, kwargs))

    @property
    def way(self) -> str:
        pieces = f", in {self.cut.pieces} pieces" * (self.cut.pieces > 1)
        return "on plain shards" + ", split by position" * self.cut.by_position + pieces

    def _as_plain(self, item: Any) -> object:
        kind = type(item)
        if kind is ShardedTensor:
            return item.full_tensor()
        if kind is tuple:
            return tuple(map(self._as_plain, item))
        if not (kind is Tensor or kind in _BY_VALUE or kind in _SETTINGS):
            self._caches.append(item)
        return item

    def begin(self) -> None:
        block = self._block
        block.put(self.shards)
        for region in block.regions:
            region.cut, region.is_plain = self.cut, True
        is_recomputed = self.cut.pieces > 1 and autograd.is_in_checkpoint()
        block.regions[-1].leaves_graph = is_recomputed
        for cache in self._caches:
            update = partial(dynamic_cache.update_own_heads, cache, cache.update, self._mesh)
            self._hidden_hooks.append((vars(cache), "update", vars(cache).get("update")))
            cache.update = update
        for own in map(vars, block._pinned):
            for name in state_dicts.hook_table_names():
                self._hidden_hooks.append((own, name, own[name]))
                own[name] = _NO_HOOKS

    def end(self) -> None:
        block = self._block
        block.put(self._weights)
        for region in block.regions:
            region.cut, region.is_plain = None, False
            if region.source is not None:  # After an exception.
                region.forget()
        for own, name, earlier in reversed(self._hidden_hooks):
            if earlier is None:
                del own[name]
            else:
                own[name] = earlier

    def result(self, output: Any) -> object:
        """Only the residual stream may leave, since nothing says how another tensor is laid out."""
        stream, *rest = output if type(output) is tuple else (output,)
        is_alike = type(stream) is Tensor and stream.shape == self.args[0].shape
        if not is_alike or any(item is not None for item in rest):
            raise RuntimeError(
                f"{type(self._block.module).__name__} ran on plain shards, but returned more than "
                "a tensor like its input. Leave it out of shard_module's `plain_blocks`"
            )
        spec = self._spec
        spec = spec if stream.dtype is spec.dtype else spec.replace(dtype=stream.dtype)
        whole = whole_of_shard(stream, spec)
        return (whole, *rest) if type(output) is tuple else whole


_NO_HOOKS: dict[int, object] = OrderedDict()


def _run_for_trial(
    block: PlainBlock, forward: Forward, mesh: Mesh, args: Any, kwargs: Any, weights: list[Any]
) -> tuple[PlainCall, Any]:
    """Raises for what only a run can show."""
    call = PlainCall(block, mesh, args, kwargs, weights, [False] * len(weights))
    given = [*leaves((call.args, call.kwargs), Tensor), *call.shards]
    versions, hook = [*map(autograd.version_of, given)], autograd.current_pack_hook()

    def check_hooks() -> None:
        if autograd.current_pack_hook() is not hook:
            raise RuntimeError("it has an activation checkpoint inside")

    with block.holding(weights), ExitStack() as watching:
        call.begin()
        watching.callback(call.end)
        for layer in (layer for region in block.regions for layer in region.columns + region.rows):
            watching.enter_context(_calling_first(layer, check_hooks))
        output = forward(*call.args, **call.kwargs)
    if versions != [*map(autograd.version_of, given)]:
        raise RuntimeError("it writes to an input or a weight")
    return call, output


@contextmanager
def _calling_first(layer: nn.Module, check: Callable[[], object]) -> Iterator[None]:
    forward = layer.forward
    vars(layer)["forward"] = lambda *args, **kwargs: check() or forward(*args, **kwargs)
    try:
        yield
    finally:
        vars(layer)["forward"] = forward


def _forward(block: PlainBlock, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        is_alone = block.is_compiled_alone or objects.is_compiled_in_place(block.module)
        if not (is_alone and dynamo.may_break_graph()):
            return block.usual(*args, **kwargs)
        _patch_for_tracing()
    return _outside_graph(block, args, kwargs)


@dynamo.run_while_tracing
def _patch_for_tracing() -> None:
    """The block's graph has collectives, but no sharded tensor that would ask for this."""
    patches.apply(patches.Trigger.TRACE)


def _outside_graph(block: PlainBlock, args: Any, kwargs: Any) -> Any:
    if not checkpointing.checkpoints_itself(block.module):
        return _run(block, block.usual, args, kwargs)
    run = partial(dynamo.call_under, dynamo.current_compiler(), _run, block)
    return checkpointing.run_checkpointed(block.module, block.usual, run, args, kwargs)


def _run(block: PlainBlock, forward: Forward, args: Any, kwargs: Any) -> Any:
    """Dynamo leaves this frame alone, and compiles `forward`."""
    call = block.prepare(forward, args, kwargs)
    if call is None:
        return forward(*args, **kwargs)
    call.begin()
    try:
        output = forward(*call.args, **call.kwargs)
    finally:
        call.end()
    return call.result(output)


def note_compiled(module: nn.Module) -> None:
    """Call as `torch.compile` wraps a module."""
    forward = vars(module).get("forward")
    if isinstance(forward, partial) and forward.func is _forward:
        forward.args[0].is_compiled_alone = True


def attach(block: PlainBlock, hooks: ModelHooks) -> None:
    """Call once all else of tshard's is on the block."""
    hooks.set(block.module, "forward", partial(_forward, block))
    block.promise = Promise(block.module)


dynamo.break_graph_at(_outside_graph)
dynamo.break_graph_at(_run)
for _function in (PlainBlock.prepare, PlainCall.begin, PlainCall.end, PlainCall.result):
    dynamo.keep_from_dynamo(_function)
