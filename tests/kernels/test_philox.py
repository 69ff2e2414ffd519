import itertools
import math

import pytest
import torch

from tests.kernels.support import FLOATS, chunk_spans, grouped_spans, strided
from tshard.kernels import backend, philox
from tshard.kernels.boxes import Span, global_indices, local_size
from tshard.kernels.philox import Stream

STREAM = Stream(2**64 - 12345, 2**34 - 4, 24)  # The counter carries into its second word.
PARAMETERS = {"uniform": (-1.1, 2.3), "normal": (0.5, 2.0), "bernoulli": (0.3, 0.0)}
LAYOUTS = [
    ((6, 48), (48, 1), [chunk_spans(6, 1), chunk_spans(48, 2)], torch.clone),
    (
        (5, 3, 6),
        (1, 30, 5),
        [chunk_spans(5, 2), chunk_spans(3, 1), grouped_spans(2, 3, 2)],
        strided,
    ),
    ((5, 21), (21, 1), [chunk_spans(5, 4), chunk_spans(21, 1)], torch.clone),
    ((2, 20), (20, 1), [chunk_spans(2, 1), chunk_spans(20, 2)], torch.clone),
    ((), (), [], torch.clone),
    # The stream's 24 threads cover whole rows of these, or they are one run.
    ((50, 8), (8, 1), [chunk_spans(50, 2), chunk_spans(8, 2)], strided),
    ((12, 41), (1, 12), [grouped_spans(2, 6, 2), chunk_spans(41, 2)], torch.clone),
    ((75, 3), (3, 1), [chunk_spans(75, 2), chunk_spans(3, 2)], torch.clone),
    ((26, 16), (16, 1), [chunk_spans(26, 2), chunk_spans(16, 1)], torch.clone),
]


def whole_spans(shape):
    return [(Span(size, 0, size),) for size in shape]


def filled(shape, strides, kind, a, b, stream, dtype=torch.float32, device="cpu"):
    out = torch.empty(shape, dtype=dtype, device=device)
    philox.fill(out, whole_spans(shape), strides, kind, a, b, stream)
    return out


def shard_of(tensor, spans_per_dim):
    for dim, spans in enumerate(spans_per_dim):
        tensor = tensor.index_select(dim, global_indices(spans, tensor.device))
    return tensor


