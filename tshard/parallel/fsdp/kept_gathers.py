"""All-gathers that wait for their group's next call, instead of belonging to a running one.

They come from a prefetch that the user asked for, or stay because a unit does not reshard. With
`reshard_after_forward=False`, a rollout thus gathers each weight once, and not for each token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from tshard._torch import autograd
from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor
from tshard.kernels.backend import is_capturing
from tshard.parallel.fsdp.all_gather import AllGather
from tshard.parallel.fsdp.options import Options
from tshard.parallel.fsdp.param_groups import ParamGroup

Parameters = Sequence[ShardedTensor]


class KeptGathers:
    def __init__(self, mesh: Mesh, options: Options) -> None:
        self._mesh, self._options = mesh, options
        self._gathers: dict[ParamGroup, tuple[AllGather, object]] = {}

    def start(self, group: ParamGroup, parameters: Parameters) -> None:
        """Unless a gather that still fits is there."""
        gather = self.take(group, parameters) or AllGather(parameters, self._options)
        self.keep(group, parameters, gather)

    def keep(self, group: ParamGroup, parameters: Parameters, gather: AllGather) -> None:
        self.drop(lambda other: other is group)
        self._gathers[group] = gather, self._circumstances(parameters)

    def take(self, group: ParamGroup, parameters: Parameters) -> AllGather | None:
        if group not in self._gathers:
            return None
        gather, circumstances = self._gathers.pop(group)
        if gather.is_of(parameters) and circumstances == self._circumstances(parameters):
            return gather
        gather.wait()
        return None

    def drop(self, is_unwanted: Callable[[ParamGroup], bool]) -> None:
        for group in [*filter(is_unwanted, self._gathers)]:
            self._gathers.pop(group)[0].wait()  # Its buffers must outlive its collective.

    def _circumstances(self, parameters: Parameters) -> object:
        """Between calls a parameter may also be written through `to_local()`, or by a graph."""
        tensors = [tensor for p in parameters for tensor in (p, p._value.local)]
        modes = torch.is_inference_mode_enabled(), is_capturing(self._mesh.device)
        return [*map(autograd.version_of, tensors)], modes
