"""Pools of real rank processes on this machine, started once and reused.

Triton and tshard read their variables on import, so each environment has its own launcher.
"""

import atexit
import contextlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, TypeVar

from tshard.tools.launcher import START_SECONDS, Launcher, RankError
from tshard.tools.shipping import dumps
from tshard.tools.worker import Reply

T = TypeVar("T")

GRACE_SECONDS = 3.0  # How long the peers of a failed rank get to finish before they are killed.


def run(
    job: Callable[[], T],
    size: int,
    *,
    probe: Callable[[], None],
    timeout: float,
    device_type: str,
    share_gpu: bool,
    env: Mapping[str, str],
) -> list[T]:
    """Call `job` on `size` ranks. After a failure they are kept only if they pass `probe`."""
    settings = {name: text for name, text in os.environ.items() if name.startswith("TSHARD_")}
    env = {**settings, **env}
    env_key = tuple(sorted(env.items()))
    key = (size, device_type, share_gpu, env_key)
    with _lock:
        if key in _pools and not _pools[key].is_usable():
            _pools.pop(key).close()
        if key not in _pools:
            if env_key not in _launchers or _launchers[env_key].process.poll() is not None:
                _launchers[env_key] = Launcher(env)
            _pools[key] = _Pool(_launchers[env_key], size, device_type, share_gpu)
        return _pools[key].run(job, probe, timeout)


@atexit.register
def shut_down() -> None:
    """Stop every rank and launcher. The next job starts new ones."""
    while _pools:
        _pools.popitem()[1].close()
    while _launchers:
        _launchers.popitem()[1].close()


class _Output:
    """Relays a rank's stdout or stderr, line by line, to the caller's current one."""

    def __init__(self, rank: int, stream: str) -> None:
        self.rank, self.stream, self.unfinished = rank, stream, b""
        self.fd, self.rank_fd = os.pipe()
        os.set_blocking(self.fd, False)

    def relay(self, *, flush: bool) -> None:
        with contextlib.suppress(BlockingIOError):
            self.unfinished += os.read(self.fd, 1 << 20)
        *lines, self.unfinished = self.unfinished.split(b"\n")
        if flush and self.unfinished:
            lines, self.unfinished = [*lines, self.unfinished], b""
        for line in lines:
            text = f"[rank {self.rank}] {line.decode(errors='replace')}"
            print(text, file=getattr(sys, self.stream), flush=True)


class _Pool:
    """Ranks that share one default process group."""

    def __init__(self, launcher: Launcher, size: int, device_type: str, share_gpu: bool) -> None:
        self.launcher = launcher
        self.directory = Path(tempfile.mkdtemp(dir=launcher.directory))
        self.connections: list[Connection[Any, Any]] = []
        self.outputs: list[_Output] = []
        self.pids: dict[int, int] = {}
        try:
            for rank in range(size):
                ours, theirs = Pipe()
                out, err = _Output(rank, "stdout"), _Output(rank, "stderr")
                self.connections.append(ours)
                self.outputs += [out, err]
                with theirs:
                    self.pids[rank] = launcher.ask(fds=[theirs.fileno(), out.rank_fd, err.rank_fd])
                ours.send((rank, size, self.directory, device_type, share_gpu))
            self._results(self._collect(START_SECONDS), START_SECONDS)
        except BaseException:
            self.close()
            raise

    def is_usable(self) -> bool:
        # An idle rank's connection is readable only if the rank has died.
        return bool(self.connections) and not wait(self.connections, 0)

    def run(self, job: Callable[[], T], probe: Callable[[], None], timeout: float) -> list[T]:
        pickled = dumps(job, "the function")
        in_step = False
        try:
            replies = self._exchange(pickled, timeout)
            in_step = len(replies) == len(self.connections) == len(self.pids)
            if in_step and any(reply.report for reply in replies.values()):
                in_step = False  # In case the probe is interrupted.
                probed = self._exchange(dumps(probe, "the probe"), GRACE_SECONDS)
                in_step = sum(not reply.report for reply in probed.values()) == len(replies)
            return self._results(replies, timeout)
        finally:
            if not in_step:
                self.close()

    def _exchange(self, pickled: bytes, timeout: float) -> dict[int, Reply]:
        context = (os.getcwd(), sys.path, {**os.environ, **self.launcher.env})
        for connection in self.connections:
            with contextlib.suppress(ConnectionError):  # A dead rank is reported by `_collect`.
                connection.send((*context, pickled))
        return self._collect(timeout)

    def _collect(self, timeout: float) -> dict[int, Reply]:
        """The replies that arrive in time, by rank, in order of arrival."""
        replies: dict[int, Reply] = {}
        pending = dict(enumerate(self.connections))
        deadline = time.monotonic() + timeout
        while pending and (left := deadline - time.monotonic()) > 0:
            ready = wait([*pending.values(), *(out.fd for out in self.outputs)], min(left, 60))
            for rank in [rank for rank, connection in pending.items() if connection in ready]:
                try:
                    replies[rank] = pending.pop(rank).recv()
                except (EOFError, OSError):
                    code = self.launcher.ask(self.pids.pop(rank))
                    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                    replies[rank] = Reply(None, f"Rank {rank} died ({how}).")
                if replies[rank].report:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            for output in self.outputs:
                output.relay(flush=False)
        for output in self.outputs:
            output.relay(flush=True)
        return replies

    def _results(self, replies: dict[int, Reply], timeout: float) -> list[Any]:
        failures = [reply for reply in replies.values() if reply.report]
        if failures:
            first = min(failures, key=lambda reply: reply.is_echo)
            try:
                error = pickle.loads(first.pickled or b"")
            except Exception:  # Not every exception survives pickling; its report always does.
                raise RankError(first.report) from None
            raise error from RankError(first.report)
        if late := [rank for rank in self.pids if rank not in replies]:
            raise RankError(
                f"Ranks {late} did not finish in {timeout:g} s. Make every rank run the same "
                f"collectives in the same order, or raise the timeout.\n{self._stacks(late)}"
            )
        return [pickle.loads(replies[rank].pickled or b"") for rank in sorted(replies)]

    def _stacks(self, ranks: list[int]) -> str:
        files = {rank: self.directory / f"stack{rank}" for rank in ranks}
        files = {rank: file for rank, file in files.items() if file.exists()}
        for rank in files:
            os.kill(self.pids[rank], signal.SIGUSR1)
        time.sleep(0.5)
        return "\n".join(f"Rank {rank}: {file.read_text()}" for rank, file in files.items())

    def close(self) -> None:
        with contextlib.suppress(RankError):  # Ranks do not outlive a failed launcher.
            while self.pids:
                self.launcher.ask(self.pids.popitem()[1])
        while self.connections:
            self.connections.pop().close()
        while self.outputs:
            output = self.outputs.pop()
            os.close(output.fd)
            os.close(output.rank_fd)
        shutil.rmtree(self.directory, ignore_errors=True)


_lock = threading.Lock()
_launchers: dict[object, Launcher] = {}
_pools: dict[object, _Pool] = {}
if sys.platform != "win32":  # A forked copy of the caller must not use or stop the caller's ranks.
    os.register_at_fork(after_in_child=_launchers.clear)
    os.register_at_fork(after_in_child=_pools.clear)