def test_philox_known_answer():
    """The vector of Random123 whose counter and key are digits of pi."""
    counter, subsequence = torch.tensor([0x85A308D3243F6A88 - 2**64, 0x0370734413198A2E])
    words = philox._philox(0x299F31D0A4093822, counter, subsequence)
    assert [int(word) for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.reads_values
def test_values_that_cuda_is_known_to_print(device):
    """torch.rand(4) after seed 0 and torch.randn(4) after seed 42, from public logs."""
    uniform = filled((4,), (1,), "uniform", 0, 1, Stream(0, 0, 256), device=device)
    assert uniform.tolist() == pytest.approx([0.3990, 0.5167, 0.0249, 0.9401], abs=6e-5)
    uniform = filled((4,), (1,), "uniform", 0, 1, Stream(0, 4, 256), device=device)
    assert uniform.tolist() == pytest.approx([0.9722, 0.7910, 0.4690, 0.3300], abs=6e-5)
    normal = filled((4,), (1,), "normal", 0, 1, Stream(42, 0, 256), device=device)
    assert normal.tolist() == pytest.approx([0.1940, 2.1614, -0.1721, 0.8491], abs=6e-5)


@pytest.mark.parametrize("kind", philox.KINDS)
@pytest.mark.parametrize("case", range(len(LAYOUTS)))
def test_fill_is_the_same_for_every_layout(device, case, kind):
    shape, strides, cuts, lay = LAYOUTS[case]
    dtype = FLOATS[(case + philox.KINDS.index(kind)) % 3]
    arguments = (strides, kind, *PARAMETERS[kind], STREAM)
    whole = filled(shape, *arguments, dtype, device)
    with backend.twins():
        twin = filled(shape, *arguments, dtype)
    error = 1e-5 if kind == "normal" else 0  # Sines and logarithms differ in their last bits.
    rounding = torch.finfo(dtype).eps if kind != "bernoulli" else 0
    torch.testing.assert_close(whole.cpu(), twin, rtol=rounding, atol=error + rounding)
    for spans in itertools.product(*cuts):
        out = torch.empty([local_size(s) for s in spans], dtype=dtype, device=device)
        out = strided(out) if lay is strided else out
        philox.fill(out, spans, *arguments)
        assert torch.equal(out, shard_of(whole, spans))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", range(len(LAYOUTS)))
def test_dropout_is_the_same_for_every_layout(device, case, dtype):
    shape, strides, cuts, lay = LAYOUTS[case]
    x = torch.randn(shape).to(device, dtype)
    with backend.twins():
        whole, kept = philox.dropout(x, whole_spans(shape), strides, 0.3, STREAM)
    torch.testing.assert_close(whole, (x.double() * kept / 0.7).to(dtype))
    for spans in itertools.product(*cuts):
        out, mask = philox.dropout(lay(shard_of(x, spans)), spans, strides, 0.3, STREAM)
        assert mask.dtype == torch.bool and out.stride() == mask.stride()
        assert torch.equal(mask, shard_of(kept, spans)) and torch.equal(out, shard_of(whole, spans))


def test_a_seed_on_the_device_gives_the_same_values(device):
    state = torch.tensor([STREAM.seed - 2**64, STREAM.offset - 8], device=device)
    in_graph = Stream(0, 8, STREAM.threads, (state[:1], state[1:]))
    for shape in [(7,), (400,)]:
        first, second = (
            filled(shape, (1,), "uniform", 0, 1, s, device=device) for s in (STREAM, in_graph)
        )
        assert torch.equal(first, second)


@pytest.mark.reads_values
def test_a_shard_far_into_a_huge_tensor(device):
    spans = [(Span(2**20, 2**20 - 3, 3),), (Span(2**20, 2**19, 16),)]
    stream = Stream(7, 8, 270336)
    x = torch.ones(3, 16, device=device)

    def draw():
        out = torch.empty_like(x)
        philox.fill(out, spans, (2**20, 1), "uniform", 0, 1, stream)
        return out, philox.dropout(x, spans, (2**20, 1), 0.5, stream)[1]

    with backend.twins():
        expected = draw()
    torch.testing.assert_close(draw(), expected, rtol=0, atol=0)
    assert len(expected[0].unique()) == 48


@pytest.mark.reads_values
def test_uniform_never_reaches_its_upper_bound(device):
    out = filled((4096,), (1,), "uniform", 0, 1, STREAM, torch.bfloat16, device)
    assert out.min() == 0 and out.max() < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_twin_has_the_right_distributions(dtype):
    n = 100_000
    grid = (torch.arange(n, dtype=dtype) + 0.5) / n
    uniform = filled((n,), (1,), "uniform", 2, 4, STREAM, dtype)
    normal = filled((n,), (1,), "normal", 1, 3, STREAM, dtype)
    for quantiles in (uniform / 2 - 1, torch.special.ndtr((normal - 1) / 3)):
        assert (quantiles.sort().values - grid).abs().max() < 2 / math.sqrt(n)
        assert len(quantiles.unique()) > (0.98 * n if dtype == torch.float32 else n - 1)
    coins = filled((n,), (1,), "bernoulli", 0.3, 0, STREAM, torch.bool)
    _, kept = philox.dropout(uniform, whole_spans((n,)), (1,), 0.7, STREAM)
    assert [coins.sum() / n, kept.sum() / n] == pytest.approx([0.3, 0.3], abs=0.006)


def test_reserve_advances_the_generator():
    generator = torch.Generator().manual_seed(1)
    first, second = (philox.reserve(generator, "cpu", 1000) for _ in range(2))
    assert first != second and first == philox.reserve(generator.manual_seed(1), "cpu", 1000)
    assert [philox.launch_threads(n, 1056) for n in (1, 257, 10**9)] == [256, 512, 270336]
    for dtype, dropout, words in [
        (torch.float32, False, 12),
        (torch.float64, False, 20),
        (torch.float32, True, 12),
        (torch.bfloat16, True, 12),
        (torch.float64, True, 12),
    ]:
        assert philox.words_used(9 * 256, 256, dtype, dropout) == words


@pytest.mark.skipif(not torch.cuda.is_available(), reason="compares with torch's CUDA kernels")
@pytest.mark.parametrize("numel", [1001, 3_000_000])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
@pytest.mark.parametrize("kind", [*philox.KINDS, "dropout"])
def test_equals_torch_on_one_gpu(kind, dtype, numel):
    x = torch.ones(numel, dtype=dtype, device="cuda")
    a, b = PARAMETERS.get(kind, (0.3, 0.0))
    torch.manual_seed(3)
    stream = philox.reserve(None, "cuda", numel, dtype, kind == "dropout")
    offset = torch.cuda.default_generators[x.device.index].get_offset()
    torch.manual_seed(3)
    if kind == "dropout":
        got = philox.dropout(x, whole_spans(x.shape), (1,), a, stream)[0]
        expected = torch.native_dropout(x, a, True)[0]
    else:
        got = filled(x.shape, (1,), kind, a, b, stream, dtype, "cuda")
        expected = x.bernoulli_(a) if kind == "bernoulli" else getattr(x, f"{kind}_")(a, b)
    torch.testing.assert_close(got, expected)
    assert torch.cuda.default_generators[x.device.index].get_offset() == offset


def test_bad_arguments_are_refused():
    x, spans = torch.zeros(3), whole_spans((3,))
    with pytest.raises(ValueError, match="use one of"):
        philox.fill(x, spans, (1,), "cauchy", 0, 1, STREAM)
    with pytest.raises(TypeError, match="floating"):
        philox.fill(x.long(), spans, (1,), "normal", 0, 1, STREAM)
    with pytest.raises(ValueError, match="does not hold"):
        philox.fill(x[:2], spans, (1,), "normal", 0, 1, STREAM)
    with pytest.raises(ValueError, match="offset"):
        philox.dropout(x, spans, (1,), 0.5, Stream(0, 2, 256))
    with pytest.raises(ValueError, match="between 0 and 1"):
        philox.dropout(x, spans, (1,), 1.5, STREAM)
