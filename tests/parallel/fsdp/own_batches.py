"""Training on each rank's own batch. The oracle runs all batches and averages the gradients."""

import copy
from contextlib import nullcontext

import torch
from torch import nn

import tshard
from tests.models import VOCAB, whole


def text_loss(model, group, step):
    """The samples' number and length differ between ranks and steps."""
    generator = torch.Generator().manual_seed(10 * step + group)
    ids = torch.randint(3, VOCAB, (1 + group % 2, 3 + group + step), generator=generator)
    ids = ids.to(next(model.buffers()).device)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def samples(model, group, step):
    generator = torch.Generator().manual_seed(10 * step + group)
    x = torch.randn(1 + group + step % 2, 5, generator=generator, dtype=torch.float64)
    return x.to(next(model.parameters()).device)


def square_loss(model, group, step):
    return model(samples(model, group, step)).square().mean()


class Layer(nn.Module):
    """Its forward is given as a function of itself and its input."""

    def __init__(self, run=None):
        super().__init__()
        self.first, self.second, self.run = nn.Linear(5, 7), nn.Linear(7, 5), run

    def plainly(self, x):
        return x + self.second(self.first(x).tanh())

    def forward(self, x):
        return self.run(self, x) if self.run else self.plainly(x)


def stack(run=None, depth=3):
    return nn.Sequential(nn.Linear(5, 5), nn.Sequential(*(Layer(run) for _ in range(depth))))


def group_of(mesh, axes):
    """This rank's program, and how many there are."""
    mine, count = 0, 1
    for axis in [axes] if isinstance(axes, (int, str)) else axes:
        size = mesh.get_group(axis).size()
        mine, count = mine * size + mesh.get_local_rank(axis), count * size
    return mine, count


def compare(mesh, model, loss, plan=None, parts=1, skips=False, before=None, after=None, **options):
    """Three steps of `parts` micro-batches. Returns the sharded model."""
    mine, groups = group_of(mesh, options.setdefault("local_batch", 0))
    model = model.to(mesh.device_type, torch.float64)
    plain = copy.deepcopy(model)
    tshard.shard_module(before(model) if before else model, mesh, plan, **options)
    if after is not None:
        plain, model = after(plain), after(model)
    optimizers = [
        torch.optim.SGD(m.parameters(), 0.1, momentum=0.5, weight_decay=0.1) for m in (plain, model)
    ]
    for step in range(3):
        for part in range(step * parts, (step + 1) * parts):
            expected = [loss(plain, group, part) for group in range(groups)]
            (sum(expected) / groups).backward()
            with tshard.no_sync(model) if skips and (part + 1) % parts else nullcontext():
                found = loss(model, mine, part)
                found.backward()
            torch.testing.assert_close(whole(found), whole(expected[mine]), rtol=1e-5, atol=1e-6)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            assert ours.grad is None or ours.grad.placements == ours.placements
        for optimizer, side in zip(optimizers, (plain, model), strict=True):
            nn.utils.clip_grad_norm_(side.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    ours, theirs = ([whole(p).cpu() for p in side.parameters()] for side in (model, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    return model
