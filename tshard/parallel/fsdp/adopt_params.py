"""Keeping a scheduled model's parameters where its options want them, whatever replaces them."""

from __future__ import annotations

from torch import nn

from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.dispatch.local_batch import move_to_variant
from tshard.core.layouts import as_placements
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel import place_params
from tshard.parallel.fsdp import cpu_offload
from tshard.parallel.huggingface import lora


def adopt(parameter: ShardedTensor, mesh: Mesh) -> bool:
    """False if it lies on a mesh of its own, and so is none of the scheduler's business."""
    own = mesh_in(parameter._value.spec)
    if own is not mesh:
        if not (mesh.local_axes and own.axes_within(mesh) is not None):
            return False
        move_to_variant(parameter, mesh)
    if parameter._settings.offload:
        cpu_offload.move_to_host(parameter, mesh.device)
    return True


def adopt_plain(model: nn.Module, mesh: Mesh) -> None:
    """Place parameters that were added later, such as adapters, with the first rank's values."""
    place_params.require_shardable(model)
    known, plain = {}, []
    for name, parameter in model.named_parameters():
        if isinstance(parameter, ShardedTensor) and spec_of(parameter).mesh.shape == mesh.shape:
            known[name] = spec_of(parameter).placements
        elif not (isinstance(parameter, ShardedTensor) or place_params.is_quantised(parameter)):
            plain.append(name)
    if plain:
        beside, replicated = lora.following(model, known), as_placements(None, mesh)
        layouts = {name: beside.get(name, replicated) for name in plain}
        place_params.place_parameters(model, mesh, layouts, 0, with_buffers=False)
