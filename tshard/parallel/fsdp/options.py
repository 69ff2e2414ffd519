"""What `shard_module` was asked for. Nothing here names a mesh, so that a model can be pickled."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from tshard.comm.mesh import Axes


@dataclass(frozen=True)
class Options:
    """What holds for the whole model."""

    gathered_axes: Axes  # Those of `fully_shard` and of `local_batch`.
    local_axes: Axes
    shows_plain: bool  # Modules get plain tensors for the weights that no other axis shards.
    casts: bool  # Some unit has a `param_dtype`.
    offload: bool  # Some unit is offloaded.
    syncs_buffers: bool

    @property
    def needs_scheduler(self) -> bool:
        return bool(self.gathered_axes or self.casts or self.offload)

    @property
    def scheduler_is_optional(self) -> bool:
        """With a joined batch the engine would gather each weight by itself, and be right too."""
        return not (self.local_axes or self.casts or self.offload)


@dataclass(eq=False)
class Unit:
    """The options of one call. They hold below its module, down to the module of another call."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    reshard_after_forward: bool = True
    offload: bool = False
    casts_at_weights: bool = True  # See casting.py. FSDP2's programs cast at the door instead.

    # The methods of `FSDPModule` set these.
    reshard_after_backward: bool = True
    syncs_gradients: bool = True
    divide_factor: float | None = None  # Of the gradients' sum. By default, the number of ranks.
    forward_prefetch: list[nn.Module] = field(default_factory=list)
    backward_prefetch: list[nn.Module] = field(default_factory=list)


def units_by_module(model: nn.Module, units: dict[nn.Module, Unit]) -> dict[nn.Module, Unit]:
    """For each module, the unit of the nearest call at or above it. The model must have one."""
    found = {}
    for module in model.modules():  # Outer ones come first, so that inner ones overwrite them.
        if module in units:
            found.update(dict.fromkeys(module.modules(), units[module]))
    return found
