"""A lowered plan freezes a trace. Whatever that leaves out, it follows or refuses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tshard
from tests.oracle import assert_same, data

pytestmark = pytest.mark.distributed(2)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layer, self.body, self.gain, self.memo = nn.Linear(6, 6), body, 2.0, None

    def forward(self, x):
        return self.body(self, self.layer(x))


def both(mesh, body):
    """The plain model and its lowered copy, each with the module that holds its state."""
    plain, x = Net(body).to(mesh.device_type, torch.float64), data(mesh, 4, 6)
    model = copy.deepcopy(plain)
    plan = tshard.complete_plan(model, mesh, (x,), {"layer.weight": tshard.Shard(0)})
    return [(plain, plain), (plan.lower(model), model)], x


def gradient(call, model, x, pick=lambda output: output):
    torch.manual_seed(1)
    pick(call(x)).square().sum().backward()
    return model.layer.weight.grad


def test_recomputed_dropout_draws_the_same_mask(mesh):
    pairs, x = both(
        mesh, lambda _, h: checkpoint(lambda h: F.dropout(h).exp(), h, use_reentrant=False)
    )
    assert_same(*(gradient(*pair, x) for pair in pairs))


def test_an_unused_output_takes_no_part_in_backward(mesh):
    pairs, x = both(mesh, lambda _, h: (h.log(), h * 2))
    assert_same(*(gradient(*pair, x, lambda outputs: outputs[1]) for pair in pairs))


def test_a_changed_attribute_is_followed(mesh):
    pairs, x = both(mesh, lambda net, h: h * net.gain)
    for call, model in pairs:
        call(x)
        model.gain = -1.0
    assert_same(*(call(x) for call, _ in pairs))


def test_a_write_to_a_saved_output_is_refused(mesh):
    pairs, x = both(mesh, lambda _, h: h.sigmoid())
    for call, _ in pairs:
        with pytest.raises(RuntimeError, match="modified"):
            call(x).add_(1).sum().backward()


def test_training_may_follow_inference(mesh):
    pairs, x = both(mesh, lambda _, h: h.tanh())
    with torch.inference_mode():
        assert_same(*(call(x) for call, _ in pairs))
    assert_same(*(gradient(*pair, x) for pair in pairs))


def test_planning_leaves_the_model_as_it_was(mesh):
    def body(net, h):
        if net.memo is None:
            net.memo = torch.ones(6, device=h.device)
        return h + net.memo

    pairs, x = both(mesh, body)
    assert pairs[1][1].memo is None
    for _ in range(2):
        assert_same(*(call(x) for call, _ in pairs))
