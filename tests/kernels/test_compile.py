"""The launches that the library makes, compiled for GPUs that need not be present."""

import re
from functools import partial

import pytest
import torch

from bench.compile_targets import TARGETS, compile_for
from tests.kernels.support import strided
from tshard.kernels import backend, embedding, matmul, norms, philox, softmax
from tshard.kernels.boxes import Box, Span
from tshard.kernels.move import KINDS, Copy, Reduce
from tshard.kernels.selfcheck import samples

LONE_HALF = re.compile(r"\b(ld|st)\.global\.b16")

pytestmark = [
    pytest.mark.skipif(not backend.has_triton(), reason="Triton has no wheel for this platform"),
    pytest.mark.skipif(backend.interpreting(), reason="an interpreting process cannot compile"),
]


@pytest.fixture(autouse=True)
def default_kernels(monkeypatch):
    monkeypatch.delenv("TSHARD_KERNELS", raising=False)


def compiled(target, call):
    with compile_for(target) as binaries:
        call()
    assert len(binaries) == 1
    return binaries[0]


def build(target, dtype, tokens, width):
    calls = samples("cpu", dtype, tokens, width)
    return {name: compiled(target, call) for name, call in calls.items()}


EACH_TARGET = [t if t == "sm_90" else pytest.param(t, marks=pytest.mark.slow) for t in TARGETS]


@pytest.mark.parametrize("target", EACH_TARGET)
def test_every_kernel_compiles_without_spills(target):
    for name, binary in build(target, torch.bfloat16, 16, 512).items():
        used = binary.resources()
        assert used.spilled_bytes == 0, name
        assert used.shared_bytes <= (64 if target == "gfx942" else 99) * 1024, name


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 512), (torch.float32, 4104), (torch.float16, 48)], ids=str
)
def test_aligned_shapes_move_128_bits_on_sm_90(dtype, width):
    for name, binary in build("sm_90", dtype, 16, width).items():
        used = binary.resources()
        assert used.spilled_bytes == 0, name
        assert used.load_bits == (0 if "fill" in name else 128), name
        if not name.endswith(("stats", "moments")):  # Those write one number for each row.
            assert used.store_bits == 128, name
        # A move also has a branch for odd boxes, and a short weight has too few for all threads.
        if not name.startswith("move") and (width > 128 or not name.startswith("norms")):
            assert not LONE_HALF.search(binary.assembly), name
        if "matmul" in name and dtype.itemsize == 2:
            assert "wgmma" in binary.assembly


def test_a_new_size_needs_no_new_binary():
    first = build("sm_90", torch.bfloat16, 16, 512)
    for tokens, width in [(4, 144), (1000, 2048), (36, 1008)]:
        for name, binary in build("sm_90", torch.bfloat16, tokens, width).items():
            if "fill" not in name or tokens < 1000:  # A large fill draws in another way.
                assert binary.key == first[name].key, (name, tokens, width)


def test_a_bad_embedding_index_asserts():
    assert "__assertfail" in build("sm_90", torch.bfloat16, 16, 512)["embedding.lookup"].assembly


