import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.support import FLOATS, assert_close, chunk_spans, grouped_spans, strided
from tshard.kernels import embedding
from tshard.kernels.boxes import global_indices, global_size

# The ranks' rows, the table's width, the shape of the indices, and how tensors lie in memory.
CASES = [
    (chunk_spans(5, 4), 16, (3, 7), torch.clone),
    (grouped_spans(3, 4, 3), 5, (2, 3, 4), strided),
    (chunk_spans(4, 2), 1100, (6,), torch.clone),
    (chunk_spans(3, 2), 3, (), torch.clone),
    (chunk_spans(3, 2), 1, (2, 2), strided),
]


def check(device, dtype, layout, width, shape, lay, padding):
    size = global_size(layout[0])
    table = torch.randn(size, width).to(device, dtype)
    table[0, 0] = math.nan  # A mask that multiplied would spread this.
    indices = torch.randint(size, shape, device=device)
    indices = lay(indices.int() if lay is strided else indices)
    grad = torch.randn(*shape, width).to(device, dtype)
    whole = table.double().clone().requires_grad_()
    F.embedding(indices, whole, padding).backward(grad.double())
    for spans in layout:
        held = global_indices(spans, device)
        out = embedding.lookup(lay(table[held]), indices, spans)
        expected = F.embedding(indices, table).where(torch.isin(indices, held)[..., None], 0)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
        table_grad = embedding.lookup_backward(lay(grad), indices, spans, padding)
        assert out.is_contiguous() and table_grad.is_contiguous() and table_grad.dtype == dtype
        assert_close(table_grad, whole.grad[held])


@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("case", range(len(CASES)))
def test_forward_and_backward(device, case, padding):
    check(device, FLOATS[(case + bool(padding)) % 3], *CASES[case], padding)


@pytest.mark.reads_values
def test_gradients_add_up_in_fp32(device):
    grad = torch.ones(600, 8, dtype=torch.bfloat16, device=device)  # In bf16, 256 + 1 is 256.
    indices = torch.ones(600, dtype=torch.int64, device=device)
    out = embedding.lookup_backward(grad, indices, chunk_spans(2, 1)[0], -1)
    assert out.tolist() == [[0] * 8, [600] * 8]


def test_twin_keeps_float64_and_takes_no_indices(device):
    check(device, torch.float64, *CASES[1], 2)
    check(device, torch.float32, chunk_spans(3, 2), 4, (0, 2), torch.clone, None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="test_compile.py finds the assert")
@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.reads_values
def test_an_index_outside_the_table_asserts_on_a_gpu(kernels, monkeypatch):
    monkeypatch.setenv("TSHARD_KERNELS", kernels)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    code = (  # A device assert ruins its process.
        "import torch; from tshard.kernels import boxes, embedding; "
        "embedding.lookup(torch.ones(2, 8).cuda(), torch.tensor([4]).cuda(), "
        "[boxes.Span(4, 0, 2)]).cpu()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0 and "device-side assert" in result.stderr
