"""Resampling along one dim by explicit weights, where no window repeats the whole's pattern."""

from __future__ import annotations

import torch
from torch import Tensor

from tshard.kernels.backend import compute_dtype
from tshard.propagation import windows
from tshard.propagation.call import Call


class Taps:
    """Resampling along one dim as a weighted sum of `taps` neighbouring inputs for each result.

    The weights are torch's own, found by running the op on *combs*. Comb `t` is 1 at the inputs
    whose index is `t` modulo `taps`, and 0 elsewhere. A result reads just one tooth of each comb,
    so its value there is that input's weight.
    """

    def __init__(self, call: Call, dim: int, geometry: windows.Interpolating, wanted: range):
        self._call, self._dim, self._geometry, self._wanted = call, dim, geometry, wanted
        self._run = range(
            geometry.first_tap(wanted[0]), geometry.first_tap(wanted[-1]) + geometry.taps
        )

    def _weights(self, like: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each tap, every result's place in the window, and its weight."""
        call, (size, _, step, reach), taps = self._call, self._geometry, self._geometry.taps
        device, back = like.device, self._dim - like.ndim
        space = like.ndim - 2
        line = [-1 if dim == self._dim else 1 for dim in range(like.ndim)]
        teeth = torch.arange(taps, device=device).unsqueeze(1)
        combs = (torch.arange(size, device=device) % taps == teeth).to(compute_dtype(like.dtype))
        options = {k: call.get(k) for k in ("align_corners",) if k in call.schema.arguments}
        options[windows.scale_name(call, back)] = call.get(windows.scale_name(call, back))
        combs = combs.view(1, taps, *line[2:])
        result_size = [2] * space  # With antialiasing, torch's result of width 1 is wrong.
        result_size[back] = size
        combs = combs.expand(1, taps, *result_size).contiguous()
        result_size[back] = windows.shapes_of(call)[1][self._dim]
        op = getattr(torch.ops.aten, call.schema.name.removesuffix("_backward")).default
        weights = (
            op(combs, result_size, **options)[0]
            .movedim(back, 1)
            .reshape(taps, result_size[back], -1)
        )
        wanted = torch.arange(self._wanted.start, self._wanted.stop, device=device)
        first = ((wanted.double() * step).floor().long() - reach - 1).clamp(0, size - taps)
        places = first + (teeth - first) % taps - self._run.start
        own = weights[:, self._wanted.start : self._wanted.stop, 0]
        return [(places[tap], own[tap].reshape(line)) for tap in range(taps)]

    def forward(self, window: Tensor) -> Tensor:
        terms = (
            _weighed(window.index_select(self._dim, places), weights)
            for places, weights in self._weights(window)
        )
        return sum(terms, next(terms)).to(window.dtype)

    def backward(self, gradient: Tensor) -> Tensor:
        shape = list(gradient.shape)
        shape[self._dim] = len(self._run)
        total = gradient.new_zeros(shape, dtype=compute_dtype(gradient.dtype))
        for places, weights in self._weights(gradient):
            total.index_add_(self._dim, places, _weighed(gradient, weights))
        return total.to(gradient.dtype)


def _weighed(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).masked_fill_(weights == 0, 0)  # An unread infinity must not spread.