def test_philox_uses_all_four_words_where_the_layout_allows():
    def multiplications(width, draw):
        """By one of Philox's constants, for each element that a thread draws."""
        x, spans = (
            torch.empty(8192, width // 8),
            [[Span(8192, 0, 8192)], [Span(width, 0, width // 8)]],
        )
        binary = compiled("sm_90", lambda: draw(x, spans, (width, 1), philox.Stream(1, 0, 270336)))
        assert binary.resources().spilled_bytes == 0
        return binary.assembly.count("-845247145") / binary.assembly.count("st.global.v4")

    def fill(x, spans, strides, stream):
        philox.fill(x, spans, strides, "uniform", 0, 1, stream)

    def dropout(x, spans, strides, stream):
        philox.dropout(x, spans, strides, 0.5, stream)

    one_word = multiplications(4000, fill)  # These rows do not divide the threads.
    assert 0 < 3.5 * max(multiplications(4096, fill), multiplications(4096, dropout)) < one_word


@pytest.mark.parametrize("target", EACH_TARGET)
def test_every_tile_fits_its_architecture(target):
    a = torch.zeros(2, 64, 512, dtype=torch.bfloat16)
    shared_kib = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx942": 64}[target]
    most_spilled = 0 if torch.__version__ >= "2.13" else 64  # Triton 3.6 spills the widest tile.
    for tile in matmul.TILES[target]:
        binary = compiled(target, partial(matmul.scattered_matmul, a, a[0].T, None, 1, 2, tile))
        used = binary.resources()
        assert used.spilled_bytes <= most_spilled and used.shared_bytes <= shared_kib * 1024, tile


def test_other_aligned_layouts_move_128_bits_on_sm_90():
    x = torch.zeros(4, 16, 512, dtype=torch.bfloat16)
    stats = torch.zeros(2, 2, 4, 1, 512)
    wide, weight = torch.zeros(x.shape), x[0, 0]
    for call in [
        lambda: softmax.finish(x, 1, stats, False, torch.float32),
        lambda: norms.moments(x, (0, 2)),
        lambda: norms.normalize(x[:, :8], 1, torch.zeros(2, 3, 4, 8, 1), weight, None, 1e-5),
        lambda: Copy([Box((64, 256), 0, (512, 1), 0, (256, 1))])([wide], [x]),
        lambda: matmul.scattered_matmul(x, x.view(512, 64), None, 2, 4),
    ]:
        binary = compiled("sm_90", call)
        used = binary.resources()
        assert (used.load_bits, used.spilled_bytes) == (128, 0), binary.name
        assert used.store_bits == 128 or binary.name == "moments", binary.name
        assert binary.name == "move" or not LONE_HALF.search(binary.assembly), binary.name


@pytest.mark.slow
def test_the_other_branches_compile():
    """Strided operands, absent ones, and each option that the samples leave at one value."""
    x = strided(torch.zeros(3, 5, 7, dtype=torch.float16))
    rows, target_ids = torch.zeros(3, 5, 1), torch.zeros(5, dtype=torch.int32)
    spans = [Span(7, 0, 7), Span(2, 1, 1)]
    layout, stream = [[Span(3, 0, 3)], [Span(9, 2, 5)], spans], philox.Stream(1, 0, 256)
    flat = torch.zeros(64)
    boxes = [Box((4,), 0, (1,), 0, (1,), i, i, (0, 8, 16)) for i in range(2)]
    with compile_for("sm_90") as binaries:
        softmax.finish(x, 2, torch.zeros(1, 2, 3, 5, 1), False, x.dtype)
        softmax.backward_stats(x, x, 2, True)
        softmax.backward(x, x, 2, rows, False, x.dtype)
        softmax.cross_entropy_backward(x[0], 1, target_ids, rows[0], spans, x.dtype, rows[0])
        norms.moments(x, 2, centred=False)
        norms.normalize(x, 1, torch.zeros(1, 3, 3, 5, 1), None, None, 1e-5)
        norms.backward_stats(x, x, 1, None, rows, None)
        norms.backward(x, x, 1, None, rows, None, torch.zeros(2, 3, 5, 1), 14, (True, False, False))
        norms.backward(x, x, 1, rows, rows, None, None, 14, (False, True, False))
        embedding.lookup(x[0].T, target_ids, spans)
        embedding.lookup_backward(x, torch.zeros(3, 5, dtype=torch.int64), spans, 1)
        philox.fill(x, layout, (126, 14, 1), "bernoulli", 0.5, 0, stream)
        philox.dropout(x, layout, (126, 14, 1), 0.5, stream)
        matmul.scattered_matmul(x, x[0].T, x[0, :, 0], 2, 2)
        in_graph = stream._replace(on_device=(target_ids[:1].long(),) * 2)
        philox.dropout(x.new_empty(4001), [[Span(9001, 7, 4001)]], (1,), 0.5, in_graph)
        philox.fill(x, layout, (2**31, 14, 1), "normal", 0.5, 0, stream)
        for kind in KINDS:
            Reduce(boxes, kind)([flat, flat], [flat, flat])
    assert len(binaries) == 16 + len(KINDS)
