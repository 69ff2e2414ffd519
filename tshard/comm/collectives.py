"""The collectives that carry tensors.

It keeps NCCL's rules on every back end: buffers are contiguous, gathers and scatters are even,
only dtypes that all back ends know go on the wire, and a caller holds its buffers until `wait()`.
On meta tensors nothing is sent.
"""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tshard import events
from tshard._torch import autograd, c10d, dynamo
from tshard.comm.meetings import meet_unless_predicted
from tshard.comm.mesh import Axes, Lane, Mesh
from tshard.propagation.steps import Step

Counts = tuple[Sequence[int], Sequence[int]]  # Elements received from, and sent to, each rank.

_WIRE_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.uint8),
}


class Work(Protocol):
    def wait(self) -> object: ...


class _Done:
    def wait(self) -> None:
        pass


DONE = _Done()


class _Loans:
    """The buffers of finished collectives that a gloo thread has yet to let go of.

    That takes the GIL, and aborts the process if Python has begun to shut down by then. Gloo is
    given aliases that nobody else holds, so each one dies just when its thread is done with it.
    """

    def __init__(self) -> None:
        self._alive: dict[int, weakref.ref[Tensor]] = {}
        self._returns: SimpleQueue[None] | None = None  # Unlike a lock, safe in a finalizer.
        atexit.register(self.wait)

    def add(self, alias: Tensor) -> None:
        self._alive[id(alias)] = weakref.ref(alias, partial(self._remove, id(alias)))

    def _remove(self, key: int, _: object) -> None:
        del self._alive[key]
        if self._returns is not None:
            self._returns.put(None)

    def wait(self) -> None:
        self._returns = SimpleQueue()
        with suppress(Empty):  # Something else may have kept a buffer, such as a traceback.
            while self._alive:
                self._returns.get(timeout=1)


_loans = _Loans()


class _GlooWork:
    def __init__(self, work: Work, *aliases: Tensor) -> None:
        self._work, self._aliases = work, aliases

    def wait(self) -> None:
        self._work.wait()
        for alias in self._aliases:
            _loans.add(alias)
        self._work, self._aliases = DONE, ()


