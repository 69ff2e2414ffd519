"""Comparing a block on plain shards with the engine, before its first call of each kind.

Both run forward on copies of all that they could change, so the trial leaves no trace. Gradients
are checked without numbers, which could agree by chance: the autograd graph must enter and leave
the split part only through the linear layers. That also tells whose gradients are terms of a sum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tshard import events
from tshard._torch import autograd, dynamo, state_dicts
from tshard.comm.agreement import gather_objects
from tshard.comm.meetings import meet
from tshard.comm.mesh import Mesh
from tshard.core import audit
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.tensor import dynamic_cache
from tshard.propagation.call import leaves, map_leaves

_FIX = (
    "add hooks to a block, and change it, on every rank alike, or pass plain_blocks=False to "
    "shard_module"
)


class Subject(NamedTuple):
    """A block, and the two ways to run it."""

    module: nn.Module
    weights: list[Any]
    holding: Callable[[Sequence[Tensor]], AbstractContextManager[None]]  # Other weights.
    usual: Callable[..., Any]
    # From arguments, keywords and weights to the `PlainCall` and its plain output.
    on_plain_shards: Callable[[Any, Any, list[Any]], tuple[Any, Any]]


class Verdict(NamedTuple):
    objection: str | None  # Why the engine must run such calls.
    are_terms: Sequence[bool] = ()  # For each weight: whether its gradients must be summed.


def judge(block: Subject, mesh: Mesh, args: Any, kwargs: Any, objection: str | None) -> Verdict:
    """Every rank of the mesh calls this, and all get the same."""
    what = f"a new kind of call of {type(block.module).__name__}"
    with _unseen():
        meet(mesh, mesh.axes, what, what, _FIX)
        if objection := _first_of_all(objection, mesh):
            return Verdict(objection)
        verdict, found, sent = _on_plain_shards(block, mesh, args, kwargs)
        if objection := _first_of_all(verdict.objection, mesh):
            return Verdict(objection)
        objection = _against_engine(block, mesh, args, kwargs, found, sent)
        return verdict._replace(objection=_first_of_all(objection, mesh))


def _first_of_all(objection: str | None, mesh: Mesh) -> str | None:
    found = gather_objects(objection, mesh, "comparing a block", meets_first=False)
    return next(filter(None, found), None)


@contextmanager
def _unseen() -> Iterator[None]:
    """By reports and dispatch modes, and by a checkpoint, which counts what is saved."""
    running, audit.state.current = audit.state.current, None
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        with events.unwatched(), dynamo.untraced(), own_hooks:
            yield
    finally:
        audit.state.current = running


@contextmanager
def _leaving_no_trace(module: nn.Module, mesh: Mesh) -> Iterator[list[str]]:
    """Undo what the block does to its modules and the generators, and list what that was."""
    generators = torch.default_generator, mesh.generator
    states = [generator.get_state() for generator in generators]
    attributes = [(vars(each), dict(vars(each))) for each in module.modules()]
    tables = [(table, dict(table)) for table in map(state_dicts.buffer_table, module.modules())]
    copies: list[tuple[Any, str, Any, int]] = []
    for table, buffers in tables:
        for name in (name for name, buffer in buffers.items() if buffer is not None):
            copy = table[name] = table[name].clone()
            copies.append((table, name, copy, autograd.version_of(copy)))
    traces: list[str] = []
    try:
        yield traces
    finally:
        if any(t.get(name) is not b or autograd.version_of(b) != old for t, name, b, old in copies):
            traces.append("it changes a buffer")
        for own, before in attributes:
            if any(
                item is not before.get(n) and [*leaves(item, Tensor)] for n, item in own.items()
            ):
                traces.append("it keeps a tensor on a module")
        for table, before in (*attributes, *tables):
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)
        for generator, state in zip(generators, states, strict=True):
            if generator.get_state().tolist() != state.tolist():
                traces.append("it draws random numbers")
                generator.set_state(state)


def _copied(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.detach().clone()
    if type(item) is tuple:
        return tuple(map(_copied, item))
    return dynamic_cache.copy_of(item) if dynamic_cache.is_dynamic(item) else item


def _results(output: object, copies: Sequence[Any], originals: Sequence[Any]) -> list[Any]:
    """The output's tensors, and then what the caches have gained."""
    found = [*leaves(output, Tensor)]
    for twin, original in zip(copies, originals, strict=True):
        if dynamic_cache.is_dynamic(original):
            found += dynamic_cache.new_contents(twin, original)
    return found


def _on_plain_shards(
    block: Subject, mesh: Mesh, args: Any, kwargs: Any
) -> tuple[Verdict, list[Tensor], int]:
    """Also returns the results, and the bytes that were sent."""
    own_args, own_kwargs = _copied(args), {name: _copied(item) for name, item in kwargs.items()}
    weights = [*map(_copied, block.weights)]
    for tensor in (own_args[0], *weights) if torch.is_grad_enabled() else ():
        tensor.requires_grad_(tensor.is_floating_point())  # Whatever is frozen may be thawed.
    try:
        with _leaving_no_trace(block.module, mesh) as traces, events.watch() as sent:
            call, output = block.on_plain_shards(own_args, own_kwargs, weights)
        whole = call.result(output)
    except Exception as error:
        return Verdict(f"on plain shards it raises {type(error).__name__}: {error}"), [], 0
    verdict = Verdict(traces[0] if traces else None, [False] * len(weights))
    if torch.is_grad_enabled() and not traces:
        verdict = _follow_gradients(next(leaves(output, Tensor)), call, weights)
    found = _results(whole, [*own_args, *own_kwargs.values()], [*args, *kwargs.values()])
    return verdict, [tensor.detach() for tensor in found], sum(each.nbytes for each in sent)


