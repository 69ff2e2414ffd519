"""tshard leaves torch alone until it is used, and then leaves plain tensors alone."""

import pkgutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import tshard
from tshard import patches

IMPORT = """
import sys, torch, tshard_pytest
from torch.nn.modules import module
from torch.optim import optimizer

def state():
    owners = torch.Tensor, torch.nn.Module, torch.autograd, torch.cuda.CUDAGraph, torch.nn.RNNBase
    tables = [vars(each)[k] for each in (module, optimizer) for k in vars(each) if "_global" in k]
    return (
        torch.Tensor.__bases__,
        [{name: id(member) for name, member in vars(owner).items()} for owner in owners],
        [len(table) for table in tables if isinstance(table, dict)],
        [torch._C._dispatch_dump(f"aten::{op}") for op in ("linear", "lstm.input", "detach")],
    )

assert "tshard" not in sys.modules
before = state()
from tshard import *
from tshard.patches import PATCHES
assert state() == before
assert not any(patch.is_applied for patch in PATCHES)
"""


def test_the_import_changes_nothing():
    subprocess.run([sys.executable, "-c", IMPORT], check=True)


def test_the_pytest_plugin_imports_no_torch():
    code = "import sys, tshard_pytest; assert not {'torch', 'tshard'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


FIRST_USE = """
import sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from tshard import Shard, ShardedTensor
from tshard.patches import PATCHES

store, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
assert not any(patch.is_applied for patch in PATCHES)

def half_of_product(x, weight):
    return torch.nn.functional.linear(x, weight).tensor_split(2, 1)[0]

@torch.compile(backend="aot_eager", fullgraph=True)
def from_rows(rows, weight):
    x = ShardedTensor.from_local(rows, mesh, [Shard(0)], shape=(5, 3), stride=(3, 1))
    return half_of_product(x, weight).full_tensor()

torch.manual_seed(0)
whole, weight = torch.randn(5, 3, requires_grad=True), torch.randn(4, 3)
rows = whole.detach().chunk(2)[rank].requires_grad_()
actual, expected = from_rows(rows, weight), half_of_product(whole, weight)
(actual.square().sum() + expected.square().sum()).backward()
torch.testing.assert_close((actual, rows.grad), (expected, whole.grad.chunk(2)[rank]))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_first_use_may_be_inside_a_compiled_function(tmp_path):
    command = [sys.executable, "-c", FIRST_USE, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, rank]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_each_row_has_an_installer():
    installers = [pkgutil.resolve_name(f"tshard.{patch.installer}") for patch in patches.PATCHES]
    assert len(set(installers)) == len(installers)
    assert all(map(callable, installers))


@dataclass
class Unhashable(nn.Module):
    width: int

    def __post_init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(self.width, 2), nn.Parameter(torch.ones(2))


@pytest.mark.distributed(2)
@pytest.mark.filterwarnings("error:tshard cannot adapt")
def test_plain_programs_run_as_before_once_all_is_applied(mesh):
    tshard.shard_module(nn.Linear(4, 4).to(mesh.device_type), mesh, {})
    patches.apply(patches.Trigger.TRACE)
    assert Unhashable(3).layer.weight.shape == (2, 3)
    x = torch.arange(6.0)
    split = torch.compile(lambda x: x.tensor_split(2), backend="aot_eager", fullgraph=True)
    assert [part.tolist() for part in split(x)] == [[0, 1, 2], [3, 4, 5]]
    assert not hasattr(x, "to_local")
    x.data = torch.ones(2)
    assert x.data.tolist() == [1, 1]
