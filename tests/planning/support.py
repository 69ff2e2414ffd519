"""What the planning tests share."""

import copy
import functools

import torch
from torch import nn

from tshard import events
from tshard.planning.capture import capture
from tshard.propagation import Topology


def mlp(width=16, hidden=64, bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, hidden, bias), nn.GELU(), nn.Linear(hidden, width, bias))


class Program(nn.Module):
    """`function(self, *inputs)`, with random parameters of the given shapes."""

    def __init__(self, function, **shapes):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape)))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def graph_of(model, mesh, *args, **kwargs):
    mesh = mesh if isinstance(mesh, Topology) else Topology(mesh)
    return capture(model, mesh, args, kwargs, torch.device("cpu")).graph


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def train(model, inputs, steps=2):
    """The losses, and then the parameters."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(steps):
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(whole(loss.detach()))
    return [*losses, *(whole(parameter.detach()) for parameter in model.parameters())]


def check_lowered(plan, model, inputs):
    """Outputs, gradients and buffers equal one device's, and exactly the predicted bytes move."""
    reference, lowered = copy.deepcopy(model), plan.lower(copy.deepcopy(model))
    lowered(*inputs)  # The first call also compares notes with the other ranks.
    reference(*inputs)
    state = torch.get_rng_state()
    expected = reference(*inputs)
    seed = torch.randn_like(expected)
    expected.backward(seed)
    torch.set_rng_state(state)
    with events.watch() as seen:
        found = lowered(*inputs)
        found.backward(seed)
    assert sum(each.nbytes for each in seen) == lowered.bytes_sent
    if not any(plan.device_mesh.get_coordinate()):
        assert len(seen) == sum(each.calls for each in plan.collectives)
        assert lowered.bytes_sent == plan.bytes_sent
    assert_close(whole(found), expected)
    for ours, theirs in zip(lowered.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        assert_close(whole(ours.grad), theirs.grad)
    assert_close(list(lowered.buffers()), list(reference.buffers()))
    return lowered
