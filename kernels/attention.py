"""The log-sum-exp merge: attention over two sets of keys, from its result over each.

    lse    = logaddexp(lse_1, lse_2)
    result = exp(lse_1 - lse) * result_1 + exp(lse_2 - lse) * result_2

Results are [..., D], and each lse is [...]. Context parallel merges its chunks of keys this way.
"""

import math

import torch
from torch import Tensor

from tshard.kernels import backend
from tshard.kernels.boxes import merge_dims, vector_width


@backend.traceable
def merge(
    total: Tensor, total_lse: Tensor, part: Tensor, part_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """The result over both sets, and each row's log-sum-exp of its scores, in at least fp32.

    A row that saw no key has a log-sum-exp of minus infinity, and may hold anything.
    """
    if not total.shape == part.shape or not total_lse.shape == part_lse.shape == part.shape[:-1]:
        raise ValueError(f"cannot merge results {tuple(total.shape)} and {tuple(part.shape)}")
    rows, width = total_lse.numel(), total.shape[-1]
    if triton := backend.use_triton(total, part, total_lse, part_lse) and total.numel() > 0:
        out = total.new_empty(total.shape, dtype=torch.float32)
        lse = out.new_empty(total_lse.shape)
        dims = merge_dims(
            list(zip(total.shape[:-1], total.stride(), part.stride(), strict=False)), 2
        )
        sizes, *strides = map(backend.opaque, zip(*dims, strict=True))
        across = total.stride(-1), part.stride(-1)
        vector = vector_width([(width, *across)], dims, min(total.itemsize, part.itemsize))
        backend.launch(
            "attention.merge", backend.ceil_div(rows, 16), total, total_lse.contiguous(), part,
            part_lse.contiguous(), out, lse, sizes, *strides, rows, width, *across,
            ROWS=16, COLUMNS=128, VECTOR=vector,
        )  # fmt: skip
    else:
        out, lse = _merge_twin(total, total_lse, part, part_lse)
    backend.note("attention.merge", triton, [total, total_lse, part, part_lse], [out, lse])
    return out, lse


def _merge_twin(
    total: Tensor, total_lse: Tensor, part: Tensor, part_lse: Tensor
) -> tuple[Tensor, Tensor]:
    lse = torch.logaddexp(total_lse, part_lse)

    def weighed(result: Tensor, own: Tensor) -> Tensor:
        share = (own - lse).exp().unsqueeze(-1)
        return (result * share).masked_fill_((own == -math.inf).unsqueeze(-1), 0)

    return weighed(total, total_lse).add_(weighed(part, part_lse)).contiguous(), lse.contiguous()
