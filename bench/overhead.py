"""Host time beside DTensor's, in one process on torch's fake process group.

`python bench/overhead.py` writes reports/overhead.md and .json, and fails if a target is missed.
Collectives are free there and the tensors tiny, so what is left is the time that a GPU would idle.
"""

import itertools
import json
import math
import statistics
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
from run import MISSED
from torch.testing._internal.distributed.fake_pg import FakeStore

import tshard

TARGETS = {"cached op": 1.3, "redistribution": 4, "training step": 2, "new shape": 20}


@contextmanager
def fake_mesh(*shape):
    dist.init_process_group("fake", rank=0, world_size=math.prod(shape), store=FakeStore())
    yield tshard.init_device_mesh("cpu", shape)
    dist.destroy_process_group()


def random(library, mesh, shape, *placements):
    return library.distribute_tensor(torch.randn(shape), mesh, placements, src_data_rank=None)


def cached_ops(library, mesh):
    x, y = (random(library, mesh, (16, 16), library.Shard(0)) for _ in range(2))
    weight = random(library, mesh, (16, 16), library.Replicate())
    return [
        *(lambda: x + x, lambda: x * 0.5, lambda: y.add_(x), lambda: x @ weight),
        *(x.t, lambda: x.view(16, 4, 4), lambda: torch.cat([x, x], 1)),
        *(lambda: x.sum(1), lambda: x.softmax(1)),
    ]


def redistributions(library, mesh):
    def move(local, shape, source, target):
        x = library.DTensor.from_local(local, mesh, [source], shape=shape, stride=(shape[1], 1))
        return x.redistribute(mesh, [target]).to_local().sum()

    rows, columns = library.Shard(0), library.Shard(1)
    whole, terms = library.Replicate(), library.Partial()
    cases = [
        ((4, 16), (16, 16), rows, whole),
        ((16, 4), (16, 15), columns, whole),
        ((4, 16), (16, 16), rows, columns),
        ((16, 16), (16, 16), terms, whole),
        ((16, 16), (16, 16), terms, columns),
    ]
    return [
        partial(move, torch.randn(held), torch.Size(shape), *ends) for held, shape, *ends in cases
    ]


def training_steps(library, mesh, layers=4):
    x = random(library, mesh, (2, 8, 16), library.Replicate())
    ups, downs = (
        [random(library, mesh, shape, library.Shard(dim)).requires_grad_() for _ in range(layers)]
        for dim, shape in enumerate([(32, 16), (16, 32)])
    )
    optimizer = torch.optim.AdamW(ups + downs, lr=1e-6)

    def step():
        hidden = x
        for up, down in zip(ups, downs, strict=True):
            update = F.linear(F.gelu(F.linear(F.layer_norm(hidden, [16]), up)), down)
            hidden = hidden + update.redistribute(mesh, [library.Replicate()])
        hidden.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return [step]


def new_shapes(library, mesh):
    left, right = ([library.Shard((i + j) % 3) for i in range(mesh.ndim)] for j in (0, 1))
    other = random(library, mesh, (16, 16, 16), *right)
    unseen = (random(library, mesh, (16, 16 * n, 16), *left) for n in itertools.count(1))
    ready = list(itertools.islice(unseen, 8))
    return [lambda: torch.bmm(ready.pop(), other)]


def best_times(functions, calls, repeats):
    """Microseconds of CPU time per call. The functions take turns, so that noise hits all."""
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, own in zip(functions, times, strict=True):
            start = time.process_time()
            for _ in range(calls):
                function()
            own.append((time.process_time() - start) / calls * 1e6)
    return [min(own[1:]) for own in times]


def measure(cases, shapes, calls, repeats):
    """The geometric means of tshard's times and of DTensor's."""
    pairs = []
    for shape in shapes:
        with fake_mesh(*shape) as mesh:
            for both in zip(cases(tshard, mesh), cases(dtensor, mesh), strict=True):
                pairs.append(best_times(both, calls, repeats))
    return [statistics.geometric_mean(side) for side in zip(*pairs, strict=True)]


def main():
    torch.set_num_threads(1)
    times = {
        "cached op": measure(cached_ops, [(4,)], 200, 15),
        "redistribution": measure(redistributions, [(4,)], 50, 10),
        "training step": measure(training_steps, [(4,)], 5, 10),
        "new shape": measure(new_shapes, [(8,), (4, 2), (2, 2, 2)], 1, 4),
    }
    with fake_mesh(4) as mesh:
        steps = [training_steps(tshard, mesh, layers)[0] for layers in (4, 40)]
        shallow, deep = best_times(steps, 2, 5)
    lines = ["| Group | tshard, us | DTensor, us | Speed-up | Target |", "|---|---|---|---|---|"]
    lines += [
        f"| {name} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.2f}x | {TARGETS[name]}x |"
        for name, (ours, theirs) in times.items()
    ]
    lines += ["", f"10x the layers take {deep / shallow:.1f}x the time."]
    Path("reports").mkdir(exist_ok=True)
    Path("reports/overhead.md").write_text("\n".join(lines) + "\n")
    Path("reports/overhead.json").write_text(json.dumps(times))
    print("\n".join(lines))
    missed = any(theirs / ours < TARGETS[name] for name, (ours, theirs) in times.items())
    return MISSED if missed else 0


if __name__ == "__main__":
    sys.exit(main())
