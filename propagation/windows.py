"""Spatial parallel's geometry: which inputs does a stretch of a local op's results need?

Convolution, pooling, resampling and padding read only nearby inputs. The ones that other ranks hold
are the *halo*, which `tshard.local.halos` fetches.

A rank runs the op unchanged, padding and all, on a window of the input that is a little longer than
what it needs. Results near a false edge are wrong, and are cut off. Each geometry below gives that
window, along one dim, for the results that are `wanted`.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from tshard.propagation.call import Call
from tshard.propagation.spec import Shape, Spec

# Matches the ATen names of these ops. Its groups: the kind, the number of spatial dims,
# antialiasing.
SPATIAL = re.compile(
    r"_?((?:adaptive_)?(?:avg|max)_(?:un)?pool|(?:reflection|replication)_pad|upsample_[a-z_]+)"
    r"(\d)d(_aa)?(?:_with_indices)?(?:_backward)?"
)
_REACH = {"nearest": 0, "linear": 1, "cubic": 2, "lanczos": 3}  # Of an interpolation, to each side.


class Window(NamedTuple):
    """Along one dim. The op runs on the inputs `run`, and its first result is then `first`."""

    needed: range  # The inputs that the wanted results read. The rest of `run` may hold anything.
    run: range
    first: int
    results: int  # How many it gives.


class Sliding(NamedTuple):
    """Convolution and pooling."""

    size: int
    result_size: int
    extent: int
    stride: int
    padding: int

    def window(self, wanted: range) -> Window:
        size, stride = self.size, self.stride
        start = min(max(wanted[0] * stride - self.padding, 0), size)
        stop = min(max(wanted[-1] * stride - self.padding + self.extent, 0), size)
        # Some kernels refuse an input that is shorter than they are.
        first = max(min(start, size - self.extent), 0) // stride
        dropped = max(size - max(stop, first * stride + self.extent), 0) // stride
        run = range(first * stride, size - dropped * stride)
        return Window(range(start, stop), run, first, self.result_size - first - dropped)


class Spreading(NamedTuple):
    """Transposed convolution."""

    size: int
    result_size: int
    extent: int
    stride: int
    padding: int

    def window(self, wanted: range) -> Window:
        size, stride = self.size, self.stride
        start = min(max(-(-(wanted[0] + self.padding - self.extent + 1) // stride), 0), size)
        stop = min((wanted[-1] + self.padding) // stride + 1, size)
        first = min(start, wanted[0] // stride, size - 1)
        dropped = min(size - max(stop, first + 1), (self.result_size - wanted.stop) // stride)
        results = self.result_size - (first + dropped) * stride
        return Window(range(start, stop), range(first, size - dropped), first * stride, results)


class Scaling(NamedTuple):
    """Resampling whose pattern repeats after `inputs` inputs, which give `results` results."""

    size: int
    inputs: int
    results: int
    reach: int

    def window(self, wanted: range) -> Window:
        start = max(wanted[0] * self.inputs // self.results - self.reach, 0)
        stop = min(-(-wanted.stop * self.inputs // self.results) + self.reach, self.size)
        first, end = start // self.inputs, -(-stop // self.inputs)
        run = range(first * self.inputs, end * self.inputs)
        return Window(range(start, stop), run, first * self.results, (end - first) * self.results)


class Interpolating(NamedTuple):
    """Any other resampling. Result `i` reads the `taps` inputs from `first_tap(i)` on."""

    size: int
    result_size: int
    step: float
    reach: int

    @property
    def taps(self) -> int:
        return min(2 * self.reach + math.ceil(self.step) + 2, self.size)

    def first_tap(self, result: int) -> int:
        return min(max(math.floor(result * self.step) - self.reach - 1, 0), self.size - self.taps)

    def window(self, wanted: range) -> Window:
        if len(wanted) == 1:  # With antialiasing, torch's result of width 1 is wrong.
            wanted = range(max(wanted[0] - 1, 0), min(wanted[0] + 2, self.result_size))
        run = range(self.first_tap(wanted[0]), self.first_tap(wanted[-1]) + self.taps)
        return Window(run, run, wanted[0], len(wanted))


class Mirroring(NamedTuple):
    """Padding with copies of the inputs at an edge."""

    size: int
    before: int
    after: int

    def window(self, wanted: range) -> Window:
        size, least = self.size, min(max(self.before, self.after) + 1, self.size)
        start = max(min(wanted[0] - self.before, size - least), 0)
        stop = min(max(wanted.stop - self.before, start + least), size)
        run = range(start, stop)
        return Window(run, run, start, len(run) + self.before + self.after)


class Shifting(NamedTuple):
    """Padding with a constant, or cropping. The window is the result: nothing runs."""

    size: int
    before: int

    def window(self, wanted: range) -> Window:
        run = range(wanted.start - self.before, wanted.stop - self.before)
        return Window(range(max(run.start, 0), min(run.stop, self.size)), run, wanted[0], len(run))


Geometry = Sliding | Spreading | Scaling | Interpolating | Mirroring | Shifting


def shapes_of(call: Call) -> tuple[Shape, Shape]:
    """Of the forward op's input and result, for the op or its backward."""
    gradient = call.get("grad_output")
    if gradient is None:
        return call.operands[0].shape, call.results[0].shape
    return (call.get("input") or call.results[0]).shape, gradient.shape


