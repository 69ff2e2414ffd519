"""A transformers `DynamicCache` under a block that runs on plain shards.

The block adds and reads only its own heads. Between calls the cache holds sharded tensors, just as
the engine leaves it, so the user and the engine see whole keys and values.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tshard._torch import dynamo
from tshard.comm.mesh import Mesh
from tshard.core.redistribution import on_mesh, redistribute
from tshard.core.tensor import ShardedTensor
from tshard.parallel.tensor.boundary import shard_of_whole, whole_of_shard
from tshard.propagation.placements import Shard
from tshard.propagation.spec import Spec

_BY_HEAD = (Shard(1),)


def is_dynamic(cache: Any) -> bool:
    """Whether it is one whose layers only ever replace their tensors, so a shallow copy is safe."""
    caches: Any = sys.modules.get("transformers.cache_utils")
    if caches is None or type(cache) is not caches.DynamicCache or cache.offloading:
        return False
    kinds = {*map(type, cache.layers)}
    return kinds <= {caches.DynamicLayer, caches.DynamicSlidingWindowLayer}


def copy_of(cache: Any) -> object:
    twin = copy.copy(cache)
    twin.layers = [*map(copy.copy, cache.layers)]
    return twin


def new_contents(cache: Any, original: Any) -> list[Tensor]:
    """What a copy has gained."""
    old = {id(layer.keys) for layer in original.layers}
    changed = [
        layer for layer in cache.layers if id(layer.keys) not in old and layer.keys is not None
    ]
    return [tensor for layer in changed for tensor in (layer.keys, layer.values)]


def update_own_heads(
    cache: Any,
    usual: Callable[..., object],
    mesh: Mesh,
    keys: Tensor,
    values: Tensor,
    layer_idx: int,
    *args: object,
    **kwargs: object,
) -> object:
    """Stands in for `cache.update`."""
    if layer_idx < len(cache.layers) and cache.layers[layer_idx].is_initialized:
        layer = cache.layers[layer_idx]
        layer.keys, layer.values = _own_heads(layer.keys, mesh), _own_heads(layer.values, mesh)
    try:
        return usual(keys, values, layer_idx, *args, **kwargs)
    finally:
        layer = cache.layers[layer_idx]
        layer.keys, layer.values = _all_heads(layer.keys, mesh), _all_heads(layer.values, mesh)


def _own_heads(stored: Tensor, mesh: Mesh) -> Tensor:
    if stored.ndim < 2:  # It is still empty.
        return stored
    if type(stored) is not ShardedTensor or stored._value.spec.placements != _BY_HEAD:
        stored = redistribute(on_mesh(stored, mesh), None, _BY_HEAD)
    return shard_of_whole(stored)


def _all_heads(own: Tensor, mesh: Mesh) -> Tensor:
    return own if own.ndim < 2 else whole_of_shard(own, _spec_of(mesh, own.shape, own.dtype))


@lru_cache(maxsize=256)
def _spec_of(mesh: Mesh, own: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(mesh, (own[0], own[1] * mesh.size, *own[2:]), _BY_HEAD, dtype)


dynamo.keep_from_dynamo(update_own_heads)
