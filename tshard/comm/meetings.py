"""Meeting the other ranks before a collective that one of them may be about to start alone.

`if rank == 0: print(x.tolist())` would otherwise hang, or pair up with the others' next collective
and give wrong numbers. A meeting goes through the job's store, so it sends nothing on a process
group and never waits for a GPU. A rank that waits raises once another has provably gone elsewhere,
and never because another is slow.
"""

from __future__ import annotations

import json
import logging
import os
import time
import uuid
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from tshard import events
from tshard._torch import autograd, c10d
from tshard.comm.mesh import Axes, Mesh
from tshard.comm.watchdog import Status, Waiting, Watchdog

logger = logging.getLogger("tshard")

_PATIENCE_SECONDS = 1.0  # Before the first question.
_ANSWER_SECONDS = 10.0  # A watchdog answers within a second, unless its process hogs the GIL.
_LONGEST_PAUSE = 16.0  # Between questions.
_SLOW_SECONDS = 10.0  # After this, the wait is logged.
# A TCP store's own `wait` prints warnings when it times out, and a file store's wakes every 10 ms.
_POLLED_STORES = (dist.TCPStore, dist.FileStore)  # type: ignore[attr-defined]
EVERY_RANK = "run this line on every rank, and use its result on the one that needs it"


class RanksDisagree(ValueError):
    """The ranks of a mesh did not all do or hold the same.

    The message names your line and the fix. It is raised on every rank that took part, and on a
    rank that ran a line alone, such as a gather under `if rank == 0`.
    """


class WentElsewhere(RanksDisagree):
    """`following` has each peer's `Watchdog.following`."""

    following: list[dict[str, int]]


def where() -> str:
    frame, _ = events.user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def meet(mesh: Mesh, axes: Axes, topic: str, what: str, fix: str = EVERY_RANK) -> None:
    """Return once all ranks along `axes` have come here with the same `topic`."""
    if mesh.is_fake or mesh.coordinate is None or mesh.count(axes) == 1:
        return
    ranks = tuple(sorted(dist.get_process_group_ranks(mesh.group(axes))))
    _Meeting(mesh.world.watchdog, ranks, topic, what, fix).hold()


def meet_at_line(mesh: Mesh, axes: Axes, what: str) -> None:
    """`meet`, for a read that must not pair up with a like one on another line."""
    frame, _ = events.user_frame()
    line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    meet(mesh, axes, f"{what} at {line}", what)


def meet_unless_predicted(mesh: Mesh, axes: Axes, group: c10d.Group) -> None:
    """`meet` before a collective, unless the group's history predicts it; see history.py.

    Code that only one rank runs is thus caught at once, even if all have run it before.
    """
    if autograd.backward_pass_id() >= 0:  # Its lines are those of forward.
        return
    stack = events.user_stack()
    if stack and stack[0][0].startswith("<eval_with_key>"):  # A rank may compile anew by itself.
        return
    path, history = hash(tuple(stack)), mesh.world.watchdog.histories[group]
    if not history.predicts(path):
        meet(mesh, axes, "a new line", "a collective")
    history.add(path)