def _follow_gradients(output: Tensor, call: Any, weights: list[ShardedTensor]) -> Verdict:
    """Walk the graph backwards, knowing at each edge whether its value is split."""
    edges = [_edge_of(tensor) for tensor in (call.args[0], *call.shards)]
    reached: dict[object, set[bool]] = {edge: set() for edge in edges}
    waiting, seen = [(_edge_of(output), False)], set()
    while waiting:
        edge, is_split = step = waiting.pop()
        if edge[0] is None or step in seen:
            continue
        seen.add(step)
        if edge in reached:
            reached[edge].add(is_split)
            continue
        name, inputs = edge[0].name().removesuffix("Backward"), edge[0].next_functions
        if name == "CheckpointFunction":
            return Verdict("it has an activation checkpoint inside")
        enters, leaves_it = name in ("ToSplit", "Columns"), name in ("ToWhole", "RowGradients")
        if (enters and not is_split) or (leaves_it and is_split):
            return Verdict("a gradient goes around a linear layer")
        for index, earlier in enumerate(inputs):
            waiting.append((earlier, leaves_it or (is_split and not (enters and index == 0))))
    of_stream, *of_weights = (reached[edge] for edge in edges)
    pairs = zip(weights, of_weights, strict=True)
    is_mixed = any(len(ways) > 1 or (False in ways and spec_of(w).shard_axes) for w, ways in pairs)
    if True in of_stream or is_mixed:
        return Verdict("a gradient goes around a linear layer")
    unused = [weight for weight, ways in zip(weights, of_weights, strict=True) if not ways]
    if any(weight.requires_grad and spec_of(weight).is_replicated for weight in unused):
        return Verdict("a replicated weight is not used, so nothing shows how it would be")
    return Verdict(None, [call.cut.by_position or True in ways for ways in of_weights])


def _edge_of(tensor: Tensor) -> tuple[Any, int]:
    if not tensor.requires_grad:
        return None, id(tensor)
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _against_engine(
    block: Subject, mesh: Mesh, args: Any, kwargs: Any, found: list[Any], sent: int
) -> str | None:
    own_args, own_kwargs = _copied(args), {name: _copied(item) for name, item in kwargs.items()}
    with torch.no_grad(), _leaving_no_trace(block.module, mesh):
        try:
            with events.watch() as by_engine:
                output = block.usual(*own_args, **own_kwargs)
                output = [_settled(tensor, found[0]) for tensor in leaves(output, Tensor)]
            copies = [*own_args, *own_kwargs.values()]
            expected = _results(output, copies, [*args, *kwargs.values()])
        except (TypeError, RuntimeError):  # It launches a kernel of its own, which needs memory.
            expected, by_engine = _on_whole_weights(block, args, kwargs), []
        if [t.shape for t in found] != [t.shape for t in expected]:
            return "its results, or its cache, have other shapes on plain shards"
        if by_engine and sum(each.nbytes for each in by_engine) * 1.5 < sent:
            return "the engine sends less, since it adds pending sums before it reduces them"
        if mesh.is_fake or found[0].is_meta:
            return None
        bases = [args[0], *[None] * (len(found) - 1)]
        is_close = [*map(_is_close, found, expected, bases)]
        return None if all(is_close) else "its results differ from the engine's"


def _settled(tensor: Tensor, like: ShardedTensor) -> Tensor:
    is_sharded = isinstance(tensor, ShardedTensor) and tensor.shape == like.shape
    return tensor.redistribute(None, like.placements) if is_sharded else tensor  # type: ignore[attr-defined]


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def _on_whole_weights(block: Subject, args: Any, kwargs: Any) -> list[Tensor]:
    """The results on one device."""
    originals = [*args, *kwargs.values()]
    copies = [map_leaves(_whole, _copied(item), Tensor) for item in originals]
    for layer in (layer for c in filter(dynamic_cache.is_dynamic, copies) for layer in c.layers):
        layer.keys, layer.values = _whole(layer.keys), _whole(layer.values)
    before = [*map(_copied, copies)]
    weights = block.weights
    with block.holding([*map(_whole, weights)]):
        own_kwargs = dict(zip(kwargs, copies[len(args) :], strict=True))
        return _results(block.usual(*copies[: len(args)], **own_kwargs), copies, before)


def _is_close(found: Tensor, expected: Tensor, base: Tensor | None) -> bool:
    """Within rounding, measured by what the block added to `base`, which may dwarf that."""
    found, expected = _whole(found), _whole(expected)
    autocast = torch.is_autocast_enabled(found.device.type)
    eps = torch.finfo(torch.get_autocast_dtype(found.device.type) if autocast else found.dtype).eps
    if found.dtype is torch.float32 and torch.get_float32_matmul_precision() != "highest":
        eps = max(eps, torch.finfo(torch.float16).eps)  # TF32 has as many digits.
    added = expected if base is None else expected - _whole(base)
    slack = eps**0.5 * float(added.abs().amax().nan_to_num())
    return found.dtype is expected.dtype and torch.allclose(found, expected, 8 * eps, slack)
