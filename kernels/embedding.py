"""Vocabulary parallel embedding: lookups in a table of which a rank holds some rows.

The table's shard is [V/n, D], and `spans` say which rows those are. Indices [...] give [..., D],
with zeros for other ranks' rows, so the ranks' results sum to the whole table's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tshard.kernels import backend
from tshard.kernels.boxes import (
    Span,
    flat_spans,
    global_size,
    local_size,
    merge_dims,
    to_local,
    vector_width,
)


@backend.traceable
def lookup(table: Tensor, indices: Tensor, spans: Sequence[Span]) -> Tensor:
    """The rows at `indices` of the whole table, with zeros for those that other ranks hold.

    On a GPU an index outside the whole table trips a device assert. On CPU the caller checks.
    """
    if table.dim() != 2 or len(table) != local_size(spans):
        raise ValueError(f"a table of shape {tuple(table.shape)} does not hold the rows {spans}")
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"embedding indices must be int32 or int64, not {indices.dtype}")
    tokens, width = indices.numel(), table.shape[1]
    if triton := backend.use_triton(table) and tokens * width * global_size(spans) > 0:
        out = table.new_empty((*indices.shape, width))
        vector = vector_width([(width, table.stride(1))], [(0, table.stride(0))], table.itemsize)
        backend.launch(
            "embedding.lookup", backend.ceil_div(tokens, 8) * backend.ceil_div(width, 512),
            table, indices.contiguous(), out, backend.opaque(flat_spans(spans)), tokens, width,
            *table.stride(), TOKENS=8, COLUMNS=512, VECTOR=vector, num_warps=8,
            debug=True, sanitize_overflow=False,  # Without debug, Triton drops the assert.
        )  # fmt: skip
    else:
        out = _lookup_twin(table, indices, spans)
    _note("embedding.lookup", triton, indices, spans, out, out)
    return out


def _lookup_twin(table: Tensor, indices: Tensor, spans: Sequence[Span]) -> Tensor:
    if not indices.is_cpu:
        # Selecting element 1 of 1 asserts on the device, and the host need not wait for it.
        outside = ((indices < 0) | (indices >= global_size(spans))).any()
        indices.new_zeros(1).index_select(0, outside.long().view(1))
    if table.numel() == 0:
        return table.new_zeros((*indices.shape, table.shape[1]))
    local, held = to_local(indices, spans)
    out = torch.embedding(table, local).contiguous()
    # Multiplying the bytes is several times faster than masked_fill_, and clears NaN too.
    out.view(torch.uint8).mul_(held.unsqueeze(-1).to(torch.uint8))
    return out


def _note(
    name: str, triton: bool, indices: Tensor, spans: Sequence[Span], tokens: Tensor, out: Tensor
) -> None:
    """Only the tokens whose rows are here get read. Count their share for uniform indices."""
    if backend.recordings:
        read = tokens.nbytes * local_size(spans) // max(global_size(spans), 1)
        backend.note_bytes(name, triton, indices.nbytes + read, out.nbytes)


@backend.traceable
def lookup_backward(
    grad: Tensor, indices: Tensor, spans: Sequence[Span], padding_idx: int | None
) -> Tensor:
    """The gradient of this rank's rows, summed in at least fp32 and in a fixed order.

    `padding_idx` is a row of the whole table. None or a negative one means there is none.
    """
    if grad.shape[:-1] != indices.shape:
        raise ValueError(f"a gradient {tuple(grad.shape)} is not of indices {tuple(indices.shape)}")
    rows, width = local_size(spans), grad.shape[-1]
    if rows == 0 or grad.numel() == 0:
        return grad.new_zeros((rows, width))
    local, held = to_local(indices, spans)
    if padding_idx is not None and padding_idx >= 0:
        held &= indices != padding_idx
    local = local.where(held, rows)  # One more row stands for all that get no gradient here.
    if triton := backend.use_triton(grad):
        # Sort the tokens by row, so that one program sums all of a row's, in order and with no
        # atomics.
        keys, order = local.flatten().sort(stable=True)
        bounds = torch.searchsorted(keys, torch.arange(rows + 1, device=keys.device))
        dims = merge_dims(list(zip(indices.shape, grad.stride(), strict=False)), 1)
        sizes, strides = map(backend.opaque, zip(*dims, strict=True))
        out = grad.new_empty((rows, width))
        backend.launch(
            "embedding.lookup_backward", rows * backend.ceil_div(width, 1024),
            grad, order, bounds, out, sizes, strides, width, grad.stride(-1),
            TOKENS=8, COLUMNS=1024,
            VECTOR=vector_width([(width, grad.stride(-1))], dims, grad.itemsize),
        )  # fmt: skip
    else:
        wide = grad.to(backend.compute_dtype(grad.dtype))
        out = torch.ops.aten.embedding_dense_backward(wide, local, rows + 1, rows, False)
        out = out[:rows].to(grad.dtype)
    _note("embedding.lookup_backward", triton, indices, spans, grad, out)
    return out
