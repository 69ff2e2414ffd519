"""How torch takes a sharded tensor apart at a graph's edges, and puts one together again."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tshard._torch import compat, dynamo, subclass
from tshard.comm.mesh import Mesh, mesh_in
from tshard.compiling import outputs
from tshard.compiling.inputs import Input
from tshard.compiling.joining import mesh_named, name_of, prepared
from tshard.compiling.value import Traced, traced
from tshard.core import mirrors, redistribution, scalars
from tshard.core.interop import data_ptr
from tshard.core.interop.export import refuse_export
from tshard.core.tensor import ShardedTensor, shard_of, spec_of, value_of, wrap
from tshard.core.value import Value
from tshard.propagation import registry
from tshard.propagation.placements import Layout, Partial, Placement, Replicate, Shard
from tshard.propagation.spec import Spec
from tshard.transfer import sizes

_INNER = ["_shard"]
# A tensor that a graph returns twice must come out as one object.
_returned: weakref.WeakValueDictionary[object, ShardedTensor] = weakref.WeakValueDictionary()
# Joining its siblings settles a pending output, which then no longer holds the graph's shard.
_joined_shards: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Signature:
    """All that a graph assumes of a tensor, besides sizes. Torch compares, copies and stores it.

    The last three fields only pass through torch, from `flatten` to `unflatten`.
    """

    mesh: str
    placements: Layout
    dtype: torch.dtype
    sum_dtype: torch.dtype | None
    is_parameter: bool
    is_mirror: bool = False
    is_offset: bool = False
    ids: tuple[int, int] | None = field(default=None, compare=False, repr=False)
    steps: outputs.Steps | None = field(default=None, compare=False, repr=False)
    sibling: outputs.Sibling | None = field(default=None, compare=False, repr=False)

    def spec(self, mesh: Mesh, shape: Sequence[int], strides: Sequence[int]) -> Spec:
        kind = self.placements, self.dtype, strides, self.is_parameter, (), self.sum_dtype
        return Spec(mesh, shape, *kind)


@lru_cache(maxsize=4096)
def _signature(spec: Spec, is_mirror: bool = False, is_offset: bool = False) -> Signature:
    own = spec.placements, spec.dtype, spec.sum_dtype, spec.is_parameter
    return Signature(name_of(mesh_in(spec)), *own, is_mirror, is_offset)


def flatten(tensor: ShardedTensor) -> tuple[list[str], Signature]:
    """Guards call this for every input of every call, so it must be quick."""
    if torch.compiler.is_exporting():
        refuse_export()
    value = tensor._value
    if value.is_traced:
        return _INNER, _traced_signature(tensor)
    spec = spec_of(tensor)
    signature = _signature(spec, value.is_mirror, value.offset != 0)
    if not dynamo.is_making_graph():
        return _INNER, signature
    if spec.shard_axes and not spec.is_parameter:
        # A shard may keep its size when the whole does not. Dynamo would then hold it fixed on
        # just that rank, and the ranks would no longer compile at the same times.
        dims = {dim for dim in range(spec.ndim) if spec.axes_of(dim)}
        dynamo.prefer_symbolic(lend_shard(tensor), dims)
    steps = outputs.same_place(spec.dtype) if signature.is_offset else None
    return _INNER, replace(signature, ids=(id(value.root or value), id(tensor)), steps=steps)


def _traced_signature(tensor: ShardedTensor) -> Signature:
    value = traced(tensor._value)
    if isinstance(value.signature, Signature):
        return value.signature
    (steps, sibling), ids = outputs.describe(tensor), (id(value), id(tensor))
    return replace(_signature(spec_of(tensor)), ids=ids, steps=steps, sibling=sibling)


def unflatten(
    inner: dict[str, Tensor], known: Signature, shape: Sequence[int], strides: Sequence[int]
) -> ShardedTensor:
    shard, mesh = inner["_shard"], mesh_named(known.mesh)
    if dynamo.is_traced(shard):
        prepared(mesh)
        spec = known.spec(mesh, sizes.hints(shape), sizes.hints(strides))
        shape, strides = (tuple(map(dynamo.track, each)) for each in (shape, strides))
        return wrap(_traced_input(spec, shard, known, shape, strides))
    spec, twin = known.spec(mesh, shape, strides), _returned.get(known.ids)
    if twin is not None and twin.is_leaf:
        is_unchanged = twin._value.local is shard and twin._value.spec is spec
        if is_unchanged or _joined_shards.get(known.ids) is shard:
            return twin
    value = Value(spec, shard)
    value.exposed = value.is_borrowed = True  # It may be saved, or be a view of an input.
    if known.sibling is not None:
        outputs.join_siblings(value, known.sibling)
        _joined_shards[known.ids] = shard
    scalars.reduce_now([value])  # Such as the loss that a compiled model returns.
    tensor = wrap(value)
    if known.steps is not None:
        outputs.offer_replay(tensor, known.steps)
    if known.ids is not None:
        _returned[known.ids] = tensor
    return tensor


def unflatten_as(kind: type[ShardedTensor], *parts: Any) -> ShardedTensor:
    """A parameter may be of a subclass, and torch expects its stand-in to be so too."""
    tensor = unflatten(*parts)
    if kind is not ShardedTensor:
        tensor.__class__ = kind
    return tensor


def _traced_input(
    spec: Spec, shard: Tensor, known: Signature, shape: sizes.Sizes, strides: sizes.Sizes
) -> Traced:
    value, here = Traced(spec, shard, shape, strides), mesh_in(spec).coordinate
    assert here is not None
    held = spec.local_shape(here)
    for size, own, example, part in zip(value.shape, shard.shape, spec.shape, held, strict=True):
        # As a product, which lets torch replace the one symbol by a multiple of the other.
        left, right = (own, part) if isinstance(size, int) else (size, own * (example // part))
        sizes.require_equal(left, right, spec)
    trace, ids = dynamo.fake_mode_of([shard]), known.ids or (id(value), id(value))
    value.input, value.born = Input(spec, trace, ids, known.is_mirror, known.is_offset), None
    # Torch also takes outputs apart and puts them together while it traces.
    value.signature, value.as_given = known, (shape, strides)
    return value


def lend_shard(tensor: ShardedTensor) -> Tensor:
    """A graph may keep the shard for backward, or write to it, without telling us."""
    if tensor._value.is_traced:
        return shard_of(tensor)
    value = value_of(tensor)
    root = value.root or value
    root.exposed = True
    if root.spec.partial_axes:
        root.version += 1  # Forget reduce-scatters of the old values.
    if root.mirrors is not None and not value.is_mirror:
        mirrors.mirrors_of(root).lend(tensor)
    if value.lent is None or value.lent[0]() is not tensor:  # Torch expects one object each time.
        value.lent = weakref.ref(tensor), value.lend(tensor)
    return value.lent[1]


def replace_shard(tensor: ShardedTensor, shard: Tensor) -> None:
    """Torch swaps in a contiguous copy of a gradient's shard."""
    tensor._value = _like(tensor, shard, spec_of(tensor))._value


