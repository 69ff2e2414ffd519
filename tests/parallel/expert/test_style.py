"""`ExpertParallel` on experts that take sorted tokens and counts."""

import copy

import pytest
import torch
from torch import nn

import tshard
from tests.oracle import assert_same, data
from tests.parallel.fsdp.own_batches import compare, square_loss
from tshard import events
from tshard.parallel import ExpertParallel, parallelize_module

pytestmark = pytest.mark.distributed(3)


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(count, 5, 5)) for _ in range(2))

    def forward(self, tokens, counts):
        parts = zip(tokens.split(counts.tolist()), self.up, self.down, strict=True)
        return torch.cat([(own @ up).tanh() @ down for own, up, down in parts])


class Mixture(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.router, self.experts = nn.Linear(5, count), Experts(count)

    def forward(self, x):
        score, expert = self.router(x).softmax(-1).max(-1)
        order, counts = (
            expert.argsort(stable=True),
            expert.bincount(minlength=len(self.router.bias)),
        )
        return self.experts(x[order], counts)[order.argsort()] * score[:, None]


@pytest.mark.parametrize("count", [6, 4])
@pytest.mark.parametrize("split", [0, None])
def test_with_local_batches_tokens_travel_and_experts_stay(mesh, count, split):
    """With four experts, one rank holds none."""
    model = nn.Sequential(Mixture(count), Mixture(count))
    with events.watch() as sent:
        compare(mesh, model, square_loss, {"*.experts": ExpertParallel()}, fully_shard=split)
    assert any("sending tokens" in str(each.cause) for each in sent)
    gathered = [s for t in sent if "block's" in str(t.cause) for s in t.steps]
    assert gathered and all(step.source.ndim < 3 for step in gathered)


def test_with_one_batch(mesh):
    plain, x = Mixture(6).to(mesh.device_type, torch.float64), data(mesh, 9, 5)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, {"experts": ExpertParallel()})
    for side in (model, plain):
        side(x).square().sum().backward()
    assert_same(*([p.grad for p in side.parameters()] for side in (model, plain)))


def test_as_a_style_of_parallelize_module(mesh):
    plain = Mixture(6).to(mesh.device_type, torch.float64)
    model = parallelize_module(copy.deepcopy(plain), mesh, {"experts": ExpertParallel()})
    batches = [data(mesh, 4 + rank, 5, seed=rank) for rank in range(3)]
    found = model(batches[mesh.get_rank()])
    assert_same(found.detach(), plain(batches[mesh.get_rank()]).detach())
    found.square().sum().backward()
    plain(torch.cat(batches)).square().sum().backward()
    assert_same(model.experts.up.grad, plain.experts.up.grad)


def test_a_module_without_experts_is_refused(mesh):
    with pytest.raises(ValueError, match="slice for every expert"):
        tshard.shard_module(Mixture(6), mesh, {"": ExpertParallel()})
