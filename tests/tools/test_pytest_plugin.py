import os
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.distributed(2, 3, (2, 2))
def test_every_mesh_dim_communicates(mesh):
    assert mesh.mesh_dim_names == (("x", "y") if mesh.ndim == 2 else None)
    for dim in range(mesh.ndim):
        total = torch.ones(1, device=mesh.device_type)
        dist.all_reduce(total, group=mesh.get_group(dim))
        assert total.item() == mesh.size(dim)
    assert len(set(gather(os.getpid()))) == mesh.size()


@pytest.mark.distributed((1, 2), names=("dp", "tp"))
def test_names(mesh):
    assert mesh["tp"].size() == 2


@pytest.mark.distributed(2)
@pytest.mark.parametrize("double", [lambda x: 2 * x, torch.tensor(2).mul])
@pytest.mark.parametrize("add", [torch.add, torch.ops.aten.add.Tensor, torch.ops.aten.add])
def test_parameters_and_seed(double, add):
    x = torch.rand(3)
    assert torch.equal(x, torch.rand(3, generator=torch.Generator().manual_seed(0)))
    assert torch.equal(double(x), add(x, x))


@pytest.mark.distributed(2)
class TestInAClass:
    def test_fixtures(self, mesh, tmp_path):
        (tmp_path / str(mesh.get_rank())).touch()
        dist.barrier()
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]

    def test_raises_and_warns(self, mesh):
        with pytest.raises(IndexError):
            mesh.size(3)
        with pytest.warns(UserWarning, match="careful"):
            warnings.warn("careful", stacklevel=1)


@pytest.mark.distributed(2, 3)
@settings(max_examples=20)
@given(sizes=st.lists(st.integers(0, 9)))
def test_ranks_draw_the_same_examples(mesh, sizes):
    assert gather(sizes) == [sizes] * mesh.size()
