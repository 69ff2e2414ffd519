"""Finding out, with no host sync, whether ranks hold the same plain tensors and generators.

Each rank reduces what it holds to a few numbers on its device. One all-gather shares them, and the
host reads the result only at the next check, by when it has long arrived.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tshard import events
from tshard.comm.agreement import CHECKS_EVERY_OP, gather_objects, require_same
from tshard.comm.collectives import Channel
from tshard.comm.meetings import RanksDisagree, where
from tshard.comm.mesh import Axes, Mesh
from tshard.kernels.backend import is_capturing

# Calls between checks. A GPU's verdict is read at the next check, so it comes within 64 calls.
PERIOD = 32
_SAMPLES = 1 << 16  # The most elements of a tensor that are looked at.
_TOLERANCE = 1e-3  # Of a float tensor's norm. A GPU's atomics may round differently on each rank.
SAME_SEED = "call torch.manual_seed with one seed on all of them; shards still get other numbers"


def summary_of(tensor: Tensor, device: torch.device) -> Tensor:
    """Two numbers: a weighted sum of the elements, and how far that may differ between equals."""
    flat = tensor.detach().flatten()
    flat = flat[:: len(flat) // _SAMPLES + 1]
    values = (flat.real if flat.is_complex() else flat).double().nan_to_num(1, 2, 3)
    values = values.clamp(-1e30, 1e30)  # Masks hold the lowest float, whose square would overflow.
    # Whole weights from -8 to 8, so that a sum of integers is exact.
    weights = torch.arange(1, len(values) + 1, dtype=torch.float64, device=values.device)
    weights = weights.square().sin().mul(8).round()
    total = (values * weights).sum() + zlib.crc32(repr(tuple(tensor.shape)).encode()) % 1021
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    slack = torch.zeros_like(total) if is_exact else values.norm() * _TOLERANCE
    found = torch.stack([total, slack])
    return found if found.device == device else on_device(found.tolist(), device)


def digest_of(generator: torch.Generator) -> int:
    return zlib.crc32(generator.get_state().numpy().tobytes())


def on_device(numbers: Sequence[float], device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait."""
    is_cuda = device.type == "cuda"
    host = torch.tensor(numbers, dtype=torch.float64, device="cpu", pin_memory=is_cuda)
    return host.to(device, non_blocking=True)


class LateCheck:
    """Shares each rank's numbers, and judges them once they are on the host."""

    def __init__(self) -> None:
        self._unjudged: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LateCheck, ()

    def start(
        self, numbers: Tensor, mesh: Mesh, axes: Axes, judge: Callable[[Tensor], None]
    ) -> None:
        """`judge` gets all ranks' numbers: at once on CPUs, and on GPUs at the next start."""
        unjudged, self._unjudged = self._unjudged, None
        if unjudged is not None:
            unjudged()
        with events.unwatched():
            everyones = Channel(mesh, axes, "comparing the ranks").stack(numbers)
        if not everyones.is_cuda:
            judge(everyones.cpu())
            return
        on_host = everyones.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(mesh.device).record_event()

        def judge_later() -> None:
            arrived.synchronize()
            judge(on_host)

        self._unjudged = judge_later


class _Draws:
    """A mesh's random ops."""

    def __init__(self) -> None:
        self.count, self.check = 0, LateCheck()


def check_generators(op: object, mesh: Mesh, generator: torch.Generator | None) -> None:
    """Random values do not depend on layout, provided that all ranks draw from the same stream.

    That is checked at a mesh's first random op, and then now and then. Local batches move the
    generators apart by design, so a draw for a tensor that they share is always checked.
    """
    if mesh.coordinate is None or mesh.is_fake or is_capturing(mesh.device):
        return
    draws, generator = mesh.own(_Draws), generator or mesh.generator
    what = f"{op} needs the same random generator state on every rank"
    if not draws.count or mesh.local_axes or CHECKS_EVERY_OP:
        own = f"seed {generator.initial_seed()}, state {digest_of(generator):08x}"
        everyones = gather_objects(own, mesh, "comparing the ranks' random generators")
        require_same(what, everyones, mesh, SAME_SEED)
    draws.count += 1
    if draws.count % PERIOD == 0:
        digest = on_device([digest_of(generator)], mesh.device)
        draws.check.start(digest, mesh, mesh.axes, partial(_require_equal, f"{what} at {where()}"))


def _require_equal(what: str, digests: Tensor) -> None:
    if (digests != digests[0]).any():
        raise RanksDisagree(
            f"{what}, but they have moved apart. To fix it, draw from a torch.Generator of your "
            f"own wherever only some ranks draw, and {SAME_SEED}"
        )
