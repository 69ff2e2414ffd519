"""What the planner reuses for new sizes is just what it would have found afresh."""

import random

import pytest
import torch

from tshard import Replicate, Shard
from tshard.propagation import Spec, Topology, elementwise_meta, policy, select_strategy
from tshard.propagation.call import Call, InvalidCall, to_meta

aten = torch.ops.aten


def some_view(draw, shape, dtype):
    """Permuted, sliced and expanded, in the same way for all sizes if `draw` has the same seed."""
    order = draw.sample(range(len(shape)), len(shape))
    ways = [draw.choice(["dense", "dense", "dense", "sliced", "expanded", "one"]) for _ in shape]
    sizes = {"dense": lambda n: n, "sliced": lambda n: n + 2}
    held = [sizes.get(way, lambda n: 1)(n) for way, n in zip(ways, shape, strict=True)]
    tensor = torch.empty_permuted(held, order, dtype=dtype, device="meta")
    tensor = tensor[tuple(map(slice, shape))]
    return tensor.expand([1 if way == "one" else n for way, n in zip(ways, shape, strict=True)])


@pytest.mark.parametrize(
    ("op", "tensors", "numbers"),
    [
        (aten.add.Tensor, 2, ()),
        (aten.mul.Tensor, 1, (0.5,)),
        (aten.gt.Tensor, 2, ()),
        (aten.silu.default, 1, ()),
        (aten.clone.default, 1, ()),
        (aten.addcmul.default, 3, ()),
    ],
    ids=str,
)
def test_a_pointwise_result_is_the_meta_kernels(op, tensors, numbers):
    mesh, sizes = Topology(2), random.Random(0)
    for seed in range(150):
        for _ in range(4):
            draw = random.Random(seed)
            shape = [
                draw.choice([1, *[sizes.randint(2, 6)] * 3]) for _ in range(draw.randint(0, 4))
            ]
            dtypes = [draw.choice([torch.float32, torch.bfloat16]) for _ in range(tensors)]
            views = [some_view(draw, shape[draw.randint(0, 1) :], dtype) for dtype in dtypes]
            specs = [Spec(mesh, t.shape, None, t.dtype, t.stride()) for t in views]
            (found,) = Call(op, (*specs, *numbers), {}).results
            expected = op(*map(to_meta, specs), *numbers)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            assert found.strides == expected.stride(), specs


def test_a_new_length_needs_no_meta_kernel_and_no_search(monkeypatch):
    mesh = Topology(4)

    def add(length, other_length):
        specs = (Spec(mesh, (n, 8), [Shard(1)]) for n in (length, other_length))
        return select_strategy(aten.add.Tensor, *specs).output_specs[0]

    add(5, 5)
    with pytest.raises(InvalidCall):
        add(6, 7)
    monkeypatch.setattr(policy, "_candidates", None)
    monkeypatch.setattr(Call, "_meta_specs", None)
    assert add(6, 6) is Spec(mesh, (6, 8), [Shard(1)])


@pytest.mark.parametrize("shape", [(4,), (2, 3)])
def test_a_reused_strategy_is_the_one_that_a_search_finds(shape):
    mesh, draw = Topology(shape), random.Random(0)
    layouts = [Replicate(), Replicate(), Shard(0), Shard(1), Shard(2)]

    def some_call():
        b, m, k = (draw.choice([1, 5, 12]) for _ in range(3))
        x, y, z = (
            Spec(mesh, sizes, [draw.choice(layouts) for _ in shape])
            for sizes in ((b, m, k), (b, m, k), (b, k, 12))
        )
        views = (aten.view.default, x, [b * m, k]), (aten.cat.default, [x, y], 1)
        return draw.choice([(aten.mul.Tensor, x, y), (aten.bmm.default, x, z), *views])

    calls = [some_call() for _ in range(1000)]
    warm = [select_strategy(*call) for call in calls]
    for call, reused in zip(calls, warm, strict=True):
        policy._free_choices.clear()
        elementwise_meta._known.clear()
        assert select_strategy(*call)[:3] == reused[:3]
