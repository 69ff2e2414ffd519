"""The ranks that `tshard doctor` checks: local ones that it starts, or those of torchrun."""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.rendezvous import rendezvous

from tshard.tools.simulate import simulate

T = TypeVar("T")

_CHECK_SECONDS = 600  # A slow host may compile for minutes. A check that takes longer has hung.
_GRACE_SECONDS = 60  # How long a rank that has failed waits for the others.


class LocalRanks(NamedTuple):
    device_type: str
    size: int
    share_gpu: bool = False

    def run(self, check: Callable[[DeviceMesh], T], seconds: float = _CHECK_SECONDS) -> list[T]:
        """Every rank's result. If one raises, so does this, and the next check still runs."""
        return simulate(
            check,
            self.size,
            device_type=self.device_type,
            share_gpu=self.share_gpu,
            timeout=seconds,
        )

    def __str__(self) -> str:
        if self.share_gpu:
            return f"{self.size} local ranks that share one GPU"
        return f"{self.size} local {self.device_type} rank{'s' * (self.size > 1)}"


class RankFailed(Exception):
    """Says which rank raised what."""


class TorchrunRanks:
    """Results travel through the rendezvous store, which works even when NCCL or a GPU does not."""

    def __init__(self, device_type: str) -> None:
        self.device_type, self._rounds = device_type, itertools.count()
        timeout = timedelta(seconds=_CHECK_SECONDS)
        store, self.rank, self.size = next(rendezvous("env://", timeout=timeout))
        # The store outlives a restart, and so would the keys of the attempt before.
        attempt = f"tshard-doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = dist.PrefixStore(attempt, store)  # type: ignore[attr-defined]
        if device_type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        self._mesh: DeviceMesh | None = None

    def gather(self, value: T, seconds: float = _CHECK_SECONDS) -> list[T]:
        """Every rank's value. Raises if one has not come in time."""
        turn = next(self._rounds)
        keys = [f"result {turn} of rank {rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pickle.dumps(value).hex())
        self._store.wait(keys, timedelta(seconds=seconds))
        return [pickle.loads(bytes.fromhex(self._store.get(key).decode())) for key in keys]

    def run(self, check: Callable[[DeviceMesh], T], seconds: float = _CHECK_SECONDS) -> list[T]:
        """Every rank's result. If one raises, all do."""
        results, problem = [], ""
        try:
            results.append(check(self._joined()))
        except Exception as error:
            problem = f"on rank {self.rank}, {type(error).__name__}: {error}"
        try:
            outcomes = self.gather((results, problem), _GRACE_SECONDS if problem else seconds)
        except dist.DistError as error:
            # The others wait in a collective that this rank has left, so only it knows why.
            raise SystemExit(f"tshard doctor: some ranks hung: {problem or error}") from None
        if problems := [problem for _, problem in outcomes if problem]:
            raise RankFailed(problems[0])
        return [result for (result,), _ in outcomes]

    def _joined(self) -> DeviceMesh:
        """The mesh. It is made inside the first check, so that a failure to join is reported."""
        if not dist.is_initialized():
            backend = "nccl" if self.device_type == "cuda" else "gloo"
            dist.init_process_group(
                backend, store=self._store, rank=self.rank, world_size=self.size
            )
        if self._mesh is None:
            self._mesh = init_device_mesh(self.device_type, (self.size,))
        return self._mesh

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def __str__(self) -> str:
        return f"{self.size} {self.device_type} rank{'s' * (self.size > 1)} of torchrun"


Ranks = LocalRanks | TorchrunRanks
