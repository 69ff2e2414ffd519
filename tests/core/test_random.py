import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tshard
from tests.oracle import TRITON, assert_same, data, everywhere, layouts, place
from tshard import Shard, events
from tshard.comm.mesh import mesh_of
from tshard.kernels import backend

DRAWS = [
    lambda x: F.dropout(x, 0.3),
    lambda x: torch.native_dropout(x, 0.3, True),
    lambda x: F.dropout1d(x, 0.5),
    lambda x: (torch.rand_like(x), torch.randn_like(x.T), torch.randint_like(x, 9)),
    lambda x: (nn.init.kaiming_uniform_(x) + 0, nn.init.trunc_normal_(x) + 0, x[1:].normal_()),
    lambda x: (x.exponential_() + 0, x.bernoulli_(0.4) + 0),
    lambda x: (torch.bernoulli(x.sigmoid()), torch.normal(x), x.softmax(1).multinomial(2)),
]


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("index", range(len(DRAWS)))
def test_values_do_not_depend_on_layout(mesh, index):
    """On CPU they also equal one process's, and leave its generator in the same state."""

    def draw(x):
        torch.manual_seed(3)
        return DRAWS[index](x), torch.rand(2, device=x.device)

    whole = data(mesh, 5, 7, dtype=torch.float32)
    on_cpu = mesh.device_type == "cpu"
    expected = draw(whole.clone() if on_cpu else place(whole, mesh, layouts(mesh, 2)[0]))
    for layout in layouts(mesh, 2, partial=False):
        assert_same(draw(place(whole, mesh, layout)), expected, layout, atol=0, rtol=0)


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("name", ["rand", "randn"])
def test_factories_match_one_process(mesh, name):
    torch.manual_seed(1)
    expected = getattr(torch, name)(5, 7, device=mesh.device_type)
    for layout in layouts(mesh, 2):
        torch.manual_seed(1)
        assert_same(getattr(tshard, name)(5, 7, device_mesh=mesh, placements=layout), expected)


@pytest.mark.distributed(2)
@pytest.mark.reads_values
def test_generators_are_compared_at_the_first_draw(mesh, monkeypatch):
    monkeypatch.setattr(mesh_of(mesh), "owned", {})
    x = place(data(mesh, 4, 4), mesh, [Shard(0)])
    torch.manual_seed(mesh.get_rank())
    for _ in range(2):
        with pytest.raises(tshard.RanksDisagree, match=r"test_random.py.*seed 1.*manual_seed"):
            x.normal_()
    assert_same(x, data(mesh, 4, 4))
    torch.manual_seed(0)
    F.dropout(x)
    with events.watch() as seen:
        F.dropout(x)
    assert not seen


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.distributed(2, env=TRITON)
@pytest.mark.reads_values
def test_the_gpu_path_generates_only_a_shard(mesh, monkeypatch):
    """CPU tensors keep torch's own generator, so here they are sent down the GPU's path."""
    monkeypatch.setattr("tshard.local.random.BY_INDEX", ("cpu", "cuda"))
    monkeypatch.setattr("tshard.core.dispatch.eager.plans", {})

    def draw(layout):
        torch.manual_seed(3)
        x = place(data(mesh, 9, 11, dtype=torch.float32), mesh, layout).requires_grad_()
        with backend.record() as launches:
            dropped, _ = torch.native_dropout(x, 0.5, True)
            noise = torch.randn_like(x), torch.empty_like(x).uniform_(2, 3)
        assert [launch.bytes_written for launch in launches][1:] == [x.to_local().nbytes] * 2
        dropped.sum().backward()
        assert_same(x.grad * x, dropped)
        return dropped, *noise

    expected = draw(everywhere(mesh, Shard(0)))
    assert 2 <= expected[2].min() < expected[2].max() < 3
    for layout in layouts(mesh, 2, partial=False):
        assert_same(draw(layout), expected, atol=0, rtol=0)