class _Meeting:
    """Each rank sets a key of its own. The first waits for all of them, and then sets "go"."""

    def __init__(
        self, watchdog: Watchdog, ranks: tuple[int, ...], topic: str, what: str, fix: str
    ) -> None:
        self._watchdog, self._ranks, self._what, self._fix = watchdog, ranks, what, fix
        self._store: Any = c10d.default_store()
        self._rank = dist.get_rank()
        # A GPU's host runs ahead of its collectives, so their number is part of the place.
        started = sum(
            count
            for group, count in watchdog.started.items()
            if group.size() == len(ranks) and tuple(sorted(c10d.ranks_of(group))) == ranks
        )
        place = f"{hash(ranks)}/{watchdog.meetings[ranks]}/{started}"
        self._key = f"{watchdog.prefix}/meeting/{place}/{zlib.crc32(topic.encode())}"
        self._is_first = self._rank == ranks[0]
        self._go = f"{self._key}/go"
        self._awaited = [f"{self._key}/{r}" for r in ranks[1:]] if self._is_first else [self._go]

    def hold(self) -> None:
        watchdog = self._watchdog
        if not self._is_first:
            self._store.set(f"{self._key}/{self._rank}", "")
        try:
            all_came = self._come_soon() or self._wait_and_ask()
        except BaseException:
            self._store.delete_key(f"{self._key}/{self._rank}")
            raise
        finally:
            watchdog.waiting = None
        if self._is_first or not all_came:
            self._store.set(self._go, "")
        # All have left the meeting before this one, so its keys can go.
        if self._is_first and all_came and (last := watchdog.last_keys.get(self._ranks)):
            with suppress(RuntimeError):  # Not every store can delete.
                for name in (*self._ranks[1:], "go"):
                    self._store.delete_key(f"{last}/{name}")
        watchdog.meetings[self._ranks] += 1
        watchdog.last_keys[self._ranks] = self._key

    def _come_soon(self) -> bool:
        if isinstance(c10d.innermost_store(self._store), _POLLED_STORES):
            return self._poll()
        try:
            self._store.wait(self._awaited, timedelta(seconds=_PATIENCE_SECONDS))
        except RuntimeError:
            return False
        return True

    def _poll(self) -> bool:
        start = time.monotonic()
        while not self._store.check(self._awaited):
            waited = time.monotonic() - start
            if waited > _PATIENCE_SECONDS:
                return False
            # Pauses grow with the wait, which spares the store and lengthens a wait by 5% at most.
            time.sleep(max(1e-4, waited / 20))
        return True

    def _is_over(self) -> bool:
        return bool(self._store.check(self._awaited) or self._store.check([self._go]))

    def _wait_and_ask(self) -> bool:
        """False if some rank does not answer. Then only the back end can tell what became of it."""
        watchdog, line = self._watchdog, where()
        watchdog.waiting = Waiting(
            self._key, self._ranks, f"{self._what} at {line}", uuid.uuid4().hex
        )
        peers = [rank for rank in self._ranks if rank != self._rank]
        start, pause, is_logged = time.monotonic(), 0.25, False
        while True:
            statuses = watchdog.ask(peers, _ANSWER_SECONDS, self._has_news)
            if self._is_over():  # After the answers, since a peer that has met us does go on.
                return bool(self._store.check(self._awaited))
            self._raise_if_refused()
            self._raise_if_elsewhere(statuses)
            if len(statuses) < len(peers):
                return False
            if not is_logged and time.monotonic() - start > _SLOW_SECONDS:
                logger.warning(
                    "rank %d waits for the others: %s at %s", self._rank, self._what, line
                )
                is_logged = True
            next_question = time.monotonic() + pause
            while time.monotonic() < next_question and not self._has_news():
                time.sleep(0.02)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _refusal_key(self, ticket: str) -> str:
        return f"{self._watchdog.prefix}/refusal/{ticket}"

    def _has_news(self) -> bool:
        assert self._watchdog.waiting is not None
        return self._is_over() or self._store.check(
            [self._refusal_key(self._watchdog.waiting.ticket)]
        )

    def _raise_if_refused(self) -> None:
        assert self._watchdog.waiting is not None
        key = self._refusal_key(self._watchdog.waiting.ticket)
        if self._store.check([key]):
            evidence, following = json.loads(self._store.get(key))
            self._store.delete_key(key)
            raise self._error(evidence, following)

    def _raise_if_elsewhere(self, statuses: dict[int, Status]) -> None:
        own = self._watchdog.status()
        assert own.waiting is not None
        found = (self._evidence(rank, status, own) for rank, status in sorted(statuses.items()))
        evidence = next(filter(None, found), None)
        if evidence is None:
            return
        following = [status.following for status in statuses.values()]
        for status in statuses.values():  # This rank is about to leave, so tell those that wait.
            if status.waiting is not None and self._rank in status.waiting.ranks:
                is_with_us = status.waiting.key == self._key
                told = evidence if is_with_us else f"rank {self._rank} came to {own.waiting.what}"
                key = self._refusal_key(status.waiting.ticket)
                self._store.set(key, json.dumps([told, following]))
        raise self._error(evidence, following)

    def _evidence(self, rank: int, its: Status, own: Status) -> str | None:
        """Why a peer will never come, if that is certain."""
        if its.has_ended:
            return f"rank {rank} has ended"
        if its.waiting is not None and self._rank in its.waiting.ranks:
            held = self._key, *self._watchdog.last_keys.values()
            if its.waiting.key not in held:
                return f"rank {rank} came to {its.waiting.what}"
        own_groups = c10d.group_names()
        is_ahead = any(
            count > own.started.get(name, 0) and name in own_groups
            for name, count in its.started.items()
        )
        # Gloo also counts sends and receives, in which ranks may differ. But its collectives block.
        if its.is_in_collective or dist.get_backend() == "nccl":
            numbers = own.sequence_numbers
            is_ahead |= any(n > numbers.get(name, n) for name, n in its.sequence_numbers.items())
        return f"rank {rank} has gone on to another collective" if is_ahead else None

    def _error(self, evidence: str, following: list[dict[str, int]]) -> WentElsewhere:
        error = WentElsewhere(
            f"{self._what} at {where()} needs every rank, but {evidence}. To fix it, {self._fix}"
        )
        error.following = following
        return error
