"""Embedding on a table of which a rank holds some rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tshard.kernels import backend
from tshard.kernels.boxes import Span, global_size, local_size, to_local


def lookup(table: Tensor, indices: Tensor, spans: Sequence[Span]) -> Tensor:
    """The rows at `indices` of the whole table, with zeros for those that other ranks hold.

    On a GPU an index outside the whole table trips a device assert. On CPU the caller checks.
    """
    if table.dim() != 2 or len(table) != local_size(spans):
        raise ValueError(f"a table of shape {tuple(table.shape)} does not hold the rows {spans}")
    triton = False
    if not indices.is_cpu:
        # Selecting element 1 of 1 asserts on the device, and the host need not wait for it.
        outside = ((indices < 0) | (indices >= global_size(spans))).any()
        indices.new_zeros(1).index_select(0, outside.long().view(1))
    if len(table) == 0:
        out = table.new_zeros((*indices.shape, table.shape[1]))
    else:
        local, held = to_local(indices, spans)
        out = torch.embedding(table, local).masked_fill_(~held.unsqueeze(-1), 0)
    backend.note("embedding.lookup", triton, [indices, out], [out])
    return out


def lookup_backward(
    grad: Tensor, indices: Tensor, spans: Sequence[Span], padding_idx: int | None
) -> Tensor:
    """The gradient of this rank's rows, summed in at least fp32 and in a fixed order.

    `padding_idx` is a row of the whole table. None or a negative one means there is none.
    """
    rows, width = local_size(spans), grad.shape[-1]
    if rows == 0 or grad.numel() == 0:
        return grad.new_zeros((rows, width))
    local, held = to_local(indices, spans)
    if padding_idx is not None and padding_idx >= 0:
        held &= indices != padding_idx
    local = local.where(held, rows)  # One more row stands for all that get no gradient here.
    triton = False
    wide = grad.to(backend.compute_dtype(grad.dtype))
    out: Tensor = torch.ops.aten.embedding_dense_backward(wide, local, rows + 1, rows, False)
    out = out[:rows].to(grad.dtype)
    backend.note("embedding.lookup_backward", triton, [indices, grad], [out])
    return out
