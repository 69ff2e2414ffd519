import itertools
import math
import random

import pytest
import torch

from tests.kernels.support import FLOATS, POISON, assert_close
from tshard.kernels import backend
from tshard.kernels.boxes import Box
from tshard.kernels.move import KINDS, Copy, Reduce

INF, NAN = math.inf, math.nan


def positions(shape, offset, strides):
    return [
        offset + sum(i * stride for i, stride in zip(index, strides, strict=True))
        for index in itertools.product(*map(range, shape))
    ]


def random_boxes(rng, sources, targets, unit, parts=1):
    """Series of boxes whose targets do not overlap; sizes and offsets are multiples of `unit`."""
    boxes, ends = [], [0] * targets
    for _ in range(rng.randint(1, 3)):
        shape = [rng.choice([0, 1, 1, 2, 2, 3, 3, 5]) for _ in range(rng.randint(0, 2))]
        order = rng.sample(range(len(shape)), len(shape))
        strides, size = [0] * len(shape), rng.randint(1, 3)
        inner = size * unit
        for d in order:
            strides[d] = size * unit
            size *= shape[d] + rng.randint(0, 1)
        read = (*(rng.randint(0, 9) * unit for _ in shape), 1 if unit > 1 else rng.randint(0, 2))
        source, target = rng.randrange(-1, sources), rng.randrange(targets)
        offset, step = rng.randint(20, 30), rng.randint(-4, 6)
        offsets = tuple(rng.randint(0, 40) * unit for _ in range(parts)) if parts > 1 else (0,)
        for i in range(rng.randint(1, 4)):
            at = (offset + i * step) * unit
            boxes.append(
                Box((*shape, inner), at, read, ends[target], (*strides, 1), source, target, offsets)
            )
            ends[target] += (size + rng.choice([0, 0, 0, 1])) * unit
    return boxes, ends


def reference(x, kind, p):
    if kind == "norm":
        total = (x.sign() * x.abs() ** p).sum(0)
        return total.sign() * total.abs() ** (1 / p)
    return {"sum": x.sum, "avg": x.mean, "max": x.amax, "min": x.amin, "product": x.prod}[kind](0)


def check_random(device, seed, kind):
    rng = random.Random(seed)
    unit, counts = rng.choice([1, 8]), rng.choice([(1, 1), (3, 1), (2, 2)])
    boxes, ends = random_boxes(rng, *counts, unit, 1 if kind == "copy" else 3)
    read, write, scale = rng.choice(FLOATS), rng.choice(FLOATS), rng.choice([1.0, 0.3])
    shift = rng.choice([0, 0, 3])
    move = Copy(boxes) if kind == "copy" else Reduce(boxes, kind, 3.0)
    for _ in range(2):  # The second call has new addresses and cached tables.
        sources = [torch.randn(2000).to(device, read)[shift:] for _ in range(counts[0])]
        sources = [source.abs_() if kind == "norm" else source for source in sources]
        targets = [torch.empty(end + shift, dtype=write, device=device)[shift:] for end in ends]
        expected = [torch.full((end,), POISON, dtype=torch.float64) for end in ends]
        for box in boxes:
            at = torch.tensor(positions(*box[:3]), dtype=torch.int64)
            parts = torch.stack([sources[box.source].cpu()[at + part] for part in box.parts])
            value = reference(parts.double(), "sum" if kind == "copy" else kind, 3.0) * scale
            where = positions(box.shape, box.target_offset, box.target_strides)
            expected[box.target][where] = value if box.source >= 0 else 0.0
        move(sources, targets, scale)
        for target, value in zip(targets, expected, strict=True):
            assert torch.equal(target.cpu() == POISON, value == POISON)
            assert_close(target.where(target != POISON, 0), value.where(value != POISON, 0))


@pytest.mark.parametrize("kind", ["copy", *KINDS])
def test_random_boxes(device, kind):
    for seed in range(24 if kind == "copy" else 4):
        check_random(device, f"{kind}{seed}", kind)


