"""The few values that a dry run computes for real, since models branch on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tshard.core.tensor import ShardedTensor, shard_of, spec_of
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.schemas import Op, schema_of

_MOST_KNOWN_BYTES = 32 << 20  # A larger result is not computed for real.
aten = torch.ops.aten
_READS = aten._local_scalar_dense.default, aten.equal.default


class KnownValues:
    """Real values, on the CPU, beside the meta tensors of positions, masks and counters.

    A result is known if all its operands are, and it is a small integer or boolean tensor or a
    scalar. The op then runs twice: on meta, and on the known values.
    """

    def __init__(self) -> None:
        self._storages = WeakIdKeyDictionary()  # From meta to CPU.
        self._wholes: WeakKeyDictionary[object, Tensor | None] = WeakKeyDictionary()  # By value.

    def run(self, op: Op, args: Any, kwargs: dict[str, Any], on_meta: Callable[[], Any]) -> Any:
        operands = list(leaves((args, kwargs), Tensor))
        is_known = all([self._real(tensor) is not None for tensor in operands])  # noqa: C419
        if op in _READS:
            if not is_known:
                raise RuntimeError(
                    "a dry run has no values for weights or activations; leave out what reads "
                    "them, such as item(), or an `if` on a tensor"
                )
            return self._on_cpu(op, args, kwargs)
        result, schema = on_meta(), schema_of(op)
        if schema.written:
            given = dict(zip(schema.arguments, args, strict=False)) | kwargs
            written = list(leaves([given.get(name) for name in schema.written], Tensor))
            if op is aten.copy_.default and self._is_first_write(*args[:2]):
                self._allocate(args[0])
                is_known = True
            if is_known and not schema.outs and all(tensor.is_meta for tensor in written):
                self._on_cpu(op, args, kwargs)
            else:
                self._forget(written)
            return result
        is_worth = is_known and _is_worth_knowing(result) and "empty" not in str(op)
        for tensor in leaves(result, ShardedTensor):
            self._wholes[tensor._value] = self._on_cpu(op, args, kwargs) if is_worth else None
        if is_worth and not (schema.is_view or isinstance(result, ShardedTensor)):
            self._allocate(result).copy_(self._on_cpu(op, args, kwargs))
        return result

    def _is_first_write(self, target: Tensor, source: Tensor) -> bool:
        if isinstance(target, ShardedTensor) or not _is_worth_knowing(target):
            return False
        covers = target.nbytes == target.untyped_storage().nbytes()
        return covers and self._real(target) is None and self._real(source) is not None

    def _allocate(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self._storages[storage] = torch.UntypedStorage(storage.nbytes(), device="cpu")
        return _in_storage(tensor, self._storages[storage])

    def _forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not isinstance(tensor, ShardedTensor):
                self._storages.pop(tensor.untyped_storage(), None)
            elif self._real(tensor) is not None:  # Any other may be its alias.
                self._wholes.update(dict.fromkeys(list(self._wholes)))

    def _on_cpu(self, op: Op, args: object, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves(self._real, (args, kwargs), Tensor)
        return op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))

    def _real(self, tensor: Tensor) -> Tensor | None:
        """The tensor's values, or None if they are not known. For a sharded one, the whole's."""
        if isinstance(tensor, ShardedTensor):
            if tensor._value not in self._wholes:
                self._wholes[tensor._value] = self._from_shard(tensor)
            return self._wholes[tensor._value]
        if not tensor.is_meta:
            return tensor
        storage = self._storages.get(tensor.untyped_storage())
        return None if storage is None else _in_storage(tensor, storage)

    def _from_shard(self, tensor: ShardedTensor) -> Tensor | None:
        """Of a tensor that no op made, such as a batch. Other ranks are taken to hold the same."""
        shard = self._real(shard_of(tensor))
        if shard is None or not shard.numel() or spec_of(tensor).partial_axes:
            return None
        whole = shard.repeat(
            [-(-n // own) for n, own in zip(tensor.shape, shard.shape, strict=True)]
        )
        return whole[tuple(map(slice, tensor.shape))].contiguous()


def _in_storage(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    real = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return real.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_worth_knowing(result: object) -> bool:
    if not (isinstance(result, Tensor) and result.is_meta and result.layout == torch.strided):
        return False
    is_exact = not (result.is_floating_point() or result.is_complex())
    return result.nbytes <= _MOST_KNOWN_BYTES if is_exact else result.ndim == 0
