"""Weights that a rank did not use, which DDP calls unused parameters.

Such a rank sends zeros. If all did, there must be no gradient, or weight decay and momentum would
move a weight that one device leaves alone. One all-reduce of a flag for each weight finds out.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor
from tshard.kernels.backend import is_capturing


def count_ranks(
    flags: Sequence[bool], mesh: Mesh, device: torch.device, needs_answer: bool
) -> list[int] | None:
    """How many ranks set each flag. Only a rank that `needs_answer` gets it, by a host sync."""
    if all(flags):
        counts = torch.ones(len(flags), dtype=torch.int32, device=device)
    else:  # Built on the device, since a CUDA graph cannot hold a copy from pageable memory.
        no, yes = torch.arange(2, dtype=torch.int32, device=device)
        counts = torch.stack([yes if flag else no for flag in flags])
    Channel(mesh, mesh.local_axes, "finding the weights that no rank used").all_reduce(counts)
    if not needs_answer or counts.is_meta or is_capturing(device):
        return None
    return counts.tolist()


class UsedParams:
    """What this rank has used since gradients were last summed."""

    def __init__(self) -> None:
        self.is_used: dict[ShardedTensor, bool] = {}
        self._had_no_gradient: set[ShardedTensor] = set()

    def note(self, parameters: Sequence[ShardedTensor], gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            self.is_used[parameter] = gradient is not None or self.is_used.get(parameter, False)
            if parameter.grad is None:
                self._had_no_gradient.add(parameter)

    def drop_unused(self, mesh: Mesh, device: torch.device) -> None:
        flags = [*self.is_used.values()]
        users = count_ranks(flags, mesh, device, needs_answer=not all(flags))
        idle = {
            parameter: parameter.grad
            for parameter, count in zip(self.is_used, users or (), strict=False)
            if not count and parameter in self._had_no_gradient and parameter.grad is not None
        }
        if idle:  # It may have got a gradient outside its block.
            found = torch.stack([gradient.any() for gradient in idle.values()]).tolist()
            for parameter, has_any in zip(idle, found, strict=True):
                if not has_any:
                    parameter.grad = None
