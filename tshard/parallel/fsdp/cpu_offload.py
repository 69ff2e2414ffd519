"""Shards in pinned host memory. Copies run on a stream of their own, beside the compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from tshard.core.shard_in_place import take_over
from tshard.core.tensor import ShardedTensor, value_of, wrap
from tshard.core.value import Value
from tshard.kernels.backend import is_capturing

Arrival = Callable[[], list[Tensor]]


def _pinned_like(shard: Tensor) -> Tensor:
    return torch.empty_strided(
        shard.shape, shard.stride(), dtype=shard.dtype, device="cpu", pin_memory=True
    )


def is_on_host(parameter: ShardedTensor) -> bool:
    value = parameter._value
    return (
        parameter._settings.offload and value.local.is_cpu and value.spec.mesh.device_type == "cuda"
    )


def move_to_host(parameter: ShardedTensor, device: torch.device) -> None:
    value = value_of(parameter)
    shard = value.local
    is_there = shard.is_cpu and (shard.is_pinned() or not shard.numel())
    if device.type == "cuda" and not (shard.is_meta or is_there):
        take_over(parameter, wrap(Value(value.spec, _pinned_like(shard).copy_(shard))))


class HostCopier:
    """The copies of one device, which run on two streams of their own.

    No tensor is marked with `record_stream`. The allocator could then reuse its memory only once
    the device had caught up with the host, which may run a whole pass ahead. Instead a stream
    waits for the other before memory passes between them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._last_upload: torch.cuda.Event | None = None
        self._downloading: Sequence[Tensor] = ()

    def upload_and(
        self, move: Callable[[list[Tensor]], list[Tensor]], shards: Sequence[Tensor]
    ) -> Arrival:
        """Start copying the shards to the device, and moving them on from there."""
        if is_capturing(self._device):
            raise RuntimeError(
                "a CUDA graph cannot hold a model with offload=True, whose weights and optimizer "
                "are on the host. Run it without a capture, or shard it without offload"
            )
        # The results take the memory of earlier blocks, which the compute may still be reading.
        self._up.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._up):
            uploaded = [shard.to(self._device, non_blocking=True) for shard in shards]
            self._last_upload = self._up.record_event()
            results = move(uploaded)
        done = self._up.record_event()

        def arrive() -> list[Tensor]:
            torch.cuda.current_stream(self._device).wait_event(done)
            return results

        return arrive

    def download(self, shards: Sequence[Tensor]) -> Arrival:
        """Start copying the shards to pinned memory. The function returned is a host sync."""
        self._release_downloaded()
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            copies = [_pinned_like(shard).copy_(shard, non_blocking=True) for shard in shards]
        self._downloading, done = shards, self._down.record_event()

        def arrive() -> list[Tensor]:
            done.synchronize()
            return copies

        return arrive

    def end_pass(self) -> None:
        """Wait until the host may write to its shards again, as an EMA update would."""
        self._release_downloaded()
        if self._last_upload is not None:
            self._last_upload.synchronize()
            self._last_upload = None

    def _release_downloaded(self) -> None:
        if self._downloading:
            torch.cuda.current_stream(self._device).wait_stream(self._down)
            self._downloading = ()


copier_of = cache(HostCopier)  # One for each device.


def is_offloaded_by_library(module: nn.Module) -> bool:
    """Whether accelerate or diffusers brings its parameters in, after the scheduler's hook."""
    own = vars(module)
    if "_hf_hook" in own:
        return bool(getattr(own["_hf_hook"], "offload", False))
    return "_diffusers_hook" in own and bool(own["_diffusers_hook"].get_hook("group_offloading"))
