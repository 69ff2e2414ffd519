"""Pools of real rank processes on this machine, started once and reused.

The caller starts a *launcher*: a fresh interpreter that imports torch, computes nothing, and forks
ranks on request. So a rank starts in milliseconds, inherits no threads, and never sees the
caller's `__main__`. Triton reads its variables on import, so each environment has its own launcher.
"""

import atexit
import contextlib
import faulthandler
import functools
import importlib
import io
import linecache
import marshal
import operator
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

T = TypeVar("T")

START_SECONDS = 120.0
GRACE_SECONDS = 3.0  # How long the peers of a failed rank get to finish before they are killed.
_MESSAGE_BYTES = 16
_LAUNCHER_ENV = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The default check makes CUDA unusable after a fork.
}


class RankError(RuntimeError):
    """A rank hung or died. As the cause of another exception, it holds that rank's traceback."""


@dataclass
class _Reply:
    """What a rank made of a job: a pickled result, or a report and maybe a pickled exception."""

    pickled: bytes | None
    report: str | None = None
    is_echo: bool = False  # A transport error, which is usually caused by a peer's failure.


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
    env_key = tuple(sorted(env.items()))
    key = (size, device_type, share_gpu, env_key)
    with _lock:
        if key in _pools and not _pools[key].is_usable():
            _pools.pop(key).close()
        if key not in _pools:
            if env_key not in _launchers or _launchers[env_key].process.poll() is not None:
                _launchers[env_key] = _Launcher(env)
            _pools[key] = _Pool(_launchers[env_key], size, device_type, share_gpu)
        return _pools[key].run(job, probe, timeout)


def dumps(value: object, what: str) -> bytes:
    """Pickle for another process: lambdas and tensors by value, `torch.ops` operators by name."""
    with io.BytesIO() as file:
        try:
            _Pickler(file).dump(value)
        except Exception as error:
            raise TypeError(
                f"Cannot send {what} to another process: {error}. Create and use that object "
                "inside the function that runs on the ranks."
            ) from error
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if isinstance(value, type(torch.ops.aten.add) | type(torch.ops.aten.add.Tensor)):
            return _find_operator, (str(value),)
        if isinstance(value, CodeType):  # cloudpickle would drop the file name from tracebacks.
            file = value.co_filename
            cell = None if os.path.exists(file) else linecache.cache.get(file)
            return _load_code, (marshal.dumps(value), cell if cell and len(cell) > 1 else None)
        return super().reducer_override(value)


def _load_code(marshalled: bytes, notebook_cell: Any) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if notebook_cell:
        linecache.cache[code.co_filename] = notebook_cell
    return code


def _find_operator(name: str) -> object:
    return operator.attrgetter(name)(torch.ops)


@atexit.register
def shut_down() -> None:
    """Stop every rank and launcher. The next job starts new ones."""
    while _pools:
        _pools.popitem()[1].close()
    while _launchers:
        _launchers.popitem()[1].close()


