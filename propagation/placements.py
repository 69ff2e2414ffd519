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
    """What one mesh axis does with a tensor: the base class of `Shard`, `Replicate` and `Partial`.

    A tensor's layout has one placement for each mesh axis. Placements are immutable and interned,
    so equal placements are the same object.

    Example:
        ```python
        sharded_axes = [axis for axis, p in enumerate(x.placements) if p.is_shard()]
        ```
    """

    @classmethod
    def _intern(cls: type[_P], **fields: object) -> _P:
        """The one placement with these fields, made if it is new. So `is` compares placements."""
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
        """Tell whether this is a `Shard`.

        Args:
            dim: If given, the dim that it must shard. It is compared as it is, so -1 matches only
                `Shard(-1)`.

        Returns:
            Whether it is, whatever its `groups` and `unit`.
        """
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        """Tell whether this is `Replicate()`.

        Returns:
            Whether it is.
        """
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        """Tell whether this is a `Partial`.

        Args:
            reduce_op: If given, the reduction that it must have.

        Returns:
            Whether it is.
        """
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


class Replicate(Placement):
    """Every rank on the mesh axis holds the same values.

    Example:
        ```python
        whole = x.redistribute(mesh, [Replicate()])  # An all-gather, if x was sharded.
        ```
    """

    def __new__(cls) -> Replicate:
        return cls._intern()

    def __repr__(self) -> str:
        return "Replicate()"

    def __str__(self) -> str:
        return "R"


class Shard(Placement):
    """The ranks on the mesh axis each hold one `torch.chunk` piece of a dim.

    It is made as `Shard(dim, groups=1, unit=1)`. If the ranks do not divide the dim, the last
    pieces are shorter or empty.

    Attributes:
        dim: The tensor's dim. A negative one counts from the last.
        groups: Each of this many equal parts of the dim is chunked by itself, as a fused QKV weight
            needs.
        unit: Runs of this many indices stay together, as attention heads must.

    Raises:
        ValueError: If `dim` is not an int, or `groups` or `unit` is not a positive int.

    Example:
        ```python
        Shard(0)  # By rows.
        Shard(0, groups=3, unit=64)  # Each rank gets whole heads of Q, of K and of V.
        ```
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
    """Each rank on the mesh axis holds one term of a reduction that has not been carried out yet.

    It is made as `Partial(reduce_op="sum", p=None)`. The terms of a norm keep their sign, so that
    any replicated value can join as one term among zeros.

    Attributes:
        reduce_op: "sum", "avg", "max", "min", "product" or "norm".
        p: The order of a "norm", which is 2 by default. For other reductions, None.

    Raises:
        ValueError: If the reduction is unknown, or `p` is not positive and finite or is given
            without "norm".

    Example:
        ```python
        total = ShardedTensor.from_local(my_term, mesh, [Partial()])
        total.full_tensor()  # An all-reduce.
        ```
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
    """A layout in short, as in `[S(0), R]`."""
    return f"[{', '.join(map(str, placements))}]"
