"""Laying a transformers `StaticCache` out like the keys and values that go into it.

It allocates plain tensors, which count as replicated, so each write to them would gather.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tshard._torch import dynamo
from tshard.comm.mesh import mesh_in
from tshard.core.creation import distribute_tensor
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.hooks import as_pin
from tshard.propagation.placements import REPLICATE

_SEEN = "_tshard_seen"


def shard_static_caches(model: nn.Module) -> None:
    """Have each transformers model in `model` look at the caches that it is given."""
    modeling = sys.modules.get("transformers.modeling_utils")
    for module in model.modules() if modeling else ():
        if modeling and isinstance(module, modeling.PreTrainedModel) and _SEEN not in vars(module):
            vars(module)[_SEEN] = True
            module.register_forward_pre_hook(as_pin(partial(_meet_caches)), with_kwargs=True)


def _meet_caches(module: nn.Module, args: object, kwargs: dict[str, object]) -> None:
    if torch.compiler.is_compiling():
        return
    from transformers.cache_utils import Cache, StaticLayer

    for cache in kwargs.values():  # The keyword differs between models and versions.
        if isinstance(cache, Cache) and _SEEN not in vars(cache):
            vars(cache)[_SEEN] = True
            for part in (cache, *vars(cache).values()):  # An encoder-decoder's has two parts.
                for layer in getattr(part, "layers", ()):
                    if isinstance(layer, StaticLayer):
                        vars(layer)["update"] = partial(_first_update, layer)


def _first_update(
    layer: Any, keys: Tensor, values: Tensor, *args: object, **kwargs: object
) -> object:
    if torch.compiler.is_compiling():
        return type(layer).update(layer, keys, values, *args, **kwargs)
    del layer.update
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = _like(layer.keys, keys), _like(layer.values, values)
    return layer.update(keys, values, *args, **kwargs)


def _like(store: Tensor, states: Tensor) -> Tensor:
    """By sample and by head. Any rank may have to write at any position."""
    if isinstance(store, ShardedTensor) or not isinstance(states, ShardedTensor):
        return store
    spec = spec_of(states)
    layout = [p if p.is_shard(0) or p.is_shard(1) else REPLICATE for p in spec.placements]
    sharded = distribute_tensor(store, mesh_in(spec).device_mesh, layout, src_data_rank=None)
    dynamo.mark_static_address(sharded)
    return sharded