class Channel(NamedTuple):
    """The ranks that differ from this one only along `axes`, and why they communicate.

    A collective runs on the caller's stream, and needs no `wait()`. On a channel with a `lane`
    it is only started, on that lane's own stream.
    """

    mesh: Mesh
    axes: Axes
    cause: events.Cause
    steps: tuple[Step, ...] = ()
    lane: Lane | None = None
    meets_first: bool = True  # False if ranks may rightly get here from different lines.

    @property
    def overlaps(self) -> bool:
        return self.lane is not None

    @property
    def ranks(self) -> int:
        return self.mesh.count(self.axes)

    def all_reduce(self, buffer: Tensor) -> Work:
        """Sum in place."""
        if events.observers:
            self._announce("all_reduce", 2 * buffer.nbytes * (self.ranks - 1) // self.ranks)
        return self._run(c10d.all_reduce, buffer, buffer)

    def all_gather(self, received: Tensor, sent: Tensor) -> Work:
        if events.observers:
            self._announce("all_gather", received.nbytes - sent.nbytes)
        return self._run(c10d.all_gather, received, sent)

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Work:
        if events.observers:
            self._announce("reduce_scatter", sent.nbytes - received.nbytes)
        return self._run(c10d.reduce_scatter, received, sent)

    def all_to_all(self, received: Tensor, sent: Tensor, counts: Counts) -> Work:
        if events.observers:
            kept = counts[1][self.mesh.position(self.axes)] * sent.itemsize
            name = str(self.steps[0].collective) if self.steps else "all_to_all"
            self._announce(name, sent.nbytes - kept)
        return self._run(c10d.all_to_all, received, sent, *_on_wire(counts, sent.dtype))

    def broadcast(self, buffer: Tensor, source: int) -> Work:
        """`source` is a position in the group."""
        if events.observers:
            self._announce("broadcast", buffer.nbytes)
        return self._run(c10d.broadcast, buffer, buffer, source)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dim. It can be traced."""
        ranks, is_traced = self.ranks, dynamo.is_traced(tensor)
        if ranks == 1 or dynamo.example_of(tensor.numel()) == 0:
            return tensor.expand(ranks, *tensor.shape)
        sent = tensor.contiguous().view(-1)
        if is_traced:
            received = self.traced("all_gather_into_tensor", sent, ranks)
        else:
            received = sent.new_empty(ranks * len(sent))
            self.all_gather(received, sent).wait()
        return received.view(ranks, *tensor.shape)

    def traced(self, name: str, sent: Tensor, *args: object) -> Tensor:
        """Put one of torch's functional collectives into the graph, on a flat tensor."""
        with dynamo.untraced():
            group = self.mesh.group(self.axes).group_name
        data = sent.to(self.mesh.device) if self._must_stage(sent) else sent
        if sent.dtype in _WIRE_DTYPES:
            return dynamo.functional_collective(name, data, *args, group).to(sent.device)
        data = data.to(torch.uint8) if sent.dtype == torch.bool else data.view(torch.uint8)
        received = dynamo.functional_collective(name, data, *args, group).to(sent.device)
        return received.bool() if sent.dtype == torch.bool else received.view(sent.dtype)

    def traced_all_to_all(self, sent: Tensor, counts: Counts) -> Tensor:
        return self.traced("all_to_all_single", sent, *_on_wire(counts, sent.dtype))

    def _must_stage(self, buffer: Tensor) -> bool:
        """A GPU mesh's back end need not take tensors that were moved to the host."""
        return buffer.is_cpu and self.mesh.device_type != "cpu"

    def _run(
        self, start: Callable[..., Work | None], received: Tensor, sent: Tensor, *args: object
    ) -> Work:
        # Gloo would take strided buffers, and silently give wrong values.
        assert sent.is_contiguous() and received.is_contiguous()
        if sent.is_meta:
            return DONE
        if self._must_stage(sent):
            _require_one_backward_thread()
            there = sent.to(self.mesh.device)
            result = there if received is sent else there.new_empty(received.shape)
            self._run(start, result, there, *args).wait()
            received.copy_(result)
            return DONE
        if sent.dtype not in _WIRE_DTYPES:
            received, sent = received.view(torch.uint8), sent.view(torch.uint8)
        group, overlaps = self.mesh.group(self.axes, self.lane or Lane.ACTIVATIONS), self.overlaps
        if self.meets_first and not (overlaps or self.mesh.is_fake):
            meet_unless_predicted(self.mesh, self.axes, group)
        self.mesh.world.watchdog.started[group] += 1
        if sent.is_cpu and not self.mesh.is_fake:
            received, sent = received.detach(), sent.detach()
            with c10d.without_the_gil():
                work = start(group, overlaps, received, sent, *args)
            work = None if work is None else _GlooWork(work, received, sent)
        else:
            work = start(group, overlaps, received, sent, *args)
        if work is None:
            return DONE
        if overlaps:
            return work
        work.wait()
        return DONE

    def _announce(self, name: str, nbytes: int) -> None:
        sent = events.Transmission(name, self.mesh, self.axes, nbytes, self.steps, self.cause)
        for observer in events.observers:
            observer(sent)


def _require_one_backward_thread() -> None:
    """Two threads would start their collectives in another order on each rank."""
    if autograd.is_running_on_several_threads():
        raise RuntimeError(
            "backward must communicate for a sharded tensor on the host, while another thread may "
            "do so for the GPU. Call backward from the thread that ran forward, or inside "
            "torch.autograd.set_multithreading_enabled(False)"
        )


def _on_wire(counts: Counts, dtype: torch.dtype) -> Sequence[Sequence[int]]:
    if dtype in _WIRE_DTYPES:
        return counts
    return [[count * dtype.itemsize for count in side] for side in counts]