@pytest.mark.parametrize("columns", [1024, 1021])
def test_uneven_pack_with_padding_is_one_launch(device, columns):
    x = torch.randn(19, columns + 8, device=device)
    packed = torch.empty(2, 19, columns, dtype=torch.bfloat16, device=device)
    rows, out = (columns + 8, 1), (columns, 1)
    boxes = [
        Box((19, columns), 0, rows, 0, out),
        Box((19, 8), columns, rows, 19 * columns, out),
        Box((19, columns - 8), 0, (0, 0), 19 * columns + 8, out, source=-1),
    ]
    with backend.record() as launches:
        Copy(boxes)([x], [packed])
    padded = torch.nn.functional.pad(x, (0, columns - 8))
    assert torch.equal(packed, torch.stack(padded.chunk(2, 1)).bfloat16())
    assert [(n.name, *n[2:]) for n in launches] == [("copy", x.nbytes, packed.nbytes)]


def test_one_move_serves_every_dtype_and_alignment(device):
    move = Copy([Box((3, 16), 0, (32, 1), 0, (16, 1))])
    for dtype, shift, scale in [*itertools.product(FLOATS, [0, 1], [1.0, 2.0])] * 2:
        source = torch.randn(97).to(device, dtype)[shift : shift + 96]
        target = torch.empty(48 + shift, device=device)[shift:]
        move([source], [target], scale)
        assert torch.equal(target, source.view(3, 32)[:, :16].float().flatten() * scale)


def test_casts_round_as_torch_does(device):
    bits = torch.arange(2**16, dtype=torch.int32) << 16
    x = torch.cat([bits[::7] | 0x8000, bits[::11] | 0x8001, bits[::5]]).view(torch.float32)
    copy = Copy([Box(x.shape, 0, (1,), 0, (1,))])
    for read, write in [(0, 1), (0, 2), (1, 0), (2, 1)]:
        source = x.to(device, FLOATS[read])
        target = torch.empty_like(source, dtype=FLOATS[write])
        copy([source], [target])
        torch.testing.assert_close(target, source.to(target.dtype), rtol=0, atol=0, equal_nan=True)


def reduce_rows(x, kind, p=2.0, dtype=None):
    parts, size = x.shape
    target = torch.empty(size, dtype=dtype or x.dtype, device=x.device)
    box = Box((size,), 0, (1,), 0, (1,), parts=tuple(range(0, parts * size, size)))
    Reduce([box], kind, p)([x.contiguous()], [target])
    return target.cpu()


@pytest.mark.parametrize("kind", ["sum", "avg", "max", "min", "product"])
def test_inf_and_nan_propagate(device, kind):
    x = torch.tensor(list(itertools.product([NAN, INF, -INF, 0.0, -2.0], repeat=3))).T
    assert_close(reduce_rows(x.to(device), kind), reference(x.double(), kind, 2))


