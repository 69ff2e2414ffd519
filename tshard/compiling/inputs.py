"""Inputs that share memory. A graph takes each for a tensor of its own.

So where one is written and another is used, the graph must end, and eager mode takes over.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from tshard._torch import dynamo
from tshard.propagation.spec import Spec
from tshard.transfer.sizes import Untraceable


class _Family:
    """The inputs of one trace that have the same root, by the ids of the real tensors."""

    def __init__(self) -> None:
        self.read: set[int] = set()
        self.written: set[int] = set()


_families: WeakKeyDictionary[object, dict[int, _Family]] = WeakKeyDictionary()


class Input:
    def __init__(
        self, spec: Spec, trace: object, ids: tuple[int, int], is_mirror: bool, is_offset: bool
    ) -> None:
        """`ids` are those of the real tensor's root, and of that tensor."""
        self.spec, self.is_mirror, self.is_offset = spec, is_mirror, is_offset
        self._family = _families.setdefault(trace, {}).setdefault(ids[0], _Family())
        self._id = ids[1]
        if is_mirror:  # Even if no op reads it, it catches up too soon to see this graph's writes.
            try:
                self.read()
            except Untraceable as error:
                raise dynamo.UnsupportedInput(str(error)) from None

    def read(self) -> None:
        if self._family.written - {self._id}:
            self._refuse("a read of")
        self._family.read.add(self._id)

    def write(self) -> None:
        if self.is_mirror:
            raise Untraceable(
                f"a write to the input {self.spec}, a view that needed communication",
                "clone() it, or write outside the compiled function",
            )
        if self._family.read - {self._id}:
            self._refuse("a write to")
        self._family.written.add(self._id)

    def _refuse(self, what: str) -> None:
        raise Untraceable(
            f"{what} the input {self.spec} where one of its aliases is an input too, and one of "
            "them is written",
            "pass only the base and take the view inside, or clone() it",
        )
