"""Ops whose arguments give sizes of the whole, which a rank must turn into sizes of its shard."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tshard.local.halos import shifted, with_halos
from tshard.local.site import Function, Site, local
from tshard.propagation.call import Call
from tshard.propagation.rules.views import is_trimmed
from tshard.propagation.spec import Spec
from tshard.propagation.windows import SPATIAL


@local("_unsafe_view squeeze view", any_size=True)
def view(site: Site) -> Function | None:
    """A shard may have dims of size 1 that the whole has not, so `squeeze` names its result."""
    if site.call.get("dtype") is not None or site.is_empty:
        return None
    shape = site.shape(site.outputs[0])
    sizes = shape or ((),)  # Torch parses separate numbers faster.
    return lambda shard, *_: shard.view(*sizes)


@local("expand new_empty new_full new_ones new_zeros", any_size=True)
def sized(site: Site) -> Function | None:
    return None if site.is_empty else site.with_arguments(size=site.shape(site.outputs[0]))


@local("new_empty_strided", any_size=True)
def strided(site: Site) -> Function:
    spec = site.outputs[0]
    return site.with_arguments(size=site.shape(spec), stride=site.strides(spec))


@local("diagonal_backward select_backward slice_backward unfold_backward", any_size=True)
def input_sized(site: Site) -> Function | None:
    if site.call.schema.name == "slice_backward" and trims(site.call, site.inputs[0]):
        return _trimming(site)
    return None if site.is_empty else site.with_arguments(input_sizes=site.shape(site.outputs[0]))


def trims(call: Call, source: Spec) -> bool:
    """Whether a slice, or its backward, takes elements from other ranks."""
    return bool(source.axes_of(call.dim % source.ndim)) and is_trimmed(call)


def _trimming(site: Site) -> Function:
    for dim in range(site.inputs[0].ndim):
        site.fix_sizes(dim)
    return shifted(site, [site.call.dim % site.inputs[0].ndim])


@local("constant_pad_nd", any_size=True)
def pad(site: Site) -> Function | None:
    """Pad the whole dims locally. Padding a cut dim shifts its shards, by a halo exchange."""
    call, source = site.call, site.inputs[0]
    padded = {source.ndim - 1 - i // 2 for i, amount in enumerate(call.pad) if amount}
    cut = [dim for dim in sorted(padded) if source.axes_of(dim)]
    if not cut:
        return None
    for dim in range(source.ndim):
        site.fix_sizes(dim)
    rest = [0 if source.ndim - 1 - i // 2 in cut else amount for i, amount in enumerate(call.pad)]
    shift = shifted(site, cut, call.value)
    return lambda shard, *_, **__: shift(site.op(shard, rest, call.value))


@local("spatial", any_size=True)
def spatial(site: Site) -> Function | None:
    """Pooling, padding and resampling."""
    found = SPATIAL.fullmatch(site.call.schema.name)
    assert found
    space, result = int(found[2]), site.outputs[0]
    is_cut = any(map(result.axes_of, range(result.ndim - space, result.ndim)))
    is_sized = "input_size" in site.call.schema.arguments and bool(result.shard_axes)
    for dim in range(result.ndim if is_cut or is_sized else 0):
        site.fix_sizes(dim)
    if is_cut or site.is_empty:
        return with_halos(site, space, {})
    return site.with_arguments(input_size=site.shape(result)) if is_sized else None


@local("slice", any_size=True)
def slice_(site: Site) -> Function | None:
    """Slice the shard, at this rank's share of the whole's bounds."""
    call, source = site.call, site.inputs[0]
    dim = call.dim % source.ndim
    if not source.axes_of(dim):
        return site.op
    if trims(call, source):
        return _trimming(site)
    site.fix_sizes(dim)
    # The rule shards this dim only within equal blocks, so the bounds scale with the shard.
    size, held = source.shape[dim], source.local_shape(site.here)[dim]
    start = slice(call.start, call.end).indices(size)[0] * held // size
    length = site.outputs[0].local_shape(site.here)[dim]
    return lambda shard, *_, **__: shard.narrow(dim, start, length)


@local("split split_with_sizes unsafe_split unsafe_split_with_sizes", any_size=True)
def split(site: Site) -> Function:
    dim = site.call.dim % site.inputs[0].ndim
    if not site.inputs[0].axes_of(dim):
        return site.op
    site.fix_sizes(dim)
    sizes = [spec.local_shape(site.here)[dim] for spec in site.outputs]
    return lambda shard, *_, **__: shard.split_with_sizes(sizes, dim)


@local("convolution convolution_backward")
def convolution(site: Site) -> Function:
    """Convolve with this rank's groups and channels, and with halos if space is cut."""
    call, source, weight = site.call, site.input("input"), site.input("weight")
    changes: dict[str, Any] = {}
    if call.groups > 1:
        changes["groups"] = call.groups * site.shape(source)[1] // source.shape[1]
    is_forward = call.schema.name == "convolution"
    if not is_forward and call.bias_sizes:
        changes["bias_sizes"] = [site.shape(site.input("grad_output"))[1]]
    if haloed := with_halos(site, weight.ndim - 2, changes):
        return haloed
    if not site.is_empty:
        return site.with_arguments(**changes)
    space = [1] * (weight.ndim - 2)

    def without_channels(first: Tensor, second: Tensor, bias: Any, *args: object) -> Any:
        """The bias, and its gradient, do not depend on the channels that this rank lacks."""
        blank = site.skip(first)
        if is_forward:
            return blank if bias is None else blank + bias.view(len(bias), *space)
        summed = [0, *range(2, first.ndim)]
        return *blank[:2], first.sum(summed) if blank[2] is not None else None

    return without_channels
