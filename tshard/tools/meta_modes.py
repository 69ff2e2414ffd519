"""Modes under which a program on meta tensors behaves as it would on a GPU."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tshard._torch import subclass
from tshard.core.dispatch.eager import dispatch
from tshard.core.tensor import ShardedTensor, shard_of
from tshard.parallel.context import attention
from tshard.propagation.call import is_inferring_shapes, leaves
from tshard.tools.known_values import KnownValues

aten = torch.ops.aten


class Substitutes(TorchFunctionMode):
    """Replaces the two torch functions whose behaviour on meta tensors would mislead a dry run."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # On meta tensors torch would keep the whole matrix of scores, which no GPU job does.
        if func is torch.nn.functional.scaled_dot_product_attention:
            with self:
                return attention.attend(_attention, *args, **kwargs)
        # Made on meta directly, a literal would lose its values before `KnownValues` saw them.
        is_literal = func is torch.tensor and not list(leaves((args, kwargs), Tensor))
        if is_literal and str(kwargs.get("device")) == "meta":
            real = func(*args, **kwargs | {"device": "cpu", "requires_grad": False})
            return real.to("meta").requires_grad_(kwargs.get("requires_grad", False))
        return func(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Dropout is left out: a fused kernel stores no mask for it."""
    fits = query.is_meta and query.ndim == key.ndim == 4 and key.shape == value.shape
    if attn_mask is not None and (attn_mask.requires_grad or attn_mask.ndim not in (2, 4)):
        fits = False
    if not fits:
        given = query, key, value, attn_mask, dropout_p, is_causal
        return aten.scaled_dot_product_attention(*given, scale=scale, enable_gqa=enable_gqa)  # type: ignore[no-any-return]
    bias = None if attn_mask is None else attn_mask.to(query.dtype)
    result_and_lse = subclass.fused_attention(
        query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale
    )
    return result_and_lse[0]


class Bookkeeper(subclass.DispatchMode):
    """Runs each local op, and keeps track of memory and of the values that can be known."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory, self.values = Memory(), KnownValues()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = list(leaves((args, kwargs), Tensor))
        kwargs = kwargs or {}
        if shards := [shard_of(tensor) for tensor in leaves(operands, ShardedTensor)]:
            self.memory.count([*shards, *(t for t in operands if not isinstance(t, ShardedTensor))])
            return self.values.run(op, args, kwargs, lambda: self._run_sharded(op, args, kwargs))
        result = self.values.run(op, args, kwargs, lambda: op(*args, **kwargs))
        # Transfers and local forms allocate shards by this op. So may the planner's meta kernels.
        is_new_shard = op is aten.new_empty_strided.default and not is_inferring_shapes.get()
        if is_new_shard or self.memory.counts_any(operands):
            self.memory.count(leaves(result, Tensor))
        return result

    def _run_sharded(self, op: Any, args: Any, kwargs: Any) -> object:
        with self:  # Its local ops come back here.
            return dispatch(None, op, (), args, kwargs)


class Memory:
    """The live storage of shards, of what meets them, and of what is computed from those.

    So it leaves out the whole model before `shard_module`, and the planner's whole-sized probes.
    """

    def __init__(self) -> None:
        self.peak = self.live = 0
        self.sizes: dict[int, int] = {}

    def counts_any(self, tensors: list[Tensor]) -> bool:
        """Whether the storage of any of these tensors is being counted."""
        return any(t.is_meta and id(t.untyped_storage()) in self.sizes for t in tensors)

    def count(self, tensors: Iterable[Tensor]) -> None:
        """Count these tensors' storages from now until they are freed, each one once."""
        for storage in (tensor.untyped_storage() for tensor in tensors if tensor.is_meta):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                self.peak = max(self.peak, self.live)
                weakref.finalize(storage, self._free, id(storage))

    def _free(self, key: int) -> None:
        self.live -= self.sizes.pop(key)
