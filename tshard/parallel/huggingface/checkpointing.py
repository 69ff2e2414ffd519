"""transformers' layers start their activation checkpoint inside their own `forward`.

A block's weights are plain only while it runs, so what is recomputed must include making them so.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from tshard._torch import dynamo

_CHECKPOINT = "_gradient_checkpointing_func"


def checkpoints_itself(layer: nn.Module) -> bool:
    """Older releases do so in `__call__`, which is outside already."""
    own = vars(layer)
    is_on = own.get("gradient_checkpointing") and layer.training and _CHECKPOINT in own
    return bool(is_on) and type(layer).__call__ is nn.Module.__call__


def run_checkpointed(
    layer: nn.Module, usual: Callable[..., Any], run: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `usual`, whose checkpoint then runs the layer as `run(forward, args, kwargs)`."""
    own, checkpoint = vars(layer), vars(layer)[_CHECKPOINT]

    def with_run(function: Any, *given: Any, **options: Any) -> Any:
        own[_CHECKPOINT] = checkpoint
        if not isinstance(function, partial) or function.args != (layer,):
            return checkpoint(function, *given, **options)
        forward = partial(function.func, layer)
        return checkpoint(lambda *each: run(forward, each, function.keywords), *given, **options)

    own[_CHECKPOINT] = with_run
    try:
        return usual(*args, **kwargs)
    finally:
        own[_CHECKPOINT] = checkpoint


dynamo.never_compile_alone(checkpoints_itself)
dynamo.never_compile_alone(run_checkpointed)
