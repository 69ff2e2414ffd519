"""A matmul that writes its product as the send buffer of a reduce-scatter."""

import math
import os
from functools import lru_cache

import torch
from torch import Tensor

from tshard.kernels import backend
from tshard.kernels.boxes import Box, merge_dims, vector_width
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
    if n % 8 or k % 8 or torch.version.hip or not backend.has_triton():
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
    alike = a.dtype == b.dtype and (bias is None or bias.dtype == a.dtype)
    if backend.use_triton(a, b, bias) and alike and not in_order and a.numel() > 0:
        out = a.new_empty(math.prod(shape))
        _launch(a, b, bias, out, dim == a.dim() - 1, size, block)
        backend.note("matmul.scattered_matmul", True, [a, b, bias], [out])
        return out
    product = torch.nn.functional.linear(a, b.T, bias).contiguous().view(-1)
    backend.note("matmul.scattered_matmul", False, [a, b, bias], [product])
    if in_order:
        return product
    out = product.new_empty(product.shape)
    _pack(outer, size * inner, block * inner)([product], [out])
    return out


def _launch(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, columns: bool, size: int, block: int
) -> None:
    (k, n), item = b.shape, a.itemsize
    m = out.numel() // n
    rows = merge_dims(list(zip(a.shape[:-1], a.stride(), strict=False)), 1)
    down, across = [(k, b.stride(0))], [(n, b.stride(1))]
    b_n_vector = vector_width(across, down, item)
    side, depth = (128, 64) if item == 2 else (64, 16)
    tf32 = item == 4 and a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    backend.launch(
        "matmul.scattered_matmul", backend.ceil_div(m, side) * backend.ceil_div(n, side),
        a, b, None if bias is None else bias.contiguous(), out,
        *map(backend.opaque, zip(*rows, strict=True)), a.stride(-1), *b.stride(),
        m, n, k, size, block, CUTS_COLUMNS=columns,
        A_VECTOR=vector_width([(k, a.stride(-1))], rows, item),
        B_K_VECTOR=0 if b_n_vector else vector_width(down, across, item), B_N_VECTOR=b_n_vector,
        OUT_VECTOR=vector_width([(n, 1)], [(0, block if columns else 0)], item),
        PRECISION="tf32" if tf32 and not torch.version.hip else "ieee",
        SIDE=side, DEPTH=depth, num_warps=8,
    )  # fmt: skip


@lru_cache(256)
def _pack(rows: int, width: int, block: int) -> Copy:
    pieces = [(start, min(block, width - start)) for start in range(0, width, block)]
    return Copy([Box((rows, n), start, (width, 1), rows * start, (n, 1)) for start, n in pieces])
