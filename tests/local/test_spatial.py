"""Images that are sharded in space: halos against plain torch on the whole."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tshard
from tests.oracle import assert_same, data, place, with_gradients
from tshard import Replicate, Shard, events


def convolution(pick, space):
    def each(low, high):
        return [pick.randint(low, high) for _ in range(space)]

    groups, kernel = pick.choice([1, 2]), each(1, 5)
    options = {
        "stride": each(1, 3),
        "padding": each(0, 4),
        "dilation": each(1, 2),
        "groups": groups,
    }
    if pick.random() < 0.5:
        return partial(getattr(F, f"conv{space}d"), **options), [(4, 2 // groups, *kernel), (4,)]
    options["output_padding"] = [pick.randrange(stride) for stride in options["stride"]]
    op = getattr(F, f"conv_transpose{space}d")
    return partial(op, **options), [(2, 2, *kernel), (2 * groups,)]


def pooling(pick, space):
    kernel = [pick.randint(1, 4) for _ in range(space)]
    options = {"kernel_size": kernel, "stride": [pick.randint(1, 3) for _ in kernel]}
    options |= {
        "padding": [pick.randint(0, k // 2) for k in kernel],
        "ceil_mode": pick.random() < 0.5,
    }
    if pick.random() < 0.5:
        counts_padding = pick.random() < 0.5
        return partial(
            getattr(F, f"avg_pool{space}d"), count_include_pad=counts_padding, **options
        ), []
    pool = partial(getattr(F, f"max_pool{space}d"), dilation=pick.randint(1, 2), **options)
    return lambda x: torch.mul(*pool(x, return_indices=True)).nan_to_num(0, 0, 0), []


def resampling(pick, space):
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[space]
    options = {"mode": pick.choice(["nearest", "nearest-exact", *smooth, *smooth])}
    if options["mode"] in smooth:
        options |= {
            "align_corners": pick.random() < 0.3,
            "antialias": space == 2 and pick.random() < 0.3,
        }
    if pick.random() < 0.6:
        options["scale_factor"] = [
            pick.choice([0.25, 0.5, 0.7, 1, 2, 2, 3, 4]) for _ in range(space)
        ]
    else:
        options["size"] = [pick.randint(1, 20) for _ in range(space)]
    return partial(F.interpolate, **options), []


def padding(pick, space):
    mode = pick.choice(["constant", "reflect", "replicate"])
    amounts = [pick.randint(-2 if mode == "constant" else 0, 4) for _ in range(2 * space)]
    return partial(F.pad, pad=amounts, mode=mode, value=1.5 if mode == "constant" else None), []


def cropping(pick, space):
    start, stop = pick.randint(0, 1), pick.choice([None, -1])
    return lambda x: x[:, :, start:stop] if x.shape[2] > 4 else x, []


def check_random_cases(mesh, kind, seeds, run=lambda program: program):
    compared = 0
    for seed in seeds:
        pick = random.Random(seed)
        space = pick.choice([1, 2, 2, 3])
        shape = [2, 2, *(pick.choice([2, 5, 8, 12, 13]) for _ in range(space))]
        op, others = kind(pick, space)
        inputs = [data(mesh, *each, seed=i) for i, each in enumerate([shape, *others])]
        layout = [
            Shard(pick.randint(2 if axis == 0 else 0, space + 1)) for axis in range(mesh.ndim)
        ]
        try:
            expected = with_gradients(op)(*inputs)
        except RuntimeError:  # The image is too small for it.
            continue
        is_smoothed = getattr(op, "keywords", {}).get("antialias")
        if not expected[0].numel() or (
            is_smoothed and expected[0].shape[-1] == 1
        ):  # Torch's is wrong.
            continue
        sharded = [place(inputs[0], mesh, layout), *inputs[1:]]
        with events.watch() as traffic:
            actual = with_gradients(run(op))(*sharded)
        assert_same(actual, expected, (seed, op, shape, layout), atol=1e-5, rtol=1e-5)
        gathered = [
            s for t in traffic for s in t.steps if s.source.shard_axes and not s.reduced_axes
        ]
        assert not gathered or mesh.ndim > 1 or op.keywords.get("scale_factor"), (seed, gathered)
        compared += 1
    assert compared > len(seeds) / 3


KINDS = [convolution, pooling, resampling, padding, cropping]


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("kind", KINDS)
def test_random_windows(mesh, kind):
    check_random_cases(mesh, kind, range(12))


@pytest.mark.slow
@pytest.mark.distributed(2, 4, (2, 2), timeout=900)
@pytest.mark.parametrize("kind", KINDS)
def test_many_random_windows(mesh, kind):
    check_random_cases(mesh, kind, range(100, 350))


def compiled(program):
    torch.compiler.reset()
    return torch.compile(program, backend="aot_eager", fullgraph=True)


@pytest.mark.slow
@pytest.mark.distributed(3, timeout=900)
@pytest.mark.parametrize("kind", KINDS)
def test_random_windows_compiled(mesh, kind):
    check_random_cases(mesh, kind, range(15), compiled)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU()),
        *(nn.Conv2d(4, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 3, 4, 2, 1), nn.AdaptiveAvgPool2d(24)),
    ).double()


@pytest.mark.distributed(3)
@pytest.mark.parametrize(
    "run", [lambda model: model, pytest.param(compiled, marks=pytest.mark.slow)]
)
def test_a_network_sends_only_borders_and_statistics(mesh, run):
    plain, image = network().to(mesh.device_type), data(mesh, 2, 3, 192, 24)
    image = image.contiguous(memory_format=torch.channels_last)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, {})
    with events.watch() as traffic:
        result = run(model)(place(image, mesh, [Shard(2)]))
        result.square().sum().backward()
    assert result.placements == (Shard(2),)
    assert max((each.nbytes for each in traffic), default=0) < image.nbytes / 20
    plain(image).square().sum().backward()
    for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(mine.grad, theirs.grad)
    assert_same([*model.buffers()], [*plain.buffers()])


@pytest.mark.distributed(3)
def test_a_trimmed_slice_stays_sharded_and_is_still_a_view(mesh):
    plain = data(mesh, 2, 10)
    sharded = place(plain.clone(), mesh, [Shard(1)])
    views = [x[:, 1:] for x in (plain, sharded)]
    assert views[1].placements != (Replicate(),)
    for base, view in zip((plain, sharded), views, strict=True):
        view.mul_(2)
        base[:, 4] = 7
    assert_same([sharded, views[1]], [plain, views[0]])
