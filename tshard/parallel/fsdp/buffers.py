"""Buffers such as BatchNorm's statistics, which each rank updates from its own batch.

As under DDP, all take the first rank's: one broadcast for each dtype. It comes after backward,
where all ranks are, since they may run forward any number of times.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor, nn

from tshard._torch import objects
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh


def modules_with_state(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _stored_buffers(module)]


def _stored_buffers(module: nn.Module) -> list[Tensor]:
    """The others, such as rotary frequencies, are caches that ranks may size differently."""
    return [
        buffer
        for name, buffer in module.named_buffers(recurse=False)
        if type(buffer) is Tensor and objects.is_saved_in_state_dict(module, name)
    ]


def broadcast_buffers(modules: list[nn.Module], mesh: Mesh) -> None:
    by_kind: dict[object, list[Tensor]] = defaultdict(list)
    for module in modules:
        for buffer in _stored_buffers(module):
            if buffer.layout is torch.strided and buffer.numel():
                # `.data` leaves the version alone, since another graph may have saved the buffer.
                by_kind[buffer.dtype, buffer.device].append(buffer.data)
    channel = Channel(mesh, mesh.local_axes, "giving all ranks the first one's buffers")
    for buffers in by_kind.values():
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        channel.broadcast(flat, 0)
        for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(part.view(buffer.shape))
