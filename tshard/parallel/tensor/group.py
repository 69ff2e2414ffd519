"""The ranks that share a layer, and their collectives on plain tensors, eager or compiled."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tshard._torch import dynamo
from tshard.comm.collectives import Channel, Work
from tshard.comm.mesh import Lane, Mesh

Arrival = Callable[[], Tensor]  # Waits for a collective, and gives its result.

_MOST_PIECES = 4  # Beyond that, products get too small to fill a GPU.


class TensorGroup:
    """A mesh of one axis. With `pieces`, a collective is only started, and runs beside compute."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.size, self.name = mesh, mesh.size, mesh.group((0,)).group_name
        self._link = mesh.link((0,))
        self._channels = [
            Channel(mesh, (0,), _cause(pieces), (), Lane.ACTIVATIONS if pieces else None, False)
            for pieces in range(_MOST_PIECES + 1)
        ]

    def pieces_for(self, nbytes: int) -> int:
        """Into how many pieces to cut a product whose result, of this size, must be summed.

        With p pieces, a p-th of the transfer stays exposed, and each piece pays the latency of its
        collective and about as much for its launch. The sum of these is least at this root.
        """
        volume, latency = 2 * nbytes * (self.size - 1) / self.size, self._link.seconds(1)
        transfer = self._link.seconds(volume) - latency
        return max(1, min(int(math.sqrt(max(transfer, 0) / (2 * latency))), _MOST_PIECES))

    def all_reduce(self, terms: Tensor, pieces: int = 0) -> Arrival:
        """It may overwrite `terms`."""
        if torch.compiler.is_compiling():
            return dynamo.start_collective("all_reduce", terms, "sum", self.name)
        return _all_reduce(self._channels[pieces], terms.contiguous())

    def all_gather(self, own: Tensor, pieces: int = 0) -> Arrival:
        """The ranks' tensors along a new first dim."""
        own, shape = own.contiguous(), (self.size, *own.shape)
        if torch.compiler.is_compiling():
            wait = dynamo.start_collective("all_gather_into_tensor", own, self.size, self.name)
            return lambda: wait().view(shape)
        return _exchange(self._channels[pieces].all_gather, own.new_empty(shape), own)

    def reduce_scatter(self, terms: Tensor, pieces: int = 0) -> Arrival:
        """The sum of this rank's entry along the first dim."""
        terms = terms.contiguous()
        if torch.compiler.is_compiling():
            options = "sum", self.size, self.name
            wait = dynamo.start_collective("reduce_scatter_tensor", terms, *options)
            return lambda: wait().squeeze(0)
        own = terms.new_empty(terms.shape[1:])
        return _exchange(self._channels[pieces].reduce_scatter, own, terms)


def _cause(pieces: int) -> str:
    if pieces < 2:
        return "tensor parallel's linear layers" + ", beside other products" * pieces
    return f"tensor parallel's linear layers, in {pieces} pieces that run beside their products"


@dataclass
class _InFlight:
    work: Work
    received: Tensor
    sent: Tensor  # It must outlive the collective.

    def __call__(self) -> Tensor:
        self.work.wait()
        return self.received


def _all_reduce(channel: Channel, terms: Tensor) -> Arrival:
    return _InFlight(channel.all_reduce(terms), terms, terms)


def _exchange(start: Callable[..., Work], received: Tensor, sent: Tensor) -> Arrival:
    return _InFlight(start(received.view(-1), sent.view(-1)), received, sent)


for _function in (_all_reduce, _exchange, _InFlight.__call__):
    dynamo.never_compile_alone(_function)