class _Launcher:
    """The caller's handle on a launcher process."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = {**_LAUNCHER_ENV, **env}
        self.directory = tempfile.mkdtemp(prefix="tshard-")
        self.socket, theirs = socket.socketpair()
        code = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as ranks; "
            f"ranks._serve_launcher({theirs.fileno()}, {os.getpid()}, {self.directory!r})"
        )
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                env={**os.environ, **self.env, "PYTHONIOENCODING": "utf-8:replace"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the caller alone, which then cleans up.
            )
        self.socket.settimeout(START_SECONDS)

    def ask(self, pid: int = 0, fds: Sequence[int] = ()) -> int:
        """Fork a rank on `fds` and return its pid, or kill rank `pid` and return its exit code."""
        try:
            socket.send_fds(self.socket, [b"%*d" % (_MESSAGE_BYTES, pid)], fds)
            return int(self.socket.recv(_MESSAGE_BYTES))
        except BaseException as error:
            self.close()  # A late answer would be taken for the next request's.
            if isinstance(error, OSError | ValueError):
                raise RankError("The process that starts ranks failed; see its stderr.") from error
            raise

    def close(self) -> None:
        self.socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)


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

    def __init__(self, launcher: _Launcher, size: int, device_type: str, share_gpu: bool) -> None:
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

    def _exchange(self, pickled: bytes, timeout: float) -> dict[int, _Reply]:
        context = (os.getcwd(), sys.path, {**os.environ, **self.launcher.env})
        for connection in self.connections:
            with contextlib.suppress(ConnectionError):  # A dead rank is reported by `_collect`.
                connection.send((*context, pickled))
        return self._collect(timeout)

    def _collect(self, timeout: float) -> dict[int, _Reply]:
        """The replies that arrive in time, by rank, in order of arrival."""
        replies: dict[int, _Reply] = {}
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
                    replies[rank] = _Reply(None, f"Rank {rank} died ({how}).")
                if replies[rank].report:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            for output in self.outputs:
                output.relay(flush=False)
        for output in self.outputs:
            output.relay(flush=True)
        return replies

    def _results(self, replies: dict[int, _Reply], timeout: float) -> list[Any]:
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
_launchers: dict[object, _Launcher] = {}
_pools: dict[object, _Pool] = {}
if sys.platform != "win32":  # A forked copy of the caller must not use or stop the caller's ranks.
    os.register_at_fork(after_in_child=_launchers.clear)
    os.register_at_fork(after_in_child=_pools.clear)

# The rest runs in the launcher and in the ranks.


def _serve_launcher(fd: int, caller: int, directory: str) -> None:
    importlib.import_module("torch._dynamo")  # Optimizers load it, at seconds per process.
    requests, launcher = socket.socket(fileno=fd), os.getpid()
    ranks: set[int] = set()

    def kill(pid: int) -> int:
        ranks.remove(pid)
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    try:
        while os.getppid() == caller:
            if not wait([requests], 1):
                continue
            message, fds, _, _ = socket.recv_fds(requests, _MESSAGE_BYTES, 3)
            if not message:
                break
            if not fds:
                answer = kill(int(message))
            elif answer := os.fork():
                os.setpgid(answer, answer)  # So that killing a rank also kills what it started.
                ranks.add(answer)
                for rank_fd in fds:
                    os.close(rank_fd)
            else:
                requests.close()
                _become_rank(launcher, *fds)
            requests.sendall(b"%*d" % (_MESSAGE_BYTES, answer))
    finally:
        for pid in list(ranks):
            kill(pid)
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)  # Unloading torch would keep the caller waiting for a second.


def _become_rank(launcher: int, fd: int, stdout: int, stderr: int) -> NoReturn:
    def die_with_launcher() -> None:
        while os.getppid() == launcher:
            time.sleep(1)
        os._exit(1)

    try:
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        os.set_inheritable(fd, False)
        threading.Thread(target=die_with_launcher, daemon=True).start()
        _serve_rank(Connection(fd))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve_rank(connection: "Connection[Any, Any]") -> None:
    rank, size, directory, device_type, share_gpu = connection.recv()
    faulthandler.enable()
    stack_file = os.open(directory / f"stack{rank}", os.O_CREAT | os.O_WRONLY)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False)
    own_env = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    if share_gpu:  # NCCL refuses two ranks on a GPU unless they seem to be on different hosts.
        own_env["NCCL_HOSTID"] = f"tshard-{rank}"
    os.environ.update(own_env)

    def join() -> None:
        if device_type == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            torch.cuda.init()
        backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
        store = dist.FileStore(str(directory / "store"), size)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)

    connection.send(_attempt(rank, join))
    while True:
        try:
            cwd, sys.path[:], env, pickled = connection.recv()
        except EOFError:
            return
        os.chdir(cwd)
        for name in os.environ.keys() - env.keys():
            del os.environ[name]
        os.environ.update(env | own_env)
        connection.send(_attempt(rank, functools.partial(_load_and_call, pickled)))


def _load_and_call(pickled: bytes) -> object:
    result = pickle.loads(pickled)()
    if not dist.is_initialized():
        raise RuntimeError("Ranks are reused: leave out the call to destroy_process_group().")
    return result


def _attempt(rank: int, job: Callable[[], object]) -> _Reply:
    try:
        return _Reply(dumps(job(), "the result"))
    except BaseException as error:
        is_echo = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        frames = traceback.TracebackException.from_exception(error)
        frames.stack[:] = [frame for frame in frames.stack if frame.filename != __file__]
        reply = _Reply(None, f"Rank {rank} failed:\n{''.join(frames.format())}", is_echo)
        if isinstance(error, Exception):  # Raising a SystemExit again would end the caller.
            with contextlib.suppress(Exception):
                reply.pickled = dumps(error, "the exception")
        return reply
