"""A fresh interpreter that imports torch, computes nothing, and forks ranks on request.

So a rank starts in milliseconds, inherits no threads, and never sees the caller's `__main__`.
"""

import contextlib
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from tshard.tools.worker import serve_rank

START_SECONDS = 120.0  # How long to wait for the launcher's answer, or for new ranks to start.
_EXIT_SECONDS = 3.0  # How long to wait for the launcher to exit by itself.
_MESSAGE_BYTES = 16  # Each request and answer is one number, padded to this width.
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


class Launcher:
    """The caller's handle on a launcher process."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = {**_LAUNCHER_ENV, **env}
        self.directory = tempfile.mkdtemp(prefix="tshard-")
        self.socket, theirs = socket.socketpair()
        code = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as this; "
            f"this._serve_launcher({theirs.fileno()}, {os.getpid()}, {self.directory!r})"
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
            self.process.wait(_EXIT_SECONDS)
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)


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
        serve_rank(Connection(fd))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
