"""Seeded random models and training loops, against one process that runs every rank's batch."""

import copy
import random
from contextlib import nullcontext, suppress
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tshard
from tests.oracle import assert_same, data, place
from tests.parallel.fsdp.own_batches import Layer
from tshard import Shard

KINDS = {
    "ddp": {"local_batch": 0},
    "fsdp": {"local_batch": 0, "fully_shard": 0},
    "joined": {"plan": {}, "fully_shard": 0},
    "tensor": {"plan": {"*.first.*": Shard(0), "*.second.weight": Shard(1)}},
}


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


class Run(NamedTuple):
    """One call of a block. `reentrant` is None if it is not checkpointed."""

    block: int
    reentrant: bool | None


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.stem = nn.Linear(5, 5)
        self.blocks = nn.ModuleList(Layer() for _ in range(draw.randint(2, 4)))
        if draw.random() < 0.4:
            one, other = draw.sample([*self.blocks], 2)
            one.first.weight = other.first.weight
        for parameter in self.blocks.parameters():
            parameter.requires_grad_(draw.random() > 0.25)

    def forward(self, x, runs, fails_in=None):
        x = self.stem(x)
        if fails_in == "backward":
            x.register_hook(fail)
        for block, reentrant in runs:
            if reentrant is None:
                x = self.blocks[block](x)
            else:
                x = checkpoint(self.blocks[block], x, use_reentrant=reentrant)
        if fails_in == "forward":
            with self.blocks[0].first.register_forward_hook(fail):
                self.blocks[0](x)
        return x.square().mean()


def draw_runs(draw, model):
    """Blocks may be skipped and repeated."""
    blocks = draw.choices(range(len(model.blocks)), k=draw.randint(1, 4))
    return [Run(block, draw.choice([None, None, False, True])) for block in blocks]


def check_random_loop(mesh, kind, seed):
    draw, rank = random.Random(seed), mesh.get_rank()
    plain = Model(draw).to(mesh.device_type, torch.float64)
    options = KINDS[kind] | {"reshard_after_forward": draw.random() < 0.7}
    model = tshard.shard_module(copy.deepcopy(plain), mesh, **options)
    optimizers = [torch.optim.SGD(m.parameters(), 0.05, momentum=0.5) for m in (plain, model)]
    programs = mesh.size() if "local_batch" in options else 1
    mine, runs = rank % programs, [draw_runs(draw, plain)] * programs

    def given(x):
        return place(x, mesh, [Shard(0)]) if kind == "joined" else x

    for step in range(5):
        if draw.random() < 0.25:
            with suppress(Failure):
                model(
                    given(data(mesh, 2, 5)), runs[mine], draw.choice(["forward", "backward"])
                ).backward()
            model.zero_grad()
        parts = draw.randint(1, 3)
        for part in range(parts):
            if draw.random() < 0.4:  # Else the path is the predicted one.
                runs = [draw_runs(draw, plain) for _ in range(programs)]
                runs = runs if kind == "ddp" else runs[:1] * programs
            batches = [data(mesh, draw.randint(1, 4), 5, seed=draw.randrange(99)) for _ in runs]
            losses = [plain(x, path) for x, path in zip(batches, runs, strict=True)]
            (sum(losses) / programs).backward()
            holds = part < parts - 1 and draw.random() < 0.5
            with tshard.no_sync(model) if holds else nullcontext():
                loss = model(given(batches[mine]), runs[mine])
                loss.backward()
            if rank == draw.randrange(mesh.size()):
                assert loss.item() == pytest.approx(losses[mine].item()), (step, part)
        norms = [nn.utils.clip_grad_norm_(m.parameters(), 1.0) for m in (plain, model)]
        if rank == draw.randrange(mesh.size()):
            assert norms[1].item() == pytest.approx(norms[0].item()), step
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same([*model.parameters()], [*plain.parameters()])


@pytest.mark.distributed(3, timeout=60)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 30))]
)
def test_a_random_loop_matches_one_process(mesh, kind, seed):
    check_random_loop(mesh, kind, seed)
