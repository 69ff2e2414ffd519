"""Laying a transformers `StaticCache` out like the keys and values that go into it.

It allocates plain tensors, which count as replicated, so each write to them would gather.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tshard._torch import dynamo
from tshard.comm.mesh import mesh_in
from tshard.core.creation import distribute_tensor
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.hooks import ModelHooks
from tshard.propagation.placements import REPLICATE

_met_layers = WeakIdKeyDictionary()  # The first layer of each cache that has been seen.


def shard_static_caches(hooks: ModelHooks, model: nn.Module) -> None:
    """Have each transformers model in `model` look at the caches that it is given."""
    modeling = sys.modules.get("transformers.modeling_utils")
    for module in model.modules() if modeling else ():
        if modeling and isinstance(module, modeling.PreTrainedModel):
            hooks.before(module, _meet_caches)


def _meet_caches(module: nn.Module, args: object, kwargs: dict[str, object]) -> None:
    if torch.compiler.is_compiling():
        return
    from transformers.cache_utils import Cache, StaticLayer

    for cache in kwargs.values():  # The keyword differs between models and versions.
        if isinstance(cache, Cache):
            for part in (cache, *vars(cache).values()):  # An encoder-decoder's has two parts.
                layers = getattr(part, "layers", ())
                if layers and layers[0] not in _met_layers:
                    _met_layers[layers[0]] = None
                    for layer in (each for each in layers if isinstance(each, StaticLayer)):
                        vars(layer)["update"] = partial(
                            _first_update, layer, vars(layer).get("update")
                        )


def _first_update(
    layer: Any, own_update: Any, keys: Tensor, values: Tensor, *args: object, **kwargs: object
) -> object:
    if torch.compiler.is_compiling():
        return (own_update or partial(type(layer).update, layer))(keys, values, *args, **kwargs)
    del layer.update
    if own_update is not None:  # Another library's.
        layer.update = own_update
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
