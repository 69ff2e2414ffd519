"""A tensor that is computed only if an op reads it, such as a mask or logits too large to make.

Autograd sees it as any other tensor, since it acts below autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tshard._torch import subclass
from tshard.propagation.call import map_leaves
from tshard.propagation.schemas import Op, schema_of


class LazyTensor(Tensor):
    """`values()` computes it once, as a plain or a sharded tensor."""

    __torch_function__ = subclass.no_torch_function  # type: ignore[assignment]
    dispatches_first = True  # Before a sharded tensor, which would take it for a replicated one.
    values: Callable[[], Tensor]

    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> Any:
        tensor: Any = subclass.make_wrapper(cls, shape, dtype=dtype, device=device)
        tensor.values = cache(compute)
        return tensor

    def __init__(self, *args: object) -> None:
        pass

    @property
    def is_computed(self) -> bool:
        return bool(self.values.cache_info().currsize)  # type: ignore[attr-defined]

    def deferring(self, op: Op, args: Any, kwargs: Any) -> Tensor | None:
        """The result of an op on just this tensor, if that can stay lazy too."""
        return None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        first, kwargs = args[0] if args else None, kwargs or {}
        is_first = isinstance(first, LazyTensor)
        may_defer = isinstance(first, LazyTensor) and not first.is_computed
        if may_defer and (lazy := args[0].deferring(op, args, kwargs)) is not None:
            return lazy
        args, kwargs = map_leaves(lambda tensor: tensor.values(), (args, kwargs), LazyTensor)
        result, schema = op(*args, **kwargs), schema_of(op)
        return first if is_first and schema.written[:1] == schema.arguments[:1] else result

    def read(self) -> Any:
        """An alias of the values, with this tensor's gradient."""
        return self.view(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name in ("full_tensor", "to_local", "redistribute", "placements", "device_mesh"):
            return getattr(self.read(), name)
        raise AttributeError(name)

    # Torch's own versions of these read memory directly.

    def data_ptr(self) -> int:
        return int(self.read().data_ptr())

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Any:
        return self.detach().clone()

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.dtype}{list(self.shape)})"
