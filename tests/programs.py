"""Seeded random programs of views, writes, reductions and moves, and three ways to run them.

A program is a list of Python statements. Plain torch, run eagerly, says what it must give. Values
stay whole numbers, so sums are exact in any order and ties fall alike on both sides.
"""

import contextlib
import functools
import math
import random
import re

import torch
from torch import nn

import tshard
from tests.oracle import assert_same, place
from tshard import Partial, Replicate, Shard, ShardedTensor

BREAK = "torch._dynamo.graph_break()"
SIZES = [1, 2, 2, 3, 4, 4, 5, 6, 6, 0]
# A plan needs one graph, whose shapes do not depend on data, and follows no write behind autograd.
NOT_FOR_PLANS = ("x[x >", ".data", "moved(", "hooked(", "Doubled.")


def moved(tensor, layout):
    return tensor.redistribute(None, layout) if isinstance(tensor, ShardedTensor) else tensor


def hooked(tensor):
    result = tensor * 1
    if result.requires_grad:
        result.register_hook(lambda gradient: gradient * 2)
    return result


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor + tensor

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg()


NAMES = {"torch": torch, "moved": moved, "Shard": Shard, "Replicate": Replicate}
NAMES |= {"hooked": hooked, "Doubled": Doubled, "linear": nn.functional.linear}
NAMES["contiguous"] = torch.contiguous_format


class Program:
    """Its statements read the `inputs`, and make the tensors `t0`, `t1` and so on."""

    def __init__(self, seed, mesh, leave_out=(), longest=14):
        self.random, self.mesh, self.leave_out = random.Random(seed), mesh, leave_out
        self.generator = torch.Generator().manual_seed(seed)
        self.tracks = self.random.random() < 0.5
        self.inputs, self.statements, self.usable, self.results = {}, [], [], []
        self.plain, self.notes = dict(NAMES), [f"seed {seed}"]
        self.add(self.fresh(self.random.choices(SIZES, k=self.random.randint(1, 3))) + " * 1")
        for _ in range(self.random.randint(4, longest)):
            self.step()

    def __str__(self):
        inputs = [f"{name}: {list(x.shape)} {at}" for name, (x, at) in self.inputs.items()]
        return "\n".join([*self.notes, f"gradients: {self.tracks}", *inputs, *self.statements])

    def layout(self, shape, partial):
        options = [Replicate(), *[Partial()] * partial]
        options += [Shard(dim) for dim in range(len(shape))] * 2
        layout = [self.random.choice(options) for _ in range(self.mesh.ndim)]
        last = layout[-1]
        if last.is_shard() and shape[last.dim] % 2 == 0 and self.random.random() < 0.3:
            layout[-1] = Shard(last.dim, groups=2)
        return layout

    def fresh(self, shape):
        values = torch.randint(-3, 4, shape, generator=self.generator).double()
        is_plain = self.inputs and self.random.random() < 0.1
        name, values = f"a{len(self.inputs)}", values.to(self.mesh.device_type)
        self.inputs[name] = values, None if is_plain else self.layout(shape, partial=True)
        self.plain[name] = values.clone().requires_grad_(self.tracks)
        return name

    def partner(self, shape):
        """A tensor that broadcasts to `shape`, and shares no memory with any other."""
        fitting = [name for name in self.usable if self.plain[name].shape == shape]
        if fitting and self.random.random() < 0.5:
            return f"({self.random.choice(fitting)} * 1)"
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
        options += ["x.detach()"] * (not self.tracks)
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
            "x.clone().squeeze_()", "x.clone().transpose_(0, -1)", "hooked(x)", "Doubled.apply(x)",
            "(y * 1).expand_as(x) * 1",  # Reads only the shape of x.
        ])  # fmt: skip

    def layer(self, shape):
        width = self.random.choice(SIZES)
        weights = [[width, *shape[-1:]], [width]][: self.random.randint(1, 2)]
        return f"linear(x, {', '.join(map(self.fresh, weights))})"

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
        x = self.random.choice(self.usable)
        shape = self.plain[x].shape
        kinds = [self.view] * 4 + [self.compute, self.write] * 3 + [self.smooth, self.move]
        kind = self.random.choice([*kinds, self.layer])
        code = kind(shape)
        if kind == self.write and overlaps(self.plain[x]):  # Torch leaves such writes undefined.
            return
        if any(part in code for part in self.leave_out):
            return
        if re.search(r"\by\b", code):
            code = re.sub(r"\by\b", self.partner(shape), code)
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            self.add(re.sub(r"\bx\b", x, code), kind == self.write, kind != self.smooth)

    def add(self, code, writes=False, is_exact=True):
        result, name = eval(code, self.plain), f"t{len(self.statements)}"
        self.statements.append(code if writes else f"{name} = {code}")
        if not writes:
            self.plain[name] = result
            self.results.append(name)
            if is_exact and result.ndim < 6 and result.numel() < 2000:
                self.usable.append(name)

    def arguments(self, sharded=True):
        return {
            name: (place(x, self.mesh, at) if at and sharded else x.clone()).requires_grad_(
                self.tracks
            )
            for name, (x, at) in self.inputs.items()
        }

    @functools.cached_property
    def gradients(self):
        """Of the inputs. None if a write has changed something that backward needs."""
        with contextlib.suppress(RuntimeError):
            backward([self.plain[name] for name in self.results])
            return {name: self.plain[name].grad for name in self.inputs}

    def check(self, found):
        """`found` has the inputs and the results, by name."""
        for name in self.results:
            assert_same(found[name], self.plain[name], name)
        if self.tracks and self.gradients:
            backward([found[name] for name in self.results])
            for name, expected in self.gradients.items():
                # A graph gives zeros where autograd's eager pass would not have come at all.
                zeros = torch.zeros_like(self.plain[name])
                pair = [zeros if each is None else each for each in (found[name].grad, expected)]
                assert_same(*pair, f"the gradient of {name}")


