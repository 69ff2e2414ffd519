"""What a local rank does: join the process group, then run jobs as they come."""

import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from tshard.tools.shipping import dumps


@dataclass
class Reply:
    """What a rank made of a job: a pickled result, or a report and maybe a pickled exception."""

    pickled: bytes | None
    report: str | None = None
    is_echo: bool = False  # A transport error, which is usually caused by a peer's failure.


def serve_rank(connection: "Connection[Any, Any]") -> None:
    rank, size, directory, device_type, share_gpu = connection.recv()
    faulthandler.enable()
    stack_file = os.open(directory / f"stack{rank}", os.O_CREAT | os.O_WRONLY)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False)
    own_env = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    if share_gpu:  # NCCL refuses two ranks on a GPU unless they seem to be on different hosts.
        own_env["NCCL_HOSTID"] = f"tshard-{rank}"
    os.environ.update(own_env)

    def join() -> None:
        if device_type == "meta":  # A dry run makes its own group.
            return
        if device_type == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            torch.cuda.init()
        backend = "nccl" if device_type == "cuda" else "gloo"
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
    had_group = dist.is_initialized()
    result = pickle.loads(pickled)()
    if had_group and not dist.is_initialized():
        raise RuntimeError("Ranks are reused: leave out the call to destroy_process_group().")
    return result


def _attempt(rank: int, job: Callable[[], object]) -> Reply:
    try:
        return Reply(dumps(job(), "the result"))
    except BaseException as error:
        is_echo = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        frames = traceback.TracebackException.from_exception(error)
        frames.stack[:] = [frame for frame in frames.stack if frame.filename != __file__]
        reply = Reply(None, f"Rank {rank} failed:\n{''.join(frames.format())}", is_echo)
        if isinstance(error, Exception):  # Raising a SystemExit again would end the caller.
            with contextlib.suppress(Exception):
                reply.pickled = dumps(error, "the exception")
        return reply
