"""A matmul that writes its product as the send buffer of a reduce-scatter."""

import math
import os
from functools import lru_cache

import torch
from torch import Tensor

from tshard.kernels import backend
from tshard.kernels.boxes import Box
from tshard.kernels.move import Copy

# Dense 16-bit FLOPs for each byte of memory bandwidth, from the data sheets of the A100 80GB
# (312 T / 2.04 T) and the H100 SXM (989 T / 3.35 T). Other GPUs keep their vendor's GEMM.
FLOPS_PER_BYTE = {(8, 0): 153.0, (9, 0): 295.0}
SHARE_OF_CUBLAS = 0.8  # The kernel's assumed speed. bench/test_kernels.py measures the real one.


def roofline_favours_fusion(m: int, n: int, k: int, flops_per_byte: float) -> bool:
    """Whether packing a 16-bit product takes longer than cuBLAS's lead over the fused kernel.

    Times are counted in bytes of memory traffic.
    """
    cublas = max(2 * m * n * k / flops_per_byte, 2 * (m * k + k * n + m * n))
    pack = 2 * 2 * m * n
    return cublas / SHARE_OF_CUBLAS - cublas < pack


def fusion_pays(m: int, n: int, k: int, dtype: torch.dtype, device: torch.device | str) -> bool:
    """Whether `scattered_matmul` should replace an [m, k] x [k, n] GEMM and a pack.

    TSHARD_KERNELS=triton asks for the kernel wherever it can run.
    """
    choice = os.environ.get("TSHARD_KERNELS")
    if choice:
        return choice == "triton" and dtype in backend.TRITON_DTYPES
    if dtype not in (torch.bfloat16, torch.float16) or torch.device(device).type != "cuda":
        return False
    if torch.version.hip or not backend.has_triton():
        return False
    balance = FLOPS_PER_BYTE.get(torch.cuda.get_device_capability(device))
    return balance is not None and roofline_favours_fusion(m, n, k, balance)


def scattered_matmul(a: Tensor, b: Tensor, bias: Tensor | None, dim: int, parts: int) -> Tensor:
    """`a @ b + bias`, flat: its `parts` chunks along `dim`, each contiguous, one after another."""
    if not (1 <= a.dim() <= 3 and b.dim() == 2 and a.shape[-1] == b.shape[0]):
        raise ValueError(
            "scattered_matmul multiplies [..., K] of up to 3 dims by [K, N], "
            f"not {tuple(a.shape)} by {tuple(b.shape)}"
        )
    if bias is not None and bias.shape != b.shape[1:]:
        raise ValueError(f"the bias needs shape {tuple(b.shape[1:])}, not {tuple(bias.shape)}")
    if not -a.dim() <= dim < a.dim() or parts < 1:
        raise ValueError(f"cannot cut dim {dim} of a {a.dim()}-D product into {parts} parts")
    shape, dim = (*a.shape[:-1], b.shape[1]), dim % a.dim()
    outer, size, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    block = backend.ceil_div(size, parts)
    in_order = outer == 1 or block == size or 0 in shape
    product = torch.nn.functional.linear(a, b.T, bias).contiguous().view(-1)
    backend.note("matmul.matmul", False, [a, b, bias], [product])
    if in_order:
        return product
    out = product.new_empty(product.shape)
    _pack(outer, size * inner, block * inner)([product], [out])
    return out


@lru_cache(256)
def _pack(rows: int, width: int, block: int) -> Copy:
    pieces = [(start, min(block, width - start)) for start in range(0, width, block)]
    return Copy([Box((rows, n), start, (width, 1), rows * start, (n, 1)) for start, n in pieces])
