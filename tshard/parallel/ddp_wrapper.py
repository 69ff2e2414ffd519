"""`DistributedDataParallel`, for programs that were written for torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch.subclass import pytree
from tshard.comm.mesh import mesh_of
from tshard.parallel.fsdp.options import Unit
from tshard.parallel.sharding import Request, shard
from tshard.parallel.spanning import spanning_mesh
from tshard.parallel.state import schedulers_in
from tshard.parallel.wrappers import DataParallelWrapper

# These tune torch's own reducer, and change no result. tshard's buckets are the model's blocks, and
# unused parameters are always found.
_TUNING = {
    *("output_device", "dim", "check_reduction", "find_unused_parameters", "static_graph"),
    *("bucket_cap_mb", "bucket_cap_mb_list", "gradient_as_bucket_view", "batched_grad_copy"),
    *("lazy_bucket_allocation", "skip_all_reduce_unused_params"),
}
_REFUSED = {
    "delay_all_reduce_named_params": "leave it out",
    "param_to_hook_all_reduce": "leave it out",
    "mixed_precision": "pass param_dtype and reduce_dtype to tshard.shard_module instead",
}


class DistributedDataParallel(nn.parallel.DistributedDataParallel, DataParallelWrapper):
    """Torch's wrapper of this name, on `shard_module(module, mesh, local_batch=...)`.

    It has `module`, `no_sync()` and `require_backward_grad_sync`. It is a subclass of torch's, so
    that libraries unwrap it, but none of torch's reducer runs.

    Args:
        module: The model. Its parameters become replicated `ShardedTensor`s in place.
        device_ids: None, or this rank's one device, to which the inputs are then moved.
        output_device: Ignored, as by torch for one device.
        dim: Ignored, as by torch for one device.
        broadcast_buffers: Whether all ranks take the first one's buffers after each backward.
        init_sync: Whether all ranks begin with the first one's parameters and buffers.
        process_group: The ranks whose gradients are averaged. By default, all.
        bucket_cap_mb: Ignored, like the other arguments that only tune torch's reducer.
        find_unused_parameters: Ignored, since they are always found.
        device_mesh: A mesh of one axis, in place of `process_group`.
        forward_sync_buffers: Torch's newer name for `broadcast_buffers`.
        **others: Torch's other arguments.

    Raises:
        NotImplementedError: For `mixed_precision`, delayed all-reduces, ignored parameters, `join`
            and `register_comm_hook`.

    Example:
        ```py
        from tshard.parallel import DistributedDataParallel

        model = DistributedDataParallel(model, device_ids=[local_rank])
        ```
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        *,
        device_mesh: DeviceMesh | None = None,
        forward_sync_buffers: bool | None = None,
        **others: object,
    ) -> None:
        nn.Module.__init__(self)
        _check_arguments(module, device_ids, others)
        device = next(module.parameters()).device
        if device_mesh is None:
            device_mesh = DeviceMesh.from_group(process_group or dist.group.WORLD, device.type)  # type: ignore[arg-type]
        elif process_group is not None or device_mesh.ndim != 1:
            raise ValueError("DistributedDataParallel takes a process_group or a mesh of one axis")
        mesh, axes = spanning_mesh("DistributedDataParallel", module, device_mesh)
        syncs_buffers = broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
        request = Request(Unit(), axes, source=0 if init_sync else None)
        request.syncs_buffers = syncs_buffers is not False
        shard(module, mesh_of(mesh), request)
        self.module, self.device, self.device_mesh = module, device, device_mesh
        self.device_ids = [device.index] if device_ids else None
        self.find_unused_parameters = find_unused_parameters
        self.require_backward_grad_sync = True  # Torch's `no_sync` sets it.
        self._was_synced = True

    @property
    def process_group(self) -> dist.ProcessGroup:  # type: ignore[override]
        group: dist.ProcessGroup = self.device_mesh.get_group()
        return group

    def forward(self, *args: object, **kwargs: object) -> Any:
        """As in torch, it is forward that decides whether its backward sums the gradients."""
        if torch.is_grad_enabled() and self._was_synced != self.require_backward_grad_sync:
            self._was_synced = self.require_backward_grad_sync
            for scheduler in schedulers_in(self.module):
                scheduler.may_hold_gradients = not self._was_synced
        if self.device_ids:
            args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.to(self.device), (args, kwargs))
        return self.module(*args, **kwargs)

    def join(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "tshard has no DistributedDataParallel.join. Give each rank as many backward passes"
        )

    join_hook = join

    def register_comm_hook(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "tshard has no DistributedDataParallel.register_comm_hook. To send gradients in 16 "
            "bits, pass reduce_dtype to tshard.shard_module"
        )

    def __getstate__(self) -> dict[str, object]:
        """Torch's own versions of these two pack up its reducer."""
        return nn.Module.__getstate__(self)  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, object]) -> None:
        nn.Module.__setstate__(self, state)


def _check_arguments(
    module: nn.Module, device_ids: Sequence[object] | None, others: dict[str, object]
) -> None:
    for name, value in others.items():
        if name not in _TUNING and name not in _REFUSED:
            raise TypeError(f"DistributedDataParallel got an unexpected argument {name!r}")
        if name in _REFUSED and value is not None:
            raise NotImplementedError(f"tshard cannot honour DDP's {name}; {_REFUSED[name]}")
    if getattr(module, "_ddp_params_and_buffers_to_ignore", None):
        raise NotImplementedError(
            "tshard cannot honour _ddp_params_and_buffers_to_ignore. Keep those tensors outside "
            "the module, or pass broadcast_buffers=False"
        )
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError("DistributedDataParallel: device_ids can hold only this rank's one device")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise RuntimeError("DistributedDataParallel needs a parameter that requires a gradient")
