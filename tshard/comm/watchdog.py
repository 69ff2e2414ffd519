"""A thread that tells a waiting rank where this one is.

No time-out can tell a rank that is alone from one whose peers are slow. So a rank that has waited
for some seconds raises an alarm in the job's store, and every watchdog answers with what its rank
has started. While nobody is stuck, a watchdog only looks for that alarm twice a second.
"""

from __future__ import annotations

import atexit
import itertools
import json
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from tshard._torch import c10d
from tshard.comm.history import CallHistory

_jobs = itertools.count()
_POLL_SECONDS = 0.5


class Waiting(NamedTuple):
    """A meeting at which a rank waits; see meetings.py."""

    key: str
    ranks: Sequence[int]
    what: str
    ticket: str  # Tells this wait from any other.


class Status(NamedTuple):
    """Where a rank is. Counts are by the names of process groups."""

    alarm: float  # The latest that it answers. A rank that has ended answers all.
    started: dict[str, int]  # The collectives that tshard has started.
    sequence_numbers: dict[str, int]  # The back end's count, which has the user's own too.
    is_in_collective: bool
    waiting: Waiting | None
    following: dict[str, int]  # See `Watchdog.following`.

    @property
    def has_ended(self) -> bool:
        return self.alarm == float("inf")


class Watchdog:
    """Holds what this rank would tell others, and asks them."""

    def __init__(self, world: c10d.Group, groups_in_use: Callable[[], list[c10d.Group]]) -> None:
        self.started: Counter[c10d.Group] = Counter()
        self.waiting: Waiting | None = None
        self.meetings: Counter[tuple[int, ...]] = Counter()  # Held so far, by their ranks.
        self.last_keys: dict[tuple[int, ...], str] = {}  # Of the latest of those.
        self.histories: defaultdict[c10d.Group, CallHistory] = defaultdict(CallHistory)
        # By a model's name: the forward pass in which this rank sends as predicted, without asking.
        self.following: dict[str, int] = {}
        self._world, self._groups_in_use = world, groups_in_use
        # A restarted job, or a later process group, may find this one's keys in the store.
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.prefix = f"tshard/{restart}.{next(_jobs)}"
        self._stop = threading.Event()

    def start(self) -> None:
        if self._world.size() > 1:
            thread = threading.Thread(target=self._watch, name="tshard-watchdog", daemon=True)
            thread.start()
            atexit.register(_stop, self._stop, thread, os.getpid())

    def status(self, alarm: float = 0) -> Status:
        numbers = {g.group_name: c10d.sequence_number(g) for g in self._groups_in_use()}
        started = {group.group_name: count for group, count in [*self.started.items()]}
        in_collective = c10d.is_in_collective()
        return Status(alarm, started, numbers, in_collective, self.waiting, {**self.following})

    def ask(
        self, ranks: Sequence[int], seconds: float, is_moot: Callable[[], bool]
    ) -> dict[int, Status]:
        """The statuses of those ranks that answer in time, and before the question `is_moot`."""
        store, deadline = c10d.default_store(), time.monotonic() + seconds
        alarm, found = store.add(f"{self.prefix}/alarms", 1), dict[int, Status]()
        while len(found) < len(ranks) and time.monotonic() < deadline and not is_moot():
            time.sleep(_POLL_SECONDS / 5)
            for rank in set(ranks) - found.keys():
                if store.check([key := f"{self.prefix}/status/{rank}"]):
                    status = Status(*json.loads(store.get(key)))
                    if status.alarm >= alarm:
                        waiting = Waiting(*status.waiting) if status.waiting else None
                        found[rank] = status._replace(waiting=waiting)
        return found

    def _watch(self) -> None:
        key, alarms = f"{self.prefix}/status/{self._world.rank()}", f"{self.prefix}/alarms"
        answered = 0
        # Torchrun's agent outlives the ranks, so its store can hold a last word. One that rank 0
        # hosts may be gone by then.
        lasts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        # These mean that the store or the process group has gone, and with it the job.
        with suppress(RuntimeError, ValueError):
            lasting_store: Any = c10d.default_store() if lasts else None
            while not self._stop.wait(_POLL_SECONDS) and dist.group.WORLD is self._world:
                if c10d.default_store().check([alarms]):
                    alarm = c10d.default_store().add(alarms, 0)
                    if alarm > answered:
                        c10d.default_store().set(key, json.dumps(self.status(alarm)))
                        answered = alarm
            if lasts:
                lasting_store.set(key, json.dumps(Status(float("inf"), {}, {}, False, None, {})))


def _stop(event: threading.Event, thread: threading.Thread, process: int) -> None:
    """A thread that returns from torch's C++ while Python shuts down would abort the process."""
    if os.getpid() == process:
        event.set()
        thread.join(4 * _POLL_SECONDS)
