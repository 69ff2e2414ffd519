"""A pipeline sends plain tensors, so a stage's sharded results are made whole."""

from __future__ import annotations

from functools import partial

from torch import nn

from tshard._torch import pipelining, state_dicts
from tshard.core.tensor import ShardedTensor
from tshard.parallel.hooks import as_pin
from tshard.propagation.call import map_leaves


def _whole_results(module: nn.Module, args: object, results: object) -> object:
    return map_leaves(lambda tensor: tensor.full_tensor().contiguous(), results, ShardedTensor)


def meet_pipeline(model: nn.Module) -> bool:
    """Call before a model's first run. Says whether a pipeline runs it only to learn its shapes."""
    stage, hooks = pipelining.calling_stage(model), state_dicts.forward_hooks(model)[1].values()
    is_known = any(getattr(hook, "func", None) is _whole_results for hook in hooks)
    if stage and stage.sends_results and not is_known:
        model.register_forward_hook(as_pin(partial(_whole_results)))
    return bool(stage and stage.is_probing)
