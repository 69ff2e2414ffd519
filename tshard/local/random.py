"""Random fills whose values depend on an element's index in the whole, and never on the layout.

So a sharded initialisation or dropout matches one device's, given the same seed on every rank.
Nothing is communicated, and every rank's generator advances as it would for the whole tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tshard.kernels import backend, philox
from tshard.local.site import Function, Site, local
from tshard.propagation.spec import dense_strides, stride_order
from tshard.transfer import sizes

BY_INDEX: tuple[str, ...] = ("cuda",)  # Devices whose generator can jump to any element.


@local("random_fill", any_size=True)
def random_fill(site: Site) -> Function:
    """A GPU generates just its shard. Torch's CPU generator cannot skip ahead, so it draws all.

    So does a graph, of which the compiler computes only the part that is kept.
    """
    call, spec = site.call, site.outputs[0]
    source, distribution = call.operands[0], _distribution(site)
    shape = site.whole_shape(spec)
    memory = sizes.dense_strides(shape, source) if site.is_traced else source.strides

    def draw_whole(shard: Tensor, *args: object, **kwargs: object) -> Any:
        if shard.is_meta and distribution and kwargs.get("device") is None:
            # A dry run should hold what a GPU would.
            return site.op(shard if call.written else site.blank(spec, shard), *args, **kwargs)
        whole = shard.new_empty_strided(shape, memory)
        if call.schema.name != "native_dropout":
            drawn = site.narrowed(site.op(whole, *args, **kwargs), spec, borrow=bool(call.written))
            return shard.copy_(drawn) if call.written else drawn
        # Dropout of ones gives the scaled mask, of which this rank applies its part.
        noise, kept = site.op(torch.ones_like(whole), *args, **kwargs)
        return shard * site.narrowed(noise, spec, True), site.narrowed(kept, site.outputs[1])

    if site.is_traced or site.mesh.device_type not in BY_INDEX or distribution is None:
        return draw_whole
    spans = [site.spans(spec, dim) for dim in range(spec.ndim)]
    strides = dense_strides(spec.shape, stride_order(spec.strides))

    def draw_shard(shard: Tensor, *args: Any, **kwargs: Any) -> object:
        if shard.device.type not in BY_INDEX or kwargs.get("device") not in (None, shard.device):
            return draw_whole(shard, *args, **kwargs)
        kind, first, second = distribution
        generator, drops = kwargs.get("generator"), kind == "dropout"
        stream = philox.reserve(generator, shard.device, spec.numel, spec.dtype, drops)
        if drops:
            return philox.dropout(shard, spans, strides, first, stream)
        result = shard if call.written else site.blank(spec, shard)
        philox.fill(result, spans, strides, kind, first, second, stream)
        return result

    return draw_shard


def _distribution(site: Site) -> tuple[str, float, float] | None:
    """The kernel's name and parameters for this call. None leaves it, and its errors, to torch."""
    call, spec = site.call, site.outputs[0]
    name = call.schema.name
    if spec.dtype not in (*backend.TRITON_DTYPES, torch.float64) or not spec.numel:
        return None
    if name in ("uniform", "rand_like"):
        low, high = call.get("from", 0.0), call.get("to", 1.0)
        return ("uniform", low, high) if low <= high else None
    if name in ("normal", "randn_like"):
        mean, deviation = call.get("mean", 0.0), call.get("std", 1.0)
        return ("normal", mean, deviation) if deviation >= 0 else None
    if (
        name in ("bernoulli", "native_dropout")
        and 0 < call.p < 1
        and call.get("train") is not False
    ):
        return name.removeprefix("native_"), call.p, 0.0
    return None
