"""Spatial parallel by halo exchange: convolution, pooling, resampling and padding on a cut dim.

A rank holds one stretch of an image, such as [B, C, H/n, W]. Its results near the cut also read a
few rows of its neighbours, the *halo*: [B, C, rows, W].

    forward    one all-to-all fetches the halo from whichever ranks hold it
    backward   one all-to-all returns the halo's gradient, which its holders add to their own; the
               weight's gradient needs the halo fetched once more

propagation/windows.py says which inputs a rank needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tshard.comm.collectives import Channel
from tshard.events import OpCause
from tshard.local.interpolation import Taps
from tshard.local.site import Function, Site
from tshard.propagation import windows
from tshard.propagation.call import map_leaves
from tshard.propagation.spec import Coordinate, Spec
from tshard.transfer.parcels import Delivery, tied

Box = dict[int, range]  # Along each dim that is cut, indices of the whole.


def _held(spec: Spec, dims: Sequence[int], where: Coordinate) -> Box:
    """The indices of `dims` that the rank at `where` holds."""
    spans = {dim: spec.spans(dim, where)[0] for dim in dims}
    return {dim: range(start, start + length) for dim, (_, start, length) in spans.items()}


def _common(one: Box, other: Box) -> Box | None:
    """The intersection of two boxes, or None if it is empty."""
    box = {
        d: range(max(a.start, other[d].start), min(a.stop, other[d].stop)) for d, a in one.items()
    }
    return box if all(box.values()) else None


def _part(tensor: Tensor, covered: Box, box: Box) -> Tensor:
    """A view of the indices `box`, in a tensor that holds the indices `covered`."""
    for dim, wanted in box.items():
        tensor = tensor.narrow(dim, wanted.start - covered[dim].start, len(wanted))
    return tensor


def _shape(like: Tensor, box: Box) -> list[int]:
    return [len(box[dim]) if dim in box else size for dim, size in enumerate(like.shape)]


def _filled(like: Tensor, box: Box, value: Any = 0) -> Tensor:
    """A new tensor for the indices `box`, filled with `value`.

    Its dims are nested as in `like`, since kernels choose their result's order by that.
    """
    order = sorted(range(like.ndim), key=lambda dim: -like.stride()[dim])
    nested = like.new_full([_shape(like, box)[dim] for dim in order], value)
    return nested.permute([order.index(dim) for dim in range(like.ndim)])


class Halos:
    """Who holds and who needs which inputs, among the ranks that share the cut `dims`.

    Attributes:
        wanted: The results that this rank must end up with.
        run: The window of inputs that it runs the op on.
        made: The results that the op then gives, which include the `wanted` ones.
        is_idle: Whether it wants no result. It must still give the others their halos.
    """

    def __init__(self, site: Site, dims: Sequence[int], source: Spec, result: Spec) -> None:
        self.geometries = {dim: g for dim in dims if (g := windows.geometry_of(site.call, dim))}
        axes = tuple(sorted(axis for dim in dims for axis in source.axes_of(dim)))
        peers, self._own = site.mesh.peers(site.here, axes), site.mesh.position(axes)
        self._held = [_held(source, dims, peer) for peer in peers]
        wanted = [_held(result, dims, peer) for peer in peers]
        self._needed = [{d: w.needed for d, w in self._windows(box).items()} for box in wanted]
        self.wanted, own = wanted[self._own], self._windows(wanted[self._own])
        self.is_idle = not all(self.wanted.values())
        self.run = {dim: window.run for dim, window in own.items()}
        self.made = {dim: range(w.first, w.first + w.results) for dim, w in own.items()}
        # All ranks work this out alike, so they agree on whether there is a collective at all.
        reaches_out = any(
            _common(needed, held) != needed
            for needed, held in zip(self._needed, self._held, strict=True)
            if all(needed.values())
        )
        cause = OpCause(site.call, site.selection, swaps_halos=True)
        self._channel = Channel(site.mesh, axes, cause) if reaches_out else None

    def _windows(self, wanted: Box) -> dict[int, windows.Window]:
        if not all(wanted.values()):
            return dict.fromkeys(wanted, windows.Window(range(0), range(0), 0, 0))
        return {dim: geometry.window(wanted[dim]) for dim, geometry in self.geometries.items()}

    def fetch(self, shard: Tensor, fill: object = 0) -> Tensor:
        """This rank's window of the input. What no wanted result reads is `fill`."""
        held, needed = self._held[self._own], self._needed[self._own]
        if self._channel is None and self.run == held:
            return shard
        given = [_common(held, box) for box in self._needed]
        taken = [_common(needed, box) for box in self._held]
        return self._swap(
            shard, held, given, _filled(shard, self.run, fill), self.run, taken, False
        )

    def give_back(self, window: Tensor) -> Tensor:
        """From the gradient of a window to that of this rank's shard."""
        held, needed = self._held[self._own], self._needed[self._own]
        if self._channel is None and self.run == held:
            return window
        given = [_common(needed, box) for box in self._held]
        taken = [_common(held, box) for box in self._needed]
        return self._swap(window, self.run, given, _filled(window, held), held, taken, True)

    def _swap(
        self,
        source: Tensor,
        covered: Box,
        given: list[Box | None],
        target: Tensor,
        filled: Box,
        taken: list[Box | None],
        adds: bool,
    ) -> Tensor:
        """Give each rank its box of `source`, and write or add the boxes `taken` into `target`.

        `covered` and `filled` are the indices that `source` and `target` hold.
        """
        pieces = [[_part(source, covered, box)] if box else [] for box in given]
        shapes = [[_shape(source, box)] if box else [] for box in taken]
        # This rank's own piece does not go through the collective.
        kept, pieces[self._own], shapes[self._own] = pieces[self._own], [], []
        delivery = self._channel and Delivery(self._channel, pieces, shapes, source)
        arrived = delivery.wait() if delivery else pieces
        arrived[self._own] = kept
        for box, found in zip(taken, arrived, strict=True):
            if box:
                place = _part(target, filled, box)
                (place.add_ if adds else place.copy_)(found[0])
        is_unread = delivery and not delivery.received.numel()
        return tied(target, [delivery.received]) if delivery and is_unread else target

    def crop(self, result: Tensor) -> Tensor:
        """Cut the `made` results down to the `wanted` ones."""
        if self.made == self.wanted:
            return result
        return _part(result, self.made, self.wanted).clone()

    def uncrop(self, shard: Tensor) -> Tensor:
        """The backward of `crop`: zeros for the results that were cut off."""
        if self.made == self.wanted:
            return shard
        result = _filled(shard, self.made)
        _part(result, self.made, self.wanted).copy_(shard)
        return result


