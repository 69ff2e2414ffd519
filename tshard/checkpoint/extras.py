"""Each rank's own `extra`: where it is stored, and what another number of ranks gets back."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor

from tshard.checkpoint import job, pickles
from tshard.checkpoint.job import CheckpointError

_SHARED, _BY_RANK = "tshard.extra", "tshard.extras."


class PerRank:
    """A part of `extra` that differed between the ranks that saved it, on another number of ranks.

    No rank can claim one of the values as its own, so using this as a value raises.

    Attributes:
        by_rank: The saved values, in the order of the ranks that saved them.
    """

    def __init__(self, where: str, by_rank: list[Any]) -> None:
        self._where, self.by_rank = where, by_rank

    def __repr__(self) -> str:
        return f"PerRank({self._where}, saved by {len(self.by_rank)} ranks)"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CheckpointError(
            f"{self._where} differed between the {len(self.by_rank)} ranks that saved it, and this "
            "job has another number of ranks. Choose from its `by_rank` list, or start it afresh"
        )

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __index__ = __float__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __len__ = __iter__ = __getitem__ = _refuse


def entry(doing: str, extra: object) -> dict[str, Any]:
    """This rank's entry below "tshard". An `extra` that all ranks share is stored once."""
    whole = (extra,)  # In a tuple, torch stores an object whole instead of flattening it.
    digest = job.on_every_rank(doing, lambda: hashlib.sha256(pickles.dump_item(whole)).digest())
    if len(set(job.gathered(digest))) == 1:
        return {"extra": whole}
    return {"extras": {str(job.rank()): whole}}


def keys_to_read(stored: Collection[str]) -> list[str]:
    """This rank's own key. On another number of ranks than the saving job's, all of them."""
    keys = [f"{_BY_RANK}{i}" for i in range(sum(key.startswith(_BY_RANK) for key in stored))]
    if not keys:
        return [_SHARED] if _SHARED in stored else []
    return [keys[job.rank()]] if len(keys) == job.size() else keys


def restore(contents: list[bytes], weights_only: bool) -> Any:
    """The `extra` to return, from the contents of `keys_to_read`."""
    device = "cpu" if len(contents) > 1 else None  # Other ranks' GPUs may not be there.
    values = [pickles.load_item("`extra`", each, weights_only, device)[0] for each in contents]
    return _merge("extra", values) if values else None


def _merge(where: str, values: list[Any]) -> Any:
    """What all ranks agree on stays as it is. Dicts are compared key by key."""
    first, *others = values
    if all(_is_same(first, other) for other in others):
        return first
    if not all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
        return PerRank(where, values)
    merged = copy.copy(first)
    for key in first:
        merged[key] = _merge(f"{where}[{key!r}]", [value[key] for value in values])
    return merged


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, Tensor) and torch.equal(a, b):
        return True
    if isinstance(a, int | str | set):
        return bool(a == b)
    return pickles.dump_item(a) == pickles.dump_item(b)  # `==` fails on NaNs and many classes.