def cut_dims(call: Call, first: int = 0) -> list[int]:
    """The dims from `first` on along which ranks hold one stretch each of the operands now."""
    ndim = len(shapes_of(call)[0])
    images = [
        spec
        for name, spec in zip(call.owners, call.operands, strict=True)
        if name not in ("weight", "bias") and spec.ndim == ndim
    ]
    if 0 in (*shapes_of(call)[0], *shapes_of(call)[1]):
        return []
    return [dim for dim in range(first, ndim) if _is_in_stretches(images, dim)]


def _is_in_stretches(specs: list[Spec], dim: int) -> bool:
    return any(s.axes_of(dim) for s in specs) and all(len(s.factors[dim]) == 1 for s in specs)


def geometry_of(call: Call, dim: int) -> Geometry | None:
    """None if a result may depend on all of the dim."""
    name, (source, result) = call.schema.name, shapes_of(call)
    size, result_size, back = source[dim], result[dim], dim - len(source)

    def option(key: str, default: int) -> int:
        """The op's argument `key` for this dim. One value stands for all dims."""
        given = call.get(key) or [default]
        return given if isinstance(given, int) else int(given[back if len(given) > 1 else 0])

    if name == "constant_pad_nd":
        return Shifting(size, _padding(call.pad, back)[0])
    if name in ("slice", "slice_backward"):
        start = slice(call.start, call.end).indices(size)[0]
        return Shifting(size, -start) if call.step == 1 else None
    found = SPATIAL.fullmatch(name)
    kind = found[1] if found else "convolution"
    if kind in ("avg_pool", "max_pool", "convolution"):
        kernel = option("kernel_size", 1) if found else call.weight.shape[back]
        extent = option("dilation", 1) * (kernel - 1) + 1
        motion = Spreading if call.get("transposed") else Sliding
        return motion(size, result_size, extent, option("stride", kernel), option("padding", 0))
    if kind.endswith("pad"):
        amounts = _padding(call.padding, back)
        return Mirroring(size, *amounts) if min(amounts) >= 0 else None
    common = math.gcd(size, result_size)
    if kind.startswith("adaptive"):
        return Scaling(size, size // common, 1, 0) if common == result_size else None
    return _resampling(call, dim, kind, bool(found and found[3])) if "upsample" in kind else None


def _padding(amounts: list[int], back: int) -> tuple[int, int]:
    """The padding before and after the dim `back`, which is negative, from a list as `F.pad`'s."""
    before, after, *_ = *amounts[-2 * back - 2 :], 0, 0
    return before, after


def scale_name(call: Call, back: int) -> str:
    """The name of the upsampling op's scale argument for the dim `back`, which is negative."""
    return [name for name in call.schema.arguments if name.startswith("scales")][back]


def _resampling(call: Call, dim: int, kind: str, is_smoothed: bool) -> Geometry | None:
    """The geometry of an upsampling op. `is_smoothed` means antialiased, which widens its reach."""
    source, result = shapes_of(call)
    size, result_size = source[dim], result[dim]
    if "scale_factors" in call.schema.arguments or not call.operands[0].dtype.is_floating_point:
        return None
    reach = next(taps for word, taps in _REACH.items() if word in kind)
    scale = call.get(scale_name(call, dim - len(source)))
    step = 1 / scale if scale else size / result_size
    if call.get("align_corners"):
        step = (size - 1) / max(result_size - 1, 1)
    elif result_size * step == size and math.log2(step).is_integer():  # So no index is rounded.
        inputs, results = int(max(step, 1)), int(max(1 / step, 1))
        return Scaling(size, inputs, results, reach * (inputs if is_smoothed else 1))
    if size == result_size and step != 1:  # Some kernels then ignore the scale.
        return None
    return Interpolating(
        size, result_size, step, math.ceil(reach * max(step if is_smoothed else 1, 1))
    )


def windowed_dims(call: Call, first: int = 0) -> list[int]:
    """Those of the `cut_dims` that can stay cut. A plan's search sees none."""
    return [dim for dim in cut_dims(call, first) if geometry_of(call, dim)]
