"""Muon orthogonalises each matrix once, on one of the ranks."""

import importlib

import pytest
import torch
import torch.distributed as dist

from tests.oracle import assert_same, data, layouts, place
from tshard import Shard, events

MUON = importlib.import_module("torch.optim._muon")


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("nesterov", [True, False])
def test_each_matrix_has_one_owner(mesh, monkeypatch, nesterov):
    shapes = [(8, 12), (7, 5), (2, 9), (12, 12), (6, 1), (4, 6)]
    options = [[Shard(0, groups=2)] * mesh.ndim, *layouts(mesh, 2, partial=False)[::-1] * 2]
    plain = [data(mesh, *shape, dtype=torch.float32) for shape in shapes]
    sharded = [place(p.clone(), mesh, layout) for p, layout in zip(plain, options, strict=False)]
    optimizers = [torch.optim.Muon(each, 0.1, nesterov=nesterov) for each in (plain, sharded)]
    for step in range(2):
        for mine, theirs in zip(sharded, plain, strict=True):
            theirs.grad = data(mesh, *theirs.shape, seed=step + 1, dtype=torch.float32)
            mine.grad = place(theirs.grad, mesh, mine.placements)
        optimizers[0].step()
        usual, calls = MUON._zeropower_via_newtonschulz, []
        with monkeypatch.context() as patch, events.watch() as traffic:
            patch.setattr(
                MUON,
                usual.__name__,
                lambda *a, usual=usual, calls=calls: calls.append(1) or usual(*a),
            )
            optimizers[1].step()
    assert_same(sharded, plain)
    assert len(traffic) == 2
    total = torch.tensor(len(calls), device=mesh.device_type)
    dist.all_reduce(total)
    assert 0 < len(calls) < total == len(shapes)
