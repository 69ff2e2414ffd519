"""Addresses that tell tensors from their views and copies, as they do on one device.

No memory lies at them: the whole exists nowhere, and a shard must not be taken for it.
"""

from __future__ import annotations

import sys
import threading
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tshard.core.mirrors import memory_size
from tshard.core.tensor import ShardedTensor, spec_of, wrap
from tshard.core.value import Value

_ALIGNMENT = 512
_READERS = ("triton.", "safetensors.")  # These would read from the address at once.
# These take any address but 0 to mean that a tensor has memory of its own, and copy or repoint it.
_PROBERS = ("torch.distributed.", "torch.nn.modules.rnn")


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
                    vars(storage)["data_ptr"] = lambda: address
                    self._next += size + -size % _ALIGNMENT + _ALIGNMENT
            return self._storages[root]


_space = _AddressSpace()


def storage_of(tensor: ShardedTensor) -> torch.UntypedStorage:
    """One storage, without memory, for all aliases of a tensor."""
    return _space.storage_of(tensor._value.root or tensor._value)


def data_ptr(tensor: ShardedTensor) -> int:
    frame = sys._getframe(1)
    if "__name__" not in frame.f_globals:  # Generated code, such as Triton's binder of arguments.
        frame = frame.f_back or frame
    caller = frame.f_globals.get("__name__", "")
    if caller.startswith(_READERS):
        raise TypeError(
            f"{caller} needs one block of memory, which {spec_of(tensor)} does not have; pass it "
            "to_local() or full_tensor()"
        )
    if caller.startswith(_PROBERS) or not tensor.numel():
        return 0
    start = storage_of(tensor).data_ptr()
    return start and start + tensor._value.offset * tensor.itemsize
