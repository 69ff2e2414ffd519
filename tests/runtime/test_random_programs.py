"""Seeded random programs of views, writes, reductions, moves and backward, against plain torch.

Values stay whole numbers, so sums are exact in any order and ties fall alike on both sides.
"""

import math
import random

import pytest
import torch

from tests.oracle import assert_same, place
from tshard import Partial, Replicate, Shard, ShardedTensor

SIZES = [1, 2, 2, 3, 4, 4, 5, 6, 6, 0]


class Program:
    def __init__(self, seed, mesh):
        self.random, self.mesh = random.Random(seed), mesh
        self.generator = torch.Generator().manual_seed(seed)
        self.tracks = self.random.random() < 0.5
        self.pairs, self.leaves, self.results, self.log = [], [], [], [f"seed {seed}"]

    def layout(self, shape, partial):
        options = [Replicate(), *[Partial()] * partial]
        options += [Shard(dim) for dim in range(len(shape))] * 2
        layout = [self.random.choice(options) for _ in range(self.mesh.ndim)]
        last = layout[-1]
        if last.is_shard() and shape[last.dim] % 2 == 0 and self.random.random() < 0.3:
            layout[-1] = Shard(last.dim, groups=2)
        return layout

    def fresh(self, shape):
        plain = torch.randint(-3, 4, shape, generator=self.generator).double()
        plain = plain.to(self.mesh.device_type)
        layout = self.layout(shape, partial=True)
        self.log.append(f"new {list(shape)} {layout}")
        is_plain = self.pairs and self.random.random() < 0.1
        pair = plain, plain.clone() if is_plain else place(plain, self.mesh, layout)
        if not self.tracks:
            return pair
        self.leaves.append([tensor.requires_grad_() for tensor in pair])
        return [tensor * 1 for tensor in pair]

    def partner(self, shape):
        """A tensor that broadcasts to `shape`, and shares no memory with any other."""
        fitting = [pair for pair in self.pairs if pair[0].shape == shape]
        if fitting and self.random.random() < 0.5:
            return [tensor * 1 for tensor in self.random.choice(fitting)]
        kept = shape[self.random.choice([0, 0, 1]) :]
        return self.fresh([n if self.random.random() < 0.8 else 1 for n in kept])

    def view(self, shape):
        pick, dims = self.random, list(range(len(shape)))
        sizes, rest = [], math.prod(shape)
        while rest > 1 and len(sizes) < 3:
            sizes.append(pick.choice([n for n in range(1, rest + 1) if rest % n == 0]))
            rest //= sizes[-1]
        options = [f"x.{name}({[*sizes, rest]})" for name in ("view", "reshape")]
        options += ["x.squeeze()", f"x.unsqueeze({pick.randint(0, len(shape))})", "x.contiguous()"]
        options += [f"x.permute({pick.sample(dims, len(dims))})", f"x.expand({[2, *shape]})"]
        if dims:
            dim = pick.choice(dims)
            start, stop = sorted(pick.randint(0, shape[dim]) for _ in range(2))
            before = ":, " * dim
            options += [f"x[{before}{start}:{stop}:{pick.choice([1, 1, 2])}]"] * 2
            # Autograd forbids writes under a view that is one of several.
            piece = f"x.chunk({pick.randint(1, 3)}, {dim})[-1]{' * 1' * self.tracks}"
            options += [f"x[{before}{start - 1}]", piece]
            options += [f"x.unfold({dim}, 2, 1)", "x.diagonal()", f"x.transpose(0, {dim})"]
        return pick.choice(options)

    def compute(self, shape):
        dim = self.random.randrange(-len(shape), len(shape)) if shape else 0
        along = f"{dim}, keepdim={self.random.random() < 0.5}"
        return self.random.choice([
            "x + y", "x - y", "x * y", "x * 2", "-x", "x + 1", "x.abs()",
            "torch.where(x > y, x, y)", "x.sum()", f"x.sum({along})", f"x.sum({along})",
            f"x.amax({along})", f"x.min({along})[0]", f"x.argmax({along}).double()",
            f"x.cumsum({dim})", f"x.flip({dim})", f"torch.cat([x, y.expand_as(x)], {dim})",
            "x @ y.expand_as(x).mT", f"torch.stack([y.expand_as(x), x], {dim})", "x[x > 0]",
            "x[[0, -1]]", "x.float().double()", f"x.sort(dim={dim}, stable=True)[0]",
            "x.clone().squeeze_()", "x.clone().transpose_(0, -1)",
        ])  # fmt: skip

    def write(self, shape):
        untracked = ["x.data.add_(1)", "torch._foreach_mul_(x.unbind(), 2)"]
        return self.random.choice([
            "x.add_(y)", "x.sub_(y)", "x.mul_(2)", "x.copy_(y)", "x.zero_()", "x.fill_(3)",
            "x.clamp_(-1, 2)", "x.masked_fill_(y > 0, 2)", "x.cumsum_(0)", "x.__setitem__(0, 5)",
            "x.__setitem__(x > 1, -2)", "x.__setitem__([0], 4.0)",
            "torch.add(y.expand_as(x), 1, out=x)", *(["x.neg_()"] if self.tracks else untracked),
        ])  # fmt: skip

    def smooth(self, shape):
        dim = self.random.randrange(len(shape)) if shape else 0
        return self.random.choice([
            f"x.mean({dim})", f"x.softmax({dim})", f"x.logsumexp({dim})",
            "x.square().add(1).norm()", f"x.var({dim}, correction=0)",
            "torch.layer_norm(x, x.shape[-1:], eps=1.0)",
        ])  # fmt: skip

    def move(self, shape):
        return f"moved(x, {self.layout(shape, partial=False)}).clone(memory_format=contiguous)"

    def step(self):
        index = self.random.randrange(len(self.pairs))
        xs, shape = self.pairs[index], self.pairs[index][0].shape
        kinds = [self.view] * 4 + [self.compute, self.write] * 3 + [self.smooth, self.move]
        kind = self.random.choice(kinds)
        code = kind(shape)
        if kind == self.write and overlaps(xs[0]):  # Torch leaves such writes undefined.
            return
        ys = self.partner(shape) if "y" in compile(code, "", "eval").co_names else (None, None)
        try:
            expected = self.evaluate(code, xs[0], ys[0])
        except (RuntimeError, IndexError, ValueError):
            return
        self.log.append(f"t{len(self.pairs)} = {code}  # x = t{index}")
        actual = self.evaluate(code, xs[1], ys[1])
        if kind == self.smooth:
            self.results.append((expected, actual))
        elif kind != self.write and expected.ndim < 6 and expected.numel() < 2000:
            assert actual.shape == expected.shape
            self.pairs.append((expected, actual))

    def evaluate(self, code, x, y):
        def moved(tensor, layout):
            return (
                tensor.redistribute(None, layout) if isinstance(tensor, ShardedTensor) else tensor
            )

        names = {"Shard": Shard, "Replicate": Replicate, "contiguous": torch.contiguous_format}
        return eval(code, {"torch": torch, "moved": moved, "x": x, "y": y, **names})

    def run(self):
        self.pairs.append(self.fresh(self.random.choices(SIZES, k=self.random.randint(1, 3))))
        for _ in range(self.random.randint(4, 14)):
            self.step()
        expected, actual = zip(*self.pairs, *self.results, strict=True)
        assert_same(actual, expected)
        if not self.tracks:
            return
        try:
            backward(expected)
        except RuntimeError:  # A write changed something that backward needs.
            return
        backward(actual)
        for plain, sharded in self.leaves:
            assert_same(sharded.grad, plain.grad)


def overlaps(tensor):
    reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if not tensor.numel():
        return False
    addresses = torch.arange(reach).as_strided(tensor.shape, tensor.stride())
    return addresses.unique().numel() < tensor.numel()


def backward(tensors):
    weights = [torch.arange(t.numel(), device=t.device).view(t.shape) % 3 - 1 for t in tensors]
    sum((t * w).sum() for t, w in zip(tensors, weights, strict=True)).backward()


def run_programs(mesh, first, count):
    for seed in range(first, first + count):
        program = Program(seed * 100 + mesh.size(), mesh)
        try:
            program.run()
        except Exception as error:
            raise AssertionError("\n".join([f"program {seed}", *program.log])) from error


pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


@pytest.mark.distributed(2, 3, (2, 2))
def test_random_programs_agree(mesh):
    run_programs(mesh, 0, 150)


@pytest.mark.slow
@pytest.mark.distributed(2, 3, (2, 2), timeout=900)
@pytest.mark.parametrize("batch", range(1, 8))
def test_many_random_programs_agree(mesh, batch):
    run_programs(mesh, 1000 * batch, 1000)
