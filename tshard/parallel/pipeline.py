"""A pipeline sends plain tensors, so a stage's sharded results are made whole."""

from __future__ import annotations

from torch import nn

from tshard._torch.subclass import pytree
from tshard.core.tensor import ShardedTensor


def whole_results(module: nn.Module, args: object, results: object) -> object:
    """A hook after forward."""
    return pytree.tree_map_only(ShardedTensor, lambda t: t.full_tensor().contiguous(), results)