@pytest.mark.parametrize("p", [0.5, 1.0, 2.0, 3.7])
def test_norm_returns_a_lone_value_exactly(device, p):
    lone = torch.tensor([-3.3, 0.1, 0.0, -1e38, 1e-42, INF, -INF, NAN])
    x = torch.stack([torch.zeros(8), lone, torch.zeros(8)]).to(device)
    torch.testing.assert_close(reduce_rows(x, "norm", p), lone, rtol=0, atol=0, equal_nan=True)
    x = torch.tensor([[1e30, 1e-30, INF, 2, NAN, 1], [2e30, 3e-30, INF, INF, INF, -2]]).double()
    got = reduce_rows(x.float().to(device), "norm", p).double()
    torch.testing.assert_close(got, reference(x, "norm", p), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.reads_values
def test_sums_run_in_fp32_in_the_given_order(device):
    x = torch.tensor([[256, 2**30], [1, 1], [1, -(2**30)]], dtype=torch.bfloat16, device=device)
    assert reduce_rows(x, "sum").tolist() == [258, 0]


@pytest.mark.reads_values
def test_twin_takes_every_dtype(device):
    def reduce(values, dtype, kind, target=None):
        x = torch.tensor(values, dtype=dtype, device=device)
        return reduce_rows(x, kind, dtype=target).tolist()

    assert reduce([[2**60], [1]], torch.int64, "sum") == [2**60 + 1]
    assert reduce([[100], [101]], torch.int8, "avg") == [100]
    assert reduce([[100], [101]], torch.int8, "avg", torch.float32) == [100.5]
    assert reduce([[3], [4]], torch.int32, "norm") == [5]
    assert reduce([[3], [4], [1]], torch.uint16, "sum") == [8]
    assert reduce([[2**63 + 1], [4]], torch.uint64, "max") == [2**63 + 1]
    assert reduce([[1.0], [1e-12]], torch.float64, "sum") == [1 + 1e-12]
    assert reduce([[1j], [2 + 1j]], torch.complex64, "product") == [-1 + 2j]
    assert reduce([[0], [-2j]], torch.complex128, "norm") == [-2j]
    assert reduce([[1], [2], [4]], torch.float8_e4m3fn, "sum", torch.float32) == [7]
    for kind in ["sum", "max", "product", "min"]:
        expected = [True, kind in ("sum", "max"), False]
        assert reduce([[1, 1, 0], [1, 0, 0]], torch.bool, kind) == expected


def test_twin_is_not_reached_by_empty_boxes(device):
    with backend.record() as launches:
        Copy([Box((0, 3), 0, (3, 1), 0, (3, 1))])([], [])
        Reduce([], "sum")([], [])
    assert launches == []


def test_even_chunks_become_one_box():
    boxes = [Box((4, 1, 3), 3 * r, (24, 7, 1), 12 * r, (3, 3, 1)) for r in range(8)]
    assert Copy(boxes).boxes == [Box((8, 4, 3), 0, (3, 24, 1), 0, (12, 3, 1))]


def test_identity():
    def run(size, read, write, **more):
        return Box((size,), read, (1,), write, (1,), **more)

    assert Copy([run(3, 0, 0), run(1, 6, 6), run(3, 3, 3)]).is_identity
    assert Copy([Box((2, 3), 0, (1, 2), 0, (1, 2))]).is_identity
    assert Copy([Box((2, 2), 0, (3, 1), 0, (3, 1)), Box((2, 1), 2, (3, 1), 2, (3, 1))]).is_identity
    assert Copy([Box((), 0, (), 0, ())]).is_identity
    for boxes in [
        [],
        [run(3, 1, 0)],
        [run(3, 1, 1)],
        [run(3, 0, 0, source=1)],
        [run(3, 0, 0), run(1, 3, 3, source=-1)],
        [run(3, 0, 0), run(3, 4, 4)],
        [Box((2, 3), 0, (1, 2), 0, (3, 1))],
    ]:
        assert not Copy(boxes).is_identity


def test_bad_reductions_are_refused():
    box = Box((1,), 0, (1,), 0, (1,))
    with pytest.raises(ValueError, match="use one of"):
        Reduce([box], "mean")
    with pytest.raises(ValueError, match="finite p"):
        Reduce([box], "norm", INF)
    with pytest.raises(ValueError, match="number of parts"):
        Reduce([box, box._replace(parts=(0, 1))], "sum")


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_copy_keeps_every_bit(device, dtype):
    """Also those of NaNs, since packed codes may be stored as floats."""
    patterns = torch.arange(2**16, device=device).to(torch.int16)
    source = torch.stack([patterns, patterns.flip(0)], 1).view(dtype).flatten()[-(2**15) :]
    target = torch.empty_like(source)
    Copy([Box((len(source),), 0, (1,), 0, (1,))])([source], [target])
    assert torch.equal(target.view(torch.int16), source.view(torch.int16))


@pytest.mark.parametrize("count", [7, 8, 31, 32])
def test_any_number_of_tensors_in_one_launch(device, count):
    sources = [torch.full((3,), float(i), device=device) for i in range(count)]
    target = torch.empty(3 * count, device=device)
    Copy([Box((3,), 0, (1,), 3 * i, (1,), source=i) for i in range(count)])(sources, [target])
    assert torch.equal(target, torch.cat(sources))