def _like(tensor: Tensor, shard: Tensor, spec: Spec) -> ShardedTensor:
    return unflatten({"_shard": shard}, _signature(spec), tensor.shape, tensor.stride())


def guess_gradient(output: ShardedTensor) -> ShardedTensor:
    """Backward is traced for gradients laid out as their outputs are, but never pending."""
    spec = spec_of(output).without_terms().replace(is_parameter=False)
    return _like(output, lend_shard(output).to(spec.dtype), spec)


def conform_gradient(gradient: Tensor, known: object, kind: type | None = None) -> Tensor | None:
    """Bring a gradient to the layout that was guessed for it. None makes torch raise."""
    if not isinstance(known, Signature):
        if isinstance(gradient, ShardedTensor) and kind is Tensor:
            return gradient.full_tensor()
        return None
    mesh = mesh_named(known.mesh)
    moved = redistribution.redistribute(
        redistribution.on_mesh(gradient, mesh), mesh, known.placements
    )
    return unflatten({"_shard": lend_shard(moved)}, known, moved.shape, moved.stride())


# A graph takes each input for a tensor of its own, so torch must not learn of a view's base.


def _is_becoming_input(tensor: ShardedTensor) -> bool:
    return not tensor._value.is_traced and dynamo.is_making_graph()