def _renumbered(indices: Tensor, old: Sequence[range], new: Sequence[range]) -> Tensor:
    """Convert max pooling's flat indices from counting through the box `old` to the box `new`."""
    result, step = torch.zeros_like(indices), 1
    for source, target in zip(reversed(old), reversed(new), strict=True):
        result += (indices % len(source) + (source.start - target.start)) * step
        indices, step = indices // len(source), step * len(target)
    return result


def with_halos(site: Site, space: int, changes: dict[str, Any]) -> Function | None:
    """The form of an op over the last `space` dims, or None if none of those is cut.

    `changes` are arguments that differ on a shard for other reasons.
    """
    call = site.call
    is_backward = "grad_output" in call.owners
    image = next((name for name in ("input", "self") if name in call.owners), None)
    source = site.input(image) if image else site.outputs[0]
    result = site.input("grad_output") if is_backward else site.outputs[0]
    spatial = range(source.ndim - space, source.ndim)
    dims = [dim for dim in spatial if source.axes_of(dim)]
    if not dims or 0 in site.shape(source)[: spatial[0]] + site.shape(result)[: spatial[0]]:
        return None
    halos = Halos(site, dims, source, result)
    whole = [range(source.shape[dim]) for dim in spatial]
    window = [halos.run.get(dim, range(source.shape[dim])) for dim in spatial]
    taps = [
        Taps(call, dim, geometry, halos.made[dim])
        for dim, geometry in halos.geometries.items()
        if isinstance(geometry, windows.Interpolating) and not halos.is_idle
    ]
    changes = changes | _window_arguments(site, halos, source, result, spatial)
    # Other backward ops read only the shape of the input.
    reads_input = "weight" in call.owners and call.get("output_mask", [0, 1])[1]

    def run(given: dict[str, Any]) -> Any:
        return call.op(**given | changes)

    def idle(*read: Tensor) -> Any:
        return map_leaves(lambda blank: tied(blank, read), site.skip(*read), Tensor)

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(call.schema.arguments, args, strict=False)) | kwargs
        assert image is not None
        fetched = halos.fetch(given[image])
        if halos.is_idle:
            return idle(fetched)
        for each in taps:
            fetched = each.forward(fetched)
        found = run(given | {image: fetched})
        if isinstance(found, Tensor):
            return halos.crop(found)
        return halos.crop(found[0]), _renumbered(halos.crop(found[1]), window, whole)

    def backward(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(call.schema.arguments, args, strict=False)) | kwargs
        if image:
            shard = given[image]
            given[image] = halos.fetch(shard) if reads_input else _filled(shard, halos.run)
        if halos.is_idle:
            found = idle(given["grad_output"], given[image or "grad_output"])
        else:
            if "indices" in given:
                given["indices"] = halos.uncrop(_renumbered(given["indices"], whole, window))
            found = run(given | {"grad_output": halos.uncrop(given["grad_output"])})
        first, *rest = [found] if isinstance(found, Tensor) else found
        if first is not None and call.get("output_mask", [True])[0]:
            for each in taps:
                first = each.backward(first)
            first = halos.give_back(_filled(first, halos.run) if halos.is_idle else first)
        return (first, *rest) if rest else first

    return backward if is_backward else forward


def _window_arguments(
    site: Site, halos: Halos, source: Spec, result: Spec, spatial: range
) -> dict[str, Any]:
    """Sizes among the op's arguments. Along a dim that has taps, it is left nothing to do."""
    before, after = list(site.shape(source)), list(site.shape(result))
    changes: dict[str, Any] = {}
    for dim, geometry in halos.geometries.items():
        before[dim], after[dim] = len(halos.run[dim]), len(halos.made[dim])
        if isinstance(geometry, windows.Interpolating):
            before[dim] = after[dim]
            changes[windows.scale_name(site.call, dim - source.ndim)] = None
    sizes = {"input_size": before, "output_size": after[spatial[0] :]}
    return changes | {name: sizes[name] for name in sizes if name in site.call.schema.arguments}


def shifted(site: Site, dims: Sequence[int], fill: object = 0) -> Function:
    """Constant padding or a slice along cut dims, or a slice's backward."""
    if site.call.schema.name == "slice_backward":
        gradient_halos = Halos(site, dims, site.outputs[0], site.inputs[0])
        return lambda gradient, *_: gradient_halos.give_back(gradient).clone()
    halos = Halos(site, dims, site.inputs[0], site.outputs[0])

    def run(shard: Tensor, *_: Any, **__: Any) -> Tensor:
        if halos.is_idle:  # Its window is empty along every dim.
            return tied(site.blank(site.outputs[0], shard), [halos.fetch(shard)])
        return halos.fetch(shard, fill)

    return run
