"""Ranks with their own batches may use other weights, but must gather the same blocks."""

from __future__ import annotations

import uuid
import zlib
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from tshard._torch import c10d, subclass
from tshard.comm.agreement import RanksDisagree, gather_objects, require_same
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor
from tshard.kernels.backend import is_capturing

_CAUSE = "checking that all ranks run the same blocks"
_WHAT = "with local_batch and fully_shard, every rank must run the same blocks in the same order"
_FIX = "pass shard_module `blocks` that all ranks run, with the branches inside them"
_CLOSELY_CHECKED = 2  # Forward passes. These wait for the other ranks before each block.
_MOST_PATHS = 1 << 14
PATIENCE = timedelta(minutes=5)


class Order:
    """The blocks of each forward pass. A steady pass compares one digest, when it ends.

    A rank that takes a new path asks the others through the store, since they may be in a gather.
    """

    def __init__(self) -> None:
        self._passes = self._steps = self._digest = 0
        self._known: set[int] = set()  # The digests of all paths so far, and of their beginnings.
        self._name = ""

    def begin(self) -> None:
        self._passes, self._steps, self._digest = self._passes + 1, 0, 0
        if len(self._known) > _MOST_PATHS:
            self._known.clear()

    def note(self, name: str, mesh: Mesh) -> None:
        self._steps, self._digest = self._steps + 1, zlib.crc32(name.encode(), self._digest)
        if mesh.is_fake or is_capturing(mesh.device):
            return
        if self._passes <= _CLOSELY_CHECKED:
            found = gather_objects(f"reached {name}", mesh, _CAUSE)
            require_same(_WHAT, found, mesh, _FIX)
            self._name = self._name or gather_objects(uuid.uuid4().hex, mesh, _CAUSE)[0]
        elif self._digest not in self._known:
            self._meet_in_store(name, mesh)
        self._known.add(self._digest)

    def _meet_in_store(self, name: str, mesh: Mesh) -> None:
        store, key = c10d.default_store(), f"tshard/order/{self._name}/{self._passes}/{self._steps}"
        store.append(key, f"{name}\n")
        if store.add(f"{key}/ranks", 1) == mesh.size:
            store.set(f"{key}/all", "")
        try:
            store.wait([f"{key}/all"], PATIENCE)
            others = set(store.get(key).decode().splitlines()) - {name}
        except RuntimeError:
            others = {"a block that they ran before"}
        if others:
            raise RanksDisagree(
                f"{_WHAT}. This one reached {name}, and others {min(others)}. To fix it, {_FIX}"
            )

    def end(self, mesh: Mesh, device: torch.device) -> None:
        self.note("the end of forward", mesh)
        own = torch.full((1,), self._digest, device=device)
        agree = (Channel(mesh, mesh.local_axes, _CAUSE).stack(own) == own).all()
        if mesh.is_fake or agree.is_meta:
            return
        if not agree.is_cpu:
            subclass.assert_later(agree, f"{_WHAT}; {_FIX}")
        elif not agree:
            raise RanksDisagree(f"{_WHAT}, and in this call they did not. To fix it, {_FIX}")


class Usage:
    """A rank sends zeros for a weight that it did not use. If all did, there is no gradient."""

    def __init__(self) -> None:
        self._is_used: dict[ShardedTensor, bool] = {}
        self._had_none: set[ShardedTensor] = set()

    def note(self, parameters: Sequence[ShardedTensor], gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            self._is_used[parameter] = gradient is not None or self._is_used.get(parameter, False)
            if parameter.grad is None:
                self._had_none.add(parameter)

    def drop_unused(self, mesh: Mesh, device: torch.device) -> None:
        """A rank that used every weight knows the answer, and its host does not wait for it."""
        is_used, had_none = self._is_used, self._had_none
        self._is_used, self._had_none = {}, set()
        if not is_used or mesh.count(mesh.local_axes) == 1:
            return
        uses_all = all(is_used.values())
        users = torch.ones(len(is_used), dtype=torch.int32, device=device)
        if not uses_all:
            # Built on the device, since a CUDA graph cannot hold a copy from pageable memory.
            no, yes = torch.arange(2, dtype=torch.int32, device=device)
            users = torch.stack([yes if used else no for used in is_used.values()])
        Channel(mesh, mesh.local_axes, "finding the weights that no rank used").all_reduce(users)
        if uses_all or users.is_meta or is_capturing(device):
            return
        counts = zip(is_used, users.tolist(), strict=True)
        idle = {p: p.grad for p, n in counts if not n and p in had_none and p.grad is not None}
        if idle:  # It may have got a gradient outside its block.
            found = torch.stack([gradient.any() for gradient in idle.values()]).tolist()
            for parameter, has_any in zip(idle, found, strict=True):
                if not has_any:
                    parameter.grad = None