def is_view(tensor: ShardedTensor) -> bool:
    return not _is_becoming_input(tensor) and Tensor._is_view(tensor)


def storage_offset(tensor: ShardedTensor) -> int | torch.SymInt:
    return 0 if _is_becoming_input(tensor) else Tensor.storage_offset(tensor)


def untyped_storage(tensor: ShardedTensor) -> torch.UntypedStorage:
    if _is_becoming_input(tensor):
        return Tensor.untyped_storage(tensor)
    if tensor._value.is_traced:
        outputs.note_asked(tensor)
    return data_ptr.storage_of(tensor)


def measure(method: Callable[..., Any], weak: Callable[[], Any], dim: int | None = None) -> object:
    """`size` or `stride` of a traced tensor.

    Torch counts the symbolic sizes of a graph's outputs after one pass, and records them in the
    next. One that became constant during the first must not count, as the second never sees it.
    One that only backward makes constant has been counted, so it must still look symbolic.
    """
    if dim is not None:
        return method(weak(), dim)
    numbers, value = method(weak()), traced(weak()._value)
    if not dynamo.is_recording():
        return type(numbers)(dynamo.plain_if_constant(numbers))
    shape, strides = value.as_given or (value.shape, value.strides)
    pairs = zip(numbers, shape if method is Tensor.size else strides, strict=True)
    return type(numbers)(made if isinstance(now, int) else now for now, made in pairs)


def as_strided(tensor: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 3 and isinstance(args[2], outputs.Replay):
        return args[2].on(tensor, args[0])
    return Tensor.as_strided(tensor, *args, **kwargs)


def cache_key(tensor: ShardedTensor) -> str:
    """For torch's caches on disk: all that decides which graph this tensor leads to."""
    spec, shard = spec_of(tensor), shard_of(tensor)
    geometry = [(t.shape, t.stride(), t.storage_offset(), t.device) for t in (tensor, shard)]
    settings = [os.environ.get(f"TSHARD_{name}") for name in ("DETERMINISTIC", "KERNELS")]
    notes = tensor.requires_grad, tensor.is_inference(), spec.mesh.links
    facts = flatten(tensor)[1], geometry, notes, settings, _source_digest(), registry.fingerprint()
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@cache
def _source_digest() -> str:
    folders = os.walk(Path(__file__).parents[1], followlinks=True)
    files = sorted(Path(at, name) for at, _, names in folders for name in names)
    return hashlib.sha256(b"".join(f.read_bytes() for f in files if f.suffix == ".py")).hexdigest()


def _as_code(placement: Placement) -> tuple[str, dict[str, type]]:
    name = f"Tshard{type(placement).__name__}"  # A graph may hold torch's placements too.
    arguments = ", ".join(map(repr, placement.__reduce__()[1]))
    return f"{name}({arguments})", {name: type(placement)}


def allow_in_graphs() -> None:
    """Let graphs hold placements and meshes."""
    for kind, fields in {Shard: "dim groups unit", Replicate: "", Partial: "reduce_op p"}.items():
        members = f"is_shard is_replicate is_partial {fields}".split()
        dynamo.allow_as_constant(kind, _as_code, members)
    dynamo.allow_meshes_in_graphs()


# The installers of rows in patches.py.


def conform_plain_gradients() -> None:
    subclass.add_to_tensor("__coerce_same_metadata_as_tangent__", conform_gradient)


def keep_upsampling_whole() -> None:
    subclass.keep_upsampling_whole(ShardedTensor)


def fill_dynamos_gaps() -> None:
    dynamo.keep_across_graph_breaks(Placement)
    dynamo.allow_in_loops(ShardedTensor)
    dynamo.bind_inner_sizes_first(ShardedTensor, "_shard")


def allow_in_branches() -> None:
    compat.allow_as_branch_input(ShardedTensor)
