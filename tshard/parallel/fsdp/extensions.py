"""FSDP2's all-gather extensions, by which torchao's float8 weights travel in 8 bits.

Such a weight is a tensor subclass around one plain tensor. Its parameter here is a `ShardedTensor`
of those plain values, so optimizers and checkpoints need nothing special. For each all-gather a
rank's shard is wrapped again, `fsdp_pre_all_gather` narrows it, and `fsdp_post_all_gather` makes
the weight.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from tshard._torch import objects
from tshard.comm.mesh import mesh_in
from tshard.parallel.place_params import is_extended
from tshard.propagation.spec import Spec


class Extension(NamedTuple):
    """How to wrap a shard in a weight's subclass."""

    kind: Any
    inner_name: str
    settings: object

    def _wrap(self, values: Tensor) -> Any:
        geometry = values.shape, values.stride()
        return self.kind.__tensor_unflatten__({self.inner_name: values}, self.settings, *geometry)

    def before(self, shard: Tensor, own: Spec, whole: Spec) -> tuple[Tensor, Narrowed]:
        """The bytes that travel, and what turns them into the weight."""
        shard = shard.to(whole.dtype)
        wrapped = self._wrap(shard)
        arguments: list[object] = [_ranks_that_split(own)]
        if len(inspect.signature(wrapped.fsdp_pre_all_gather).parameters) > 1:
            policy = MixedPrecisionPolicy(whole.dtype)
            arguments += torch.Size(own.shape), own.strides, None, policy
        sent, metadata = wrapped.fsdp_pre_all_gather(*arguments)
        if [tensor.shape for tensor in sent] != [shard.shape]:
            raise NotImplementedError(
                f"{self.kind.__name__}.fsdp_pre_all_gather must give one tensor like its shard"
            )
        data = sent[0].view(torch.uint8) if sent[0].itemsize == 1 else sent[0]
        blank = self._wrap(
            shard.new_empty(0)
        )  # The second method needs an instance, but no values.
        return data.contiguous(), Narrowed(blank, metadata, sent[0].dtype, whole.dtype)


class Narrowed(NamedTuple):
    instance: Any
    metadata: object
    sent_dtype: torch.dtype
    dtype: torch.dtype

    def weight(self, gathered: Tensor) -> Tensor:
        outputs = (gathered.view(self.sent_dtype),)
        weight: Tensor = self.instance.fsdp_post_all_gather(outputs, self.metadata, self.dtype)[0]
        return weight


def _ranks_that_split(spec: Spec) -> DeviceMesh:
    mesh = mesh_in(spec)
    if mesh.ndim == 1:
        return mesh.device_mesh
    return DeviceMesh.from_group(mesh.group(spec.shard_axes), mesh.device_type)


def unwrap(model: nn.Module) -> dict[Tensor, Extension]:
    """Turn each such parameter into a plain one, in place."""
    found: dict[Tensor, Extension] = {}
    for parameter in filter(is_extended, model.parameters()):
        (name,), settings = parameter.__tensor_flatten__()  # type: ignore[attr-defined]
        found[parameter], values = (
            Extension(type(parameter), name, settings),
            getattr(parameter, name),
        )
        vars(parameter).clear()
        objects.move_into(parameter, values.detach(), nn.Parameter)
    return found
