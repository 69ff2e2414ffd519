import pytest
import torch

from tests.kernels.support import FLOATS, assert_close, strided
from tshard.kernels import backend, matmul


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


# The shape of a, N, the dim, the parts, and how a and b lie in memory.
CASES = [
    ((2, 12, 32), 16, 1, 4, torch.clone, transposed),
    ((3, 5, 7), 9, 1, 4, strided, strided),
    ((2, 70, 72), 264, -2, 3, torch.clone, torch.clone),
    ((2, 3, 8), 48, 2, 3, transposed, transposed),
    ((5, 9), 10, -1, 7, strided, torch.clone),
    ((1100, 8), 144, 1, 2, torch.clone, transposed),
]


def check(device, dtype, has_bias, shape, n, dim, parts, lay_a, lay_b, tile=None):
    a, b, bias = (torch.randn(s).to(device, dtype) for s in (shape, (shape[-1], n), (n,)))
    out = matmul.scattered_matmul(
        lay_a(a), lay_b(b), strided(bias) if has_bias else None, dim, parts, tile
    )
    product = a.double() @ b.double() + has_bias * bias.double()
    expected = torch.cat([piece.flatten() for piece in product.chunk(parts, dim)])
    assert out.dtype == dtype and out.is_contiguous()
    if backend.use_triton(a) or dtype.itemsize > 2:
        assert_close(out, expected)
    else:  # Torch may round the product before it adds the bias.
        atol = torch.finfo(dtype).eps * expected.abs().max().item()
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("case", range(len(CASES)))
def test_pieces_lie_in_destination_order(device, case, has_bias):
    check(device, FLOATS[(case + has_bias) % 3], has_bias, *CASES[case])


def test_twin_serves_float64_and_products_already_in_order(device):
    check(device, torch.float64, True, *CASES[1])
    for shape, n, dim in [((4, 3, 2), 5, 0), ((3,), 5, 0), ((2, 0, 3), 4, 1), ((2, 3, 0), 4, 1)]:
        check(device, torch.float32, True, shape, n, dim, 3, torch.clone, torch.clone)


def test_every_tile_gives_the_product(device):
    every = {tile for tiles in matmul.TILES.values() for tile in tiles}
    for tile in matmul.tiles_for(2) if device.type == "cuda" else every:
        check(device, torch.bfloat16, True, *CASES[2], tile)


def test_ranks_decide_on_fusing_from_what_they_share(monkeypatch):
    for choice, dtype, device, expected in [
        ("", torch.bfloat16, "cpu", False),
        ("", torch.bfloat16, "cuda", True),
        ("", torch.float32, "cuda", False),
        ("torch", torch.bfloat16, "cuda", False),
        ("triton", torch.float32, "cpu", True),
        ("triton", torch.float64, "cpu", False),
    ]:
        monkeypatch.setenv("TSHARD_KERNELS", choice)
        assert matmul.may_fuse(dtype, torch.device(device)) == expected


def test_bad_operands_are_refused():
    a, b = torch.zeros(2, 3), torch.zeros(3, 4)
    for args, message in [
        ((a, a, None, 0, 2), "multiplies"),
        ((a, b, a, 0, 2), "bias"),
        ((a, b, None, 2, 2), "cannot cut"),
        ((a, b, None, 0, 0), "cannot cut"),
    ]:
        with pytest.raises(ValueError, match=message):
            matmul.scattered_matmul(*args)
