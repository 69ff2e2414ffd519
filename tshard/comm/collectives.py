"""The only module that communicates.

It keeps NCCL's rules on every back end: buffers are contiguous, gathers and scatters are even,
only dtypes that all back ends know go on the wire, and a caller holds its buffers until `wait()`.
Each function starts a collective among the ranks along `axes`. On meta tensors nothing is sent.
"""

from __future__ import annotations

import atexit
import hashlib
import pickle
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from tshard import events
from tshard._torch import c10d, dynamo
from tshard.comm.mesh import Mesh
from tshard.propagation.steps import Step

Axes = tuple[int, ...]

_WIRE_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.uint8),
}


class Work(Protocol):
    def wait(self) -> Any: ...


class _Done:
    def wait(self) -> None:
        pass


DONE = _Done()

# A gloo thread needs the GIL to let go of its last buffers, and aborts the process if Python has
# begun to shut down by then. Nothing can wait for that thread, so leave the GIL free for a moment.
atexit.register(time.sleep, 0.05)


def all_reduce(buffer: Tensor, mesh: Mesh, axes: Axes, steps: tuple[Step, ...] = ()) -> Work:
    """Sum in place."""
    if events.observers:
        ranks = mesh.count(axes)
        _announce("all_reduce", mesh, axes, 2 * buffer.nbytes * (ranks - 1) // ranks, steps)
    return DONE if _is_dry(buffer) else mesh.group(axes).allreduce([buffer])


def all_gather(
    received: Tensor, sent: Tensor, mesh: Mesh, axes: Axes, steps: tuple[Step, ...] = ()
) -> Work:
    if events.observers:
        _announce("all_gather", mesh, axes, received.nbytes - sent.nbytes, steps)
    if _is_dry(sent, received):
        return DONE
    if sent.dtype not in _WIRE_DTYPES:
        received, sent = received.view(torch.uint8), sent.view(torch.uint8)
    return c10d.all_gather_into(mesh.group(axes), received, sent)  # type: ignore[no-any-return]


def reduce_scatter(
    received: Tensor, sent: Tensor, mesh: Mesh, axes: Axes, steps: tuple[Step, ...] = ()
) -> Work:
    if events.observers:
        _announce("reduce_scatter", mesh, axes, sent.nbytes - received.nbytes, steps)
    if _is_dry(sent, received):
        return DONE
    return c10d.reduce_scatter_into(mesh.group(axes), received, sent)  # type: ignore[no-any-return]


def all_to_all(
    received: Tensor,
    sent: Tensor,
    counts: tuple[Sequence[int], Sequence[int]],
    mesh: Mesh,
    axes: Axes,
    steps: tuple[Step, ...] = (),
) -> Work:
    """`counts` are the elements received from, and sent to, each rank."""
    if events.observers:
        kept = counts[1][mesh.position(axes)] * sent.itemsize
        name = str(steps[0].collective) if steps else "all_to_all"
        _announce(name, mesh, axes, sent.nbytes - kept, steps)
    if _is_dry(sent, received):
        return DONE
    if sent.dtype not in _WIRE_DTYPES:
        size = sent.itemsize
        counts = [n * size for n in counts[0]], [n * size for n in counts[1]]
        received, sent = received.view(torch.uint8), sent.view(torch.uint8)
    return c10d.all_to_all_into(mesh.group(axes), received, sent, *counts)  # type: ignore[no-any-return]


def broadcast(buffer: Tensor, source: int, mesh: Mesh, axes: Axes) -> Work:
    """`source` is a position in the group."""
    if events.observers:
        _announce("broadcast", mesh, axes, buffer.nbytes, ())
    if _is_dry(buffer):
        return DONE
    if buffer.dtype not in _WIRE_DTYPES:
        buffer = buffer.view(torch.uint8)
    options = dist.BroadcastOptions()
    options.rootRank = source
    return mesh.group(axes).broadcast([buffer], options)  # type: ignore[no-any-return]


def _is_dry(sent: Tensor, received: Tensor | None = None) -> bool:
    # Gloo would take strided buffers, and silently give wrong values.
    assert sent.is_contiguous() and (received is None or received.is_contiguous())
    return sent.is_meta


def _announce(name: str, mesh: Mesh, axes: Axes, nbytes: int, steps: tuple[Step, ...]) -> None:
    traffic = events.Traffic(name, mesh, axes, nbytes, steps, events.cause)
    for observer in events.observers:
        observer(traffic)


def stack_of(tensor: Tensor, mesh: Mesh, axes: Axes) -> Tensor:
    """Every rank's tensor, along a new first dim."""
    ranks = mesh.count(axes)
    if ranks == 1 or tensor.numel() == 0:
        return tensor.expand(ranks, *tensor.shape)
    received = tensor.new_empty(ranks * tensor.numel())
    all_gather(received, tensor.contiguous().view(-1), mesh, axes).wait()
    return received.view(ranks, *tensor.shape)


def traced_all_reduce(sent: Tensor, mesh: Mesh, axes: Axes) -> Tensor:
    """This and the next three go into a graph. They take a flat tensor, and return a new one."""
    return _traced("all_reduce", sent, mesh, axes, "sum")


def traced_reduce_scatter(sent: Tensor, mesh: Mesh, axes: Axes) -> Tensor:
    return _traced("reduce_scatter_tensor", sent, mesh, axes, "sum", mesh.count(axes))


def traced_all_gather(sent: Tensor, mesh: Mesh, axes: Axes) -> Tensor:
    return _traced("all_gather_into_tensor", sent, mesh, axes, mesh.count(axes))


def traced_all_to_all(
    sent: Tensor, counts: tuple[Sequence[int], Sequence[int]], mesh: Mesh, axes: Axes
) -> Tensor:
    size = 1 if sent.dtype in _WIRE_DTYPES else sent.itemsize
    return _traced("all_to_all_single", sent, mesh, axes, *([n * size for n in c] for c in counts))


def _traced(name: str, sent: Tensor, mesh: Mesh, axes: Axes, *args: Any) -> Tensor:
    with dynamo.untraced():
        group = mesh.group(axes)
    if sent.dtype in _WIRE_DTYPES:
        return dynamo.functional_collective(name, sent, *args, group.group_name)
    data = sent.to(torch.uint8) if sent.dtype == torch.bool else sent.view(torch.uint8)
    received = dynamo.functional_collective(name, data, *args, group.group_name)
    return received.bool() if sent.dtype == torch.bool else received.view(sent.dtype)


def gather_objects(item: Any, mesh: Mesh) -> list[Any]:
    """Every rank's item, in mesh order. Items that all agree take one small collective."""
    if mesh.is_fake:  # A dry run still counts that collective.
        stack_of(torch.empty(2, dtype=torch.int64, device="meta"), mesh, mesh.axes)
        return [item] * mesh.size
    data = pickle.dumps(item)
    digest = int.from_bytes(hashlib.sha1(data).digest()[:7], "big")
    summaries = stack_of(torch.tensor([len(data), digest], device=mesh.device), mesh, mesh.axes)
    sizes, digests = zip(*summaries.tolist(), strict=True)
    if len(set(digests)) == 1:
        return [item] * mesh.size
    padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
    rows = stack_of(padded.to(mesh.device), mesh, mesh.axes).cpu().numpy()
    return [pickle.loads(row.tobytes()) for row in rows]


_answers: Counter[tuple[int, tuple[int, ...]]] = Counter()


def tell_outsiders(answer: bool | None, mesh: Mesh) -> bool | None:
    """Pass the members' answer to the ranks outside a mesh, through the store.

    No member waits, so the ranks outside may just as well be busy with other things.
    """
    outsiders = dist.get_world_size() - mesh.size
    if not outsiders or mesh.is_fake or c10d.root_of(mesh.device_mesh) is not mesh.device_mesh:
        return answer
    _answers[id(mesh.world), mesh.ranks] += 1
    store = c10d.default_store()
    key = f"tshard/answer/{hash(mesh.ranks)}/{_answers[id(mesh.world), mesh.ranks]}"
    if mesh.coordinate is None:
        answer = store.get(key) == b"True"
        if store.add(f"{key}/readers", 1) == outsiders:
            store.delete_key(key)
            store.delete_key(f"{key}/readers")
    elif not any(mesh.coordinate):
        store.set(key, str(answer))
    return answer
