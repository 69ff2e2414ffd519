"""A matmul that writes its product as the send buffer of a reduce-scatter.

To scatter a [B, S, N] product by position over n ranks, the buffer must lie as [n, B, S/n, N]. A
plain GEMM needs a copy (a pack) for that. This kernel stores each tile there directly.
"""

import math
import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tshard.kernels import backend, tuning
from tshard.kernels.boxes import Box, merge_dims, vector_width
from tshard.kernels.move import Copy


class Tile(NamedTuple):
    """One program's block of the product, the depth of a step, and how the loop is scheduled."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# For 16-bit operands, by architecture. The first is for wherever nothing is timed.
_COMMON = Tile(128, 128, 64, 8, 3)
_FEW_ROWS = Tile(64, 64, 64, 4, 4)
TILES = {
    "sm_80": (_COMMON, Tile(128, 256, 32, 8, 4), Tile(128, 128, 32, 4, 4), _FEW_ROWS),
    "sm_90": (_COMMON, Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 5), _FEW_ROWS),
    "sm_100": (_COMMON, Tile(128, 256, 64, 8, 4), Tile(256, 128, 64, 8, 4), _FEW_ROWS),
    "gfx942": (Tile(128, 128, 64, 8, 2), Tile(64, 64, 64, 4, 2)),
    "other": (_COMMON, _FEW_ROWS),
}
_FLOAT32_TILES = (Tile(64, 64, 16, 8, 3),)
_GEMM = "gemm and pack"


def may_fuse(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `scattered_matmul` might do better than a GEMM and a pack. All ranks agree on it."""
    choice = os.environ.get("TSHARD_KERNELS")
    if choice:
        return choice == "triton" and dtype in backend.TRITON_DTYPES
    return device.type == "cuda" and dtype in (torch.bfloat16, torch.float16)


def tiles_for(itemsize: int) -> tuple[Tile, ...]:
    """The tiles worth timing on the GPU that Triton compiles for."""
    if itemsize > 2:
        return _FLOAT32_TILES
    if backend.interpreting():
        return TILES["other"]
    from triton.runtime import driver

    target = driver.active.get_current_target()
    name = "gfx942" if target.backend == "hip" else f"sm_{target.arch}"
    return TILES.get(name, TILES["other"])


def scattered_matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, dim: int, parts: int, tile: Tile | None = None
) -> Tensor:
    """`a @ b + bias`, flat: its `parts` chunks along `dim`, each contiguous, one after another.

    It takes the quickest of the kernel's tiles and, unless TSHARD_KERNELS=triton, of torch's GEMM
    with a pack. `tile` leaves it no choice.
    """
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
    # With nothing outside the cut dim, or only one chunk, the plain product is already the buffer.
    in_order = outer == 1 or block == size or 0 in shape
    alike = a.dtype == b.dtype and (bias is None or bias.dtype == a.dtype)

    def by_gemm() -> Tensor:
        product = torch.nn.functional.linear(a, b.T, bias).contiguous().view(-1)
        backend.note("matmul.scattered_matmul", False, [a, b, bias], [product])
        if in_order:
            return product
        out = product.new_empty(product.shape)
        _pack(outer, size * inner, block * inner)([product], [out])
        return out

    def by_kernel(tile: Tile) -> Tensor:
        out = a.new_empty(math.prod(shape))
        _launch(a, b, bias, out, dim == a.dim() - 1, size, block, tile)
        backend.note("matmul.scattered_matmul", True, [a, b, bias], [out])
        return out

    if in_order or not (backend.use_triton(a, b, bias) and alike and a.numel()):
        return by_gemm()
    if tile is not None:
        return by_kernel(tile)
    ways: dict[str, Callable[[], Tensor]] = {}
    if not (os.environ.get("TSHARD_KERNELS") or backend.interceptors):
        ways[_GEMM] = by_gemm
    ways |= {str(each): partial(by_kernel, each) for each in tiles_for(a.itemsize)}
    # Row counts within a factor of two share a choice, so that a new length is seldom timed.
    rows = (math.prod(shape[:-1]) - 1).bit_length()
    problem = rows, *b.shape, b.stride(), a.stride(-1), a.dtype, dim - a.dim(), parts, bias is None
    return ways[tuning.fastest(problem, ways, a.device)]()


def _launch(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    columns: bool,
    size: int,
    block: int,
    tile: Tile,
) -> None:
    (k, n), item = b.shape, a.itemsize
    m = out.numel() // n
    rows = merge_dims(list(zip(a.shape[:-1], a.stride(), strict=False)), 1)
    down, across = [(k, b.stride(0))], [(n, b.stride(1))]
    b_n_vector = vector_width(across, down, item)
    programs = backend.ceil_div(m, tile.rows) * backend.ceil_div(n, tile.columns)
    tf32 = item == 4 and a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    backend.launch(
        "matmul.scattered_matmul", programs,
        a, b, None if bias is None else bias.contiguous(), out,
        *map(backend.opaque, zip(*rows, strict=True)), a.stride(-1), *b.stride(),
        m, n, k, size, block, CUTS_COLUMNS=columns,
        A_VECTOR=vector_width([(k, a.stride(-1))], rows, item),
        B_K_VECTOR=0 if b_n_vector else vector_width(down, across, item), B_N_VECTOR=b_n_vector,
        OUT_VECTOR=vector_width([(n, 1)], [(0, block if columns else 0)], item),
        PRECISION="tf32" if tf32 and not torch.version.hip else "ieee",
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@lru_cache(256)
def _pack(rows: int, width: int, block: int) -> Copy:
    """The copy that lays the column blocks of a [rows, width] matrix one after another."""
    pieces = [(start, min(block, width - start)) for start in range(0, width, block)]
    return Copy([Box((rows, n), start, (width, 1), rows * start, (n, 1)) for start, n in pieces])
