"""Keeping a scheduled model's parameters where its options want them, whatever replaces them."""

from __future__ import annotations

from torch import nn

from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.layouts import as_placements
from tshard.core.local_axes import move_to_variant
from tshard.core.tensor import ShardedTensor
from tshard.parallel import offload, placing
from tshard.parallel.gathering import Options


def make_resident(parameter: ShardedTensor, mesh: Mesh, options: Options) -> bool:
    """False if it lies on a mesh of its own, and so is none of the scheduler's business."""
    own = mesh_in(parameter._value.spec)
    if own is not mesh:
        if not (mesh.local_axes and own.axes_within(mesh) is not None):
            return False
        move_to_variant(parameter, mesh)
    if options.offload:
        offload.move_to_host(parameter, mesh.device)
    return True


def adopt(model: nn.Module, mesh: Mesh, options: Options) -> None:
    """A plain parameter that was added later, such as an adapter, would see only one batch."""
    plain = {
        name: as_placements(None, mesh)
        for name, parameter in model.named_parameters()
        if not isinstance(parameter, ShardedTensor) and not placing.is_quantised(parameter)
    }
    if mesh.local_axes and plain:
        placing.place_parameters(model, mesh, plain, 0, with_buffers=False)
    for parameter in model.parameters():
        if isinstance(parameter, ShardedTensor) and not placing.is_quantised(parameter):
            parameter._reduce_dtype = options.reduce_dtype
            make_resident(parameter, mesh, options)
