"""DDP for embeddings with `sparse=True`, whose optimizers want only the rows that were looked up.

At the end of backward the ranks all-gather their rows' indices, [R], and values, [R, D]. The
gradient is a plain sparse tensor, the same on all ranks.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tshard._torch import autograd, subclass
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh
from tshard.core.tensor import ShardedTensor, spec_of


class SparseGradients:
    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._mesh = mesh
        holders: dict[Tensor, list[nn.Module]] = {}
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                holders.setdefault(parameter, []).append(module)
        # This rank's gradients since the last sum. A table that is tied to a head has dense ones.
        self.terms: dict[Tensor, list[Tensor]] = {
            parameter: []
            for parameter, modules in holders.items()
            if isinstance(parameter, ShardedTensor)
            and spec_of(parameter).is_replicated
            and all(map(_is_sparse, modules))
        }

    def take(
        self, parameters: Sequence[ShardedTensor], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Returns the other gradients, with None in the places of those that it has taken."""
        others = list(gradients)
        for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            if gradient is None or parameter not in self.terms:
                continue
            if autograd.will_accumulate(parameter):  # Else `autograd.grad` returns a dense one.
                rows = gradient if gradient.is_sparse else gradient.to_sparse(1)
                self.terms[parameter].append(rows.to(parameter.dtype))
                others[index] = None
        return others

    def reduce(self) -> None:
        channel = Channel(self._mesh, self._mesh.local_axes, "summing sparse gradients")
        for parameter, terms in self.terms.items():
            if not parameter.requires_grad:
                continue
            mean = _mean(channel, parameter, terms)
            terms.clear()
            if mean is not None:
                earlier = parameter.grad
                subclass.set_gradient(parameter, mean if earlier is None else earlier + mean)


def _is_sparse(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse


def _mean(channel: Channel, table: Tensor, terms: list[Tensor]) -> Tensor | None:
    """None if no rank has a row. The number of each one's rows costs a host sync."""
    device = table.device
    rows = torch.empty(0, dtype=torch.int64, device=device)
    values = torch.empty(0, *table.shape[1:], dtype=table.dtype, device=device)
    if terms:
        own = sum(terms[1:], terms[0]).coalesce()
        rows, values = own.indices()[0], own.values()
    counts = channel.stack(torch.tensor(len(rows), device=device)).tolist()
    if not any(counts):
        return None

    def everyones(part: Tensor) -> Tensor:
        padding = part.new_zeros(max(counts) - len(part), *part.shape[1:])
        stacked = channel.stack(torch.cat([part, padding]))
        return torch.cat([each[:count] for each, count in zip(stacked, counts, strict=True)])

    indices, values = everyones(rows)[None], everyones(values) / channel.ranks
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False).coalesce()
