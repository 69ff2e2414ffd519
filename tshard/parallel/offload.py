"""Shards in pinned host memory. Copies run on a stream of their own, beside the compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from tshard.core.identity import take_over
from tshard.core.tensor import ShardedTensor, value_of, wrap
from tshard.core.value import Value

Arrival = Callable[[], list[Tensor]]


@cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _pinned_like(shard: Tensor) -> Tensor:
    return torch.empty_strided(
        shard.shape, shard.stride(), dtype=shard.dtype, device="cpu", pin_memory=True
    )


def move_to_host(parameter: ShardedTensor, device: torch.device) -> None:
    parameter._is_offloaded = True
    value = value_of(parameter)
    shard = value.local
    is_there = shard.is_cpu and (shard.is_pinned() or not shard.numel())
    if device.type == "cuda" and not (shard.is_meta or is_there):
        take_over(parameter, wrap(Value(value.spec, _pinned_like(shard).copy_(shard))))


def upload_and(
    move: Callable[[list[Tensor]], list[Tensor]], shards: Sequence[Tensor], device: torch.device
) -> Arrival:
    """Start copying the shards to the device, and moving them on from there."""
    side = _side_stream(device, "up")
    with torch.cuda.stream(side):
        results = move([shard.to(device, non_blocking=True) for shard in shards])
    done = side.record_event()

    def arrive() -> list[Tensor]:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(done)
        for result in results:
            result.record_stream(stream)
        return results

    return arrive


def wait_for_uploads(device: torch.device) -> None:
    """After this the host may write to the shards again."""
    _side_stream(device, "up").synchronize()


def download(shards: Sequence[Tensor], device: torch.device) -> Arrival:
    side = _side_stream(device, "down")
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        copies = [_pinned_like(shard).copy_(shard, non_blocking=True) for shard in shards]
    for shard in shards:
        shard.record_stream(side)
    done = side.record_event()

    def arrive() -> list[Tensor]:
        done.synchronize()
        return copies

    return arrive
