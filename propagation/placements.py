"""What one mesh axis does with a tensor: shard it, replicate it, or hold terms of it."""

from __future__ import annotations

import math
import threading
from typing import Any, TypeVar
from weakref import WeakValueDictionary

REDUCE_OPS = ("sum", "avg", "max", "min", "product", "norm")

_P = TypeVar("_P", bound="Placement")
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_interning = threading.RLock()


class Placement:
    """Immutable and interned: equal placements are the same object."""

    @classmethod
    def _intern(cls: type[_P], **fields: object) -> _P:
        key = (cls, *fields.values())
        placement: _P | None = _interned.get(key)
        if placement is None:
            placement = object.__new__(cls)
            placement.__dict__.update(fields)
            with _interning:
                placement = _interned.setdefault(key, placement)
        return placement

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("placements are immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.__dict__.values())

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


class Replicate(Placement):
    """Every rank on the axis holds the same values."""

    def __new__(cls) -> Replicate:
        return cls._intern()

    def __repr__(self) -> str:
        return "Replicate()"

    def __str__(self) -> str:
        return "R"


class Shard(Placement):
    """The ranks on the axis hold `torch.chunk` pieces of dim `dim`.

    With `groups`, each of that many equal parts of the dim is chunked by itself, as a fused QKV
    weight needs. With `unit`, runs of that many indices stay together, as attention heads must.
    """

    dim: int
    groups: int
    unit: int

    def __new__(cls, dim: int, groups: int = 1, unit: int = 1) -> Shard:
        if not type(dim) is type(groups) is type(unit) is int or groups < 1 or unit < 1:
            raise ValueError(
                f"Shard({dim!r}, groups={groups!r}, unit={unit!r}): dim must be an int, "
                "and groups and unit must be positive ints"
            )
        return cls._intern(dim=dim, groups=groups, unit=unit)

    def _options(self) -> list[str]:
        return [f"{name}={n}" for name in ("groups", "unit") if (n := getattr(self, name)) != 1]

    def __repr__(self) -> str:
        return f"Shard({', '.join([f'dim={self.dim}', *self._options()])})"

    def __str__(self) -> str:
        return f"S({', '.join([str(self.dim), *self._options()])})"


class Partial(Placement):
    """Each rank on the axis holds one term of a reduction that has not been carried out yet.

    `Partial("norm", p=2)` combines as a p-norm. Terms keep their sign there, so that any
    replicated value can join as one term among zeros.
    """

    reduce_op: str
    p: float | None

    def __new__(cls, reduce_op: str = "sum", p: float | None = None) -> Partial:
        if reduce_op not in REDUCE_OPS:
            raise ValueError(f"Partial({reduce_op!r}): choose from {', '.join(REDUCE_OPS)}")
        if reduce_op == "norm":
            p = 2.0 if p is None else float(p)
            if not 0 < p < math.inf:
                raise ValueError(f"Partial('norm', p={p}): p must be positive and finite")
        elif p is not None:
            raise ValueError(f"Partial({reduce_op!r}, p={p}): only 'norm' takes p")
        return cls._intern(reduce_op=reduce_op, p=p)

    @property
    def family(self) -> Partial:
        """Reductions commute, and so may share a tensor, only within one family."""
        return SUM if self.reduce_op == "avg" else self

    def __repr__(self) -> str:
        return f"Partial({self.reduce_op!r}{'' if self.p is None else f', p={self.p:g}'})"

    def __str__(self) -> str:
        return f"P({self.reduce_op}{'' if self.p is None else f', p={self.p:g}'})"


REPLICATE = Replicate()
SUM = Partial()

Layout = tuple[Placement, ...]  # One placement for each mesh axis.


def describe(placements: Layout) -> str:
    return f"[{', '.join(map(str, placements))}]"
