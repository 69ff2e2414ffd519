"""Addresses that tell tensors from their views and copies, as they do on one device.

A replicated tensor has its real address, so any library may read it. At a sharded tensor's no
memory lies: the whole exists nowhere, and a shard must not be taken for it. The libraries that are
known to read from an address are guarded below.
"""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from tshard import patches
from tshard._torch import dynamo
from tshard.core.mirrors import memory_size
from tshard.core.tensor import ShardedTensor, spec_of, wrap
from tshard.core.value import Value, settled

_ALIGNMENT = 512


class _AddressSpace:
    def __init__(self) -> None:
        self._storages: WeakKeyDictionary[Value, torch.UntypedStorage] = WeakKeyDictionary()
        self._next = 1 << 62  # No processor or GPU maps memory this high.
        self._lock = threading.Lock()

    def storage_of(self, root: Value) -> torch.UntypedStorage:
        with self._lock:
            if root not in self._storages:
                storage = self._storages[root] = Tensor.untyped_storage(wrap(root))
                if not root.is_traced:
                    size = memory_size(root) * root.spec.dtype.itemsize
                    address = 0 if root.local.is_meta or not size else self._next
                    vars(storage)["data_ptr"] = partial(_start_of, ref(root), address)
                    self._next += size + -size % _ALIGNMENT + _ALIGNMENT
            return self._storages[root]


def _lies_whole(root: Value) -> bool:
    """Whether this rank's memory is just what one device would hold."""
    local, spec = root.local, root.spec
    is_ready = type(local) is Tensor and root.pending is None and local.dtype is spec.dtype
    return (
        is_ready
        and spec.is_replicated
        and (local.shape, local.stride()) == (spec.shape, spec.strides)
    )


def _start_of(reference: Callable[[], Value | None], made_up: int) -> int:
    root = reference()
    return root.local.data_ptr() if root is not None and _lies_whole(root) else made_up


_space = _AddressSpace()


def storage_of(tensor: ShardedTensor) -> torch.UntypedStorage:
    """One storage, without memory, for all aliases of a tensor."""
    return _space.storage_of(tensor._value.root or tensor._value)


def data_ptr(tensor: ShardedTensor) -> int:
    start = storage_of(tensor).data_ptr() if tensor.numel() else 0
    return start and start + tensor._value.offset * tensor.itemsize


def _refuse_shards(reader: str, items: Iterable[object], fix: str) -> None:
    for item in items:
        if isinstance(item, ShardedTensor):
            value = item._value
            if value.is_mirror or not _lies_whole(value.root or value):
                raise TypeError(
                    f"{reader} needs one block of memory, which {spec_of(item)} lacks; {fix}"
                )


def guard_safetensors() -> None:
    """Now, and not once it is imported: reading from such an address would end the process."""

    def find_shared(usual: Callable[..., object], tensors: dict[str, Tensor]) -> object:
        fix = "on every rank, call tshard.save_safetensors, or save tshard.full_state_dict(model)"
        _refuse_shards("safetensors", tensors.values(), fix)
        return usual(tensors)

    if importlib.util.find_spec("safetensors"):
        library = importlib.import_module("safetensors.torch")
        patches.wrap(library, "_find_shared_tensors", find_shared)


def guard_triton() -> None:
    """Its launcher refuses a made-up address, before anything runs, but speaks of a CPU tensor.

    A pending sum only needs to be carried out. Liger's last norm gets one as its gradient.
    """

    def run(usual: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return usual(*args, **kwargs)
        except ValueError:
            given = [item for item in (*args, *kwargs.values()) if isinstance(item, ShardedTensor)]
            if not given:
                raise
        for tensor in given:
            if not spec_of(tensor).shard_axes:
                settled(tensor._value)
        _refuse_shards("a Triton kernel", given, "pass it to_local() or full_tensor()")
        return usual(*args, **kwargs)

    if importlib.util.find_spec("triton"):
        dynamo.never_compile_alone(run)
        patches.wrap(importlib.import_module("triton").JITFunction, "run", run)


def guard_recurrent_layers() -> None:
    def flatten(usual: Callable[..., None], layer: Any) -> None:
        if not any(isinstance(weight, ShardedTensor) for weight in layer._flat_weights):
            usual(layer)

    patches.wrap(nn.RNNBase, "flatten_parameters", flatten)
