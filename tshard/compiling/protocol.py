"""How torch takes a sharded tensor apart at a graph's edges, and puts one together again."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import FunctionMeta

from tshard._torch import dynamo, subclass
from tshard.compiling import sizes
from tshard.compiling import value as traced
from tshard.compiling.conversions import name_of, named_meshes, prepared
from tshard.compiling.transfer import Held
from tshard.compiling.value import Traced
from tshard.core import conversions, creation, dispatch, gradients, joining
from tshard.core.tensor import ShardedTensor, mesh_in, spec_of, wrap
from tshard.core.value import Value
from tshard.propagation import registry
from tshard.propagation.placements import Partial, Placement, Replicate, Shard
from tshard.propagation.spec import Spec

_INNER = ["_shard"]


class Layout(NamedTuple):
    """All that a graph assumes of a tensor, besides sizes. Torch compares, copies and stores it."""

    mesh: str
    placements: tuple[Placement, ...]
    is_parameter: bool
    has_mirrors: bool = False  # A graph could not pass a write on to them.


@lru_cache(maxsize=4096)
def _layout(spec: Spec, has_mirrors: bool) -> Layout:
    return Layout(name_of(mesh_in(spec)), spec.placements, spec.is_parameter, has_mirrors)


def flatten(tensor: ShardedTensor) -> tuple[list[str], Layout]:
    """Guards call this for every input of every call, so it must be quick."""
    value: Any = tensor._value
    if value.is_traced:
        return _INNER, _layout(value.spec, value.has_eager_mirrors)
    spec = spec_of(tensor)
    if spec.shard_axes and not spec.is_parameter and dynamo.is_making_graph():
        # A shard may keep its size when the whole does not. Dynamo would then hold it fixed on
        # just that rank, and the ranks would no longer compile at the same times.
        dims = {dim for dim in range(spec.ndim) if spec.axes_of(dim)}
        dynamo.prefer_symbolic(value.freshen().local, dims)
    return _INNER, _layout(spec, bool((value.root or value).mirrors))


def unflatten(
    inner: dict[str, Tensor], layout: Layout, shape: Sequence[Any], strides: Sequence[Any]
) -> ShardedTensor:
    shard, mesh = inner["_shard"], named_meshes[layout.mesh]
    if type(shard) is Tensor or not dynamo.is_traced(shard):
        spec = Spec(mesh, shape, layout.placements, shard.dtype, strides, layout.is_parameter)
        value = Value(spec, shard)
        value.exposed = True  # It may be saved for backward, or be a view of an input.
        return wrap(value)
    examples = sizes.hints(shape), layout.placements, shard.dtype, sizes.hints(strides)
    spec = Spec(prepared(mesh), *examples, layout.is_parameter)
    whole = sizes.conformed(spec, shape)
    assert mesh.coordinate is not None
    held = spec.local_shape(mesh.coordinate)
    for size, own, example, part in zip(whole, shard.shape, spec.shape, held, strict=True):
        # As a product, which lets torch replace the one symbol by a multiple of the other.
        left, right = (own, part) if isinstance(size, int) else (size, own * (example // part))
        sizes.require_equal(left, right, spec)
    result = Traced(Held(spec, whole, shard), tuple(strides), is_input=True)
    result.has_eager_mirrors = layout.has_mirrors
    return traced.wrap(result)


def _lend_shard(tensor: ShardedTensor) -> Tensor:
    """A graph may keep the shard for backward, or write to it, without telling us."""
    value: Any = tensor._value
    if value.is_traced:
        return value.freshen().local  # type: ignore[no-any-return]
    if value.fragile:
        value.freshen()
    root = value.root or value
    root.exposed = True
    if root.spec.partial_axes and not root.mirrors:
        root.version += 1  # Forget reduce-scatters of the old values.
    return value.local  # type: ignore[no-any-return]


def _replace_shard(tensor: ShardedTensor, shard: Tensor) -> None:
    """Torch swaps in a contiguous copy of a gradient's shard."""
    layout = flatten(tensor)[1]._replace(has_mirrors=False)
    tensor._value = unflatten({"_shard": shard}, layout, tensor.shape, tensor.stride())._value


def guess_gradient(output: ShardedTensor) -> ShardedTensor:
    """Backward is traced for gradients laid out as their outputs are, but never pending."""
    spec = spec_of(output)
    layout = Layout(name_of(mesh_in(spec)), spec.replicated(spec.partial_axes).placements, False)
    return unflatten({"_shard": _lend_shard(output)}, layout, output.shape, output.stride())


def conform_gradient(gradient: Tensor, layout: Any, kind: Any = None) -> Tensor | None:
    """Bring a gradient to the layout that was guessed for it. None makes torch raise."""
    if not isinstance(layout, Layout):
        is_ours = isinstance(gradient, ShardedTensor)
        return gradient.full_tensor() if is_ours and kind is Tensor else None  # type: ignore[attr-defined]
    mesh = named_meshes[layout.mesh]
    moved = conversions.on_mesh(gradient, mesh).redistribute(mesh.device_mesh, layout.placements)
    return unflatten({"_shard": _lend_shard(moved)}, layout, moved.shape, moved.stride())


def cache_key(tensor: ShardedTensor) -> str:
    """For torch's caches on disk: all that decides which graph this tensor leads to."""
    spec, shard = spec_of(tensor), tensor._value.local
    geometry = [(t.shape, t.stride(), t.storage_offset(), t.device) for t in (tensor, shard)]
    settings = [os.environ.get(f"TSHARD_{name}") for name in ("DETERMINISTIC", "KERNELS")]
    notes = tensor.dtype, tensor.requires_grad, tensor.is_inference(), spec.mesh.links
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


def install() -> None:
    for name, member in {
        "_shard": property(_lend_shard, _replace_shard),
        "__tensor_flatten__": flatten,
        "__tensor_unflatten__": subclass.HiddenFromModuleTo(unflatten),
        "__coerce_tangent_metadata__": guess_gradient,
        "_stable_hash_for_caching": cache_key,
    }.items():
        setattr(ShardedTensor, name, member)
    for kind, fields in {Shard: "dim groups unit", Replicate: "", Partial: "reduce_op p"}.items():
        members = f"is_shard is_replicate is_partial {fields}".split()
        dynamo.allow_as_constant(kind, _as_code, members)
    # For an output that backward does not reach, autograd makes plain zeros. Torch asks them.
    Tensor.__coerce_same_metadata_as_tangent__ = conform_gradient  # type: ignore[attr-defined]
    dynamo.allow_meshes_in_graphs()
    for function in _eager_entries():
        dynamo.keep_from_dynamo(function)


def _eager_entries() -> Iterator[Any]:
    """Where the eager runtime is entered. After a graph break, Dynamo would try to compile it."""
    yield from (flatten, unflatten, _lend_shard, conform_gradient)
    for module in (conversions, creation, dispatch, gradients, joining):
        for item in vars(module).values():
            if getattr(item, "__module__", None) == module.__name__:
                if isinstance(item, FunctionMeta):
                    yield item.backward  # type: ignore[attr-defined]
                elif isinstance(item, FunctionType):
                    yield item
