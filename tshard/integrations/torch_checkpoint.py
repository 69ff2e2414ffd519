"""The parts of `torch.distributed.checkpoint` that know only DTensors and plain tensors."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tshard import patches
from tshard._torch.subclass import pytree
from tshard.checkpoint import job
from tshard.core.tensor import ShardedTensor, wrap
from tshard.core.value import Value, settled

State = dict[str, Any]


def _has_shards(state: State) -> bool:
    return pytree.tree_any_only(ShardedTensor, lambda _: True, state)


def _gather(
    usual: Callable[..., State],
    state: State,
    *,
    cpu_offload: bool = False,
    ranks_only: Sequence[int] = (),
    **options: object,
) -> State:
    """What `full_state_dict=True` runs. Only one whole tensor at a time is on a rank's way."""

    def whole(tensor: ShardedTensor) -> Tensor:
        gathered = tensor.full_tensor().detach()
        if ranks_only and job.rank() not in ranks_only:
            return gathered.new_empty(0)
        return gathered.cpu() if cpu_offload else gathered

    if _has_shards(state):
        state = pytree.tree_map_only(ShardedTensor, whole, state)
    return usual(state, cpu_offload=cpu_offload, ranks_only=ranks_only, **options)


def _host_buffers(usual: Callable[..., State], state: State, **options: object) -> State:
    """What a stager copies into. Torch would make a sharded tensor's buffer whole."""
    if not _has_shards(state):
        return usual(state, **options)

    def buffer(item: object) -> object:
        if isinstance(item, ShardedTensor):
            return torch.zeros_like(item, device="cpu")
        return usual({"item": item}, **options)["item"]

    buffers: State = pytree.tree_map(buffer, state)
    return buffers


def _stage_tensor(
    usual: Callable[..., Tensor],
    stager: object,
    tensor: Tensor,
    memo: dict[int, object],
    *args: object,
    **kwargs: object,
) -> object:
    if isinstance(tensor, ShardedTensor):
        value = settled(tensor._value)  # Another thread stores the copy, so nothing may be pending.
        copy = wrap(Value(value.spec, value.local.to("cpu", copy=True)))
        return memo.setdefault(id(tensor), copy)
    return usual(stager, tensor, memo, *args, **kwargs)


def install() -> None:
    state_dict, staging, stager = (
        importlib.import_module(f"torch.distributed.checkpoint.{name}")
        for name in ("state_dict", "staging", "_state_dict_stager")
    )
    patches.wrap(state_dict, "_gather_state_dict", _gather)
    patches.wrap(staging, "_create_cpu_state_dict", _host_buffers)
    patches.wrap(stager.StateDictStager, "_offload_tensor", _stage_tensor)
