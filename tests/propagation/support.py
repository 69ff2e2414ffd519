"""Layouts to sweep over, and sharded tensors made and checked without tshard's own transfers."""

import contextlib
import itertools

import torch

from tshard import Partial, Replicate, Shard, ShardedTensor
from tshard.comm.mesh import mesh_of
from tshard.propagation import LayoutError, Spec
from tshard.tools.shards import shard_of

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
PARTIALS = [P, *map(Partial, ("avg", "max", "min", "product", "norm")), Partial("norm", p=3)]


def layouts(mesh, shape, placements, dtype=torch.float32):
    """Every distinct spec that has one of the placements on each axis."""
    specs = {}
    for picks in itertools.product(placements, repeat=mesh.ndim):
        with contextlib.suppress(LayoutError):
            specs[Spec(mesh, shape, picks, dtype)] = None
    return list(specs)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sharded(whole, device_mesh, placements, seed=0):
    """Unlike `distribute_tensor`, this sends nothing, and gives each rank a real pending term."""
    mesh = mesh_of(device_mesh)
    spec = Spec(mesh, whole.shape, placements, whole.dtype, whole.stride())
    local = shard_of(whole, spec, mesh.coordinate, seed).to(mesh.device)
    return ShardedTensor.from_local(
        local, device_mesh, spec.placements, shape=whole.shape, stride=whole.stride()
    )


def assert_holds(tensor, whole, **tolerances):
    """This rank's shard is its part of `whole`. Only a pending reduction makes it communicate."""
    settled = [R if placement.is_partial() else placement for placement in tensor.placements]
    mesh = mesh_of(tensor.device_mesh)
    expected = shard_of(whole, Spec(mesh, whole.shape, settled, whole.dtype), mesh.coordinate)
    assert tensor.shape == whole.shape
    local = tensor.redistribute(placements=settled).to_local()
    torch.testing.assert_close(local.cpu(), expected, equal_nan=True, **tolerances)


def names(traffic):
    return [each.collective for each in traffic]
