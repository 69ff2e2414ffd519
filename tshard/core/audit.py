"""Noting the plain tensors that meet sharded ones, during one step in many.

A plain tensor counts as replicated. A model's inputs can be checked as they go in, but its targets
first meet a sharded tensor in the loss, outside the model. See parallel/input_check.py.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tshard import events
from tshard._torch import autograd
from tshard.comm.comparisons import summary_of
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.tensor import ShardedTensor
from tshard.propagation.call import leaves
from tshard.propagation.schemas import Op, schema_of

SLOTS = 64  # All ranks must send equally many numbers, so lines are hashed into these.


class Audit:
    """For each slot, the lines of the program that fell into it, and a summary of their tensors."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._inner = mesh, mesh.inner()
        self.lines: dict[int, list[str]] = {}
        self.summaries: dict[int, Tensor] = {}

    def note(self, line: str, tensors: Sequence[Tensor]) -> None:
        """Only a line's first visit counts, so that the cost does not grow with a model's depth."""
        slot = zlib.crc32(line.encode()) % SLOTS
        if line in self.lines.setdefault(slot, []):
            return
        self.lines[slot].append(line)
        for tensor in tensors:
            summary = summary_of(tensor, self._mesh.device)
            self.summaries[slot] = (
                self.summaries[slot] + summary if slot in self.summaries else summary
            )

    def note_inputs(self, block: object, arguments: object) -> None:
        """A block on plain shards hides its ops, so all that goes into it counts."""
        plain = [tensor for tensor in leaves(arguments, Tensor) if is_comparable(tensor)]
        self.note(f"the plain inputs of {type(block).__name__}", plain)

    def note_op(self, op: Op, args: Sequence[object], kwargs: Mapping[str, object] | None) -> None:
        """Only an op that autograd records can train replicas apart. Logging may well differ."""
        if autograd.backward_pass_id() >= 0:
            state.current = None
            return
        if schema_of(op).written or autograd.is_transforming():  # A target may hold nothing yet.
            return
        tensors = [*leaves((args, kwargs), Tensor)]
        plain = [tensor for tensor in tensors if is_comparable(tensor)]
        sharded = next(leaves(tensors, ShardedTensor))
        is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if plain and is_recorded and mesh_in(sharded._value.spec) is self._inner:
            frame, _ = events.user_frame()
            line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            # With the op, since one line often holds both the model's call and its loss.
            self.note(f"the plain tensors at {line} ({schema_of(op).name})", plain)


def is_comparable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


class _State:
    current: Audit | None = None


state = _State()