def overlaps(tensor):
    reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if not tensor.numel():
        return False
    addresses = torch.arange(reach).as_strided(tensor.shape, tensor.stride())
    return addresses.unique().numel() < tensor.numel()


def backward(tensors):
    weights = [torch.arange(t.numel(), device=t.device).view(t.shape) % 3 - 1 for t in tensors]
    sum((t * w).sum() for t, w in zip(tensors, weights, strict=True)).backward()


def run_eagerly(seed, mesh):
    program = Program(seed, mesh)
    with described(program):
        found = NAMES | program.arguments()
        exec("\n".join(program.statements), found)
        program.check(found)
    return True


def run_compiled(seed, mesh):
    """The middle is compiled, so its inputs may alias, and its outputs are written afterwards.

    Returns False for a program that torch.compile gets wrong on plain tensors too, or refuses for
    every subclass: one that returns two views of a tensor which it does not return. Torch may also
    save an input that the graph then writes, and raise in backward. That must happen to plain
    tensors too, once their graph breaks where tshard's may.
    """
    program = Program(seed, mesh, longest=9)
    pick, statements = program.random, program.statements
    start, stop = sorted(pick.choices(range(len(statements) + 1), k=2))
    start, stop = (0 if pick.random() < 0.3 else start), max(stop, start + 2)
    middle, is_dynamic = statements[start:stop], pick.random() < 0.4
    if pick.random() < 0.4:
        middle.insert(pick.randint(0, len(middle)), BREAK)
    program.notes.append(f"compiled, dynamic={is_dynamic}: {middle}")
    made = [line.partition(" = ")[0] for line in middle if re.match(r"t\d+ = ", line)]
    used = sorted(set(re.findall(r"\b[at]\d+\b", " ".join(middle))) - set(made))
    source = [f"def part({', '.join(used)}):", *middle, f"return [{', '.join(made)}]"]

    def run(sharded, source=source):
        torch._dynamo.reset()
        found, scope = NAMES | program.arguments(sharded), dict(NAMES)
        exec("\n    ".join(source), scope)
        exec("\n".join(statements[:start]), found)
        part = torch.compile(scope["part"], backend="aot_eager", dynamic=is_dynamic)
        found.update(zip(made, part(*[found[name] for name in used]), strict=True))
        exec("\n".join(statements[stop:]), found)
        program.check(found)

    def fails_when_plain(source):
        try:
            run(False, source)
        except Exception:
            return True
        return False

    with described(program):
        if fails_when_plain(source):  # First, since ranks with empty shards would not fail alike.
            return False
        try:
            run(sharded=True)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if "two graph outputs" not in str(error):
                raise
            return False
        except RuntimeError as error:
            broken = ([*source[:i], BREAK, *source[i:]] for i in range(2, len(source)))
            if "modified by an inplace" not in str(error) or not any(map(fails_when_plain, broken)):
                raise
            return False
    return True


def run_lowered(seed, mesh):
    """The inputs are a model's parameters. Returns False if the plan refuses the program."""
    program = Program(seed, mesh, NOT_FOR_PLANS)

    class Model(nn.Module):
        def forward(self):
            found = NAMES | dict(self.named_parameters())
            exec("\n".join(program.statements), found)
            return {name: found[name] for name in program.results}

    model, fixed = Model(), {}
    for name, (values, layout) in program.inputs.items():
        setattr(model, name, nn.Parameter(values.clone(), program.tracks))
        if layout:
            fixed[name] = [Replicate() if at.is_partial() else at for at in layout]
    if program.tracks and not program.gradients:
        return False
    with described(program):
        try:
            lowered = tshard.complete_plan(model, mesh, (), fixed).lower(model)
        except (NotImplementedError, ValueError) as error:
            # Torch reads a mask without dims on the host, so that is data too.
            if not re.search("a plan cannot follow|_local_scalar_dense", str(error)):
                raise
            return False
        program.check(lowered() | dict(model.named_parameters()))
    return True


@contextlib.contextmanager
def described(program):
    try:
        yield
    except Exception as error:
        raise AssertionError(str(program)) from error
