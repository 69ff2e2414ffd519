"""transformers keeps the ranks in step for a model that it takes for FSDP's.

It then runs the layers that layer drop skips and discards their results, and a rank that has ended
its text goes on running the model for the others.
"""

from __future__ import annotations

from torch import nn

from tshard.parallel.hooks import ModelHooks


def keep_in_step(hooks: ModelHooks, module: nn.Module) -> None:
    """For a module outside the blocks. Dynamo reads the marks too, and then guards less."""
    if any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__):
        hooks.set(module, "_is_fsdp_managed_module", True)
        hooks.set(module, "_fsdp_use_orig_params", True)  # Else Dynamo refuses the module.
