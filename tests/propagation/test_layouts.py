"""Which elements a layout gives each rank, and which two shards have in common."""

import itertools
import random

import pytest
import torch

from tests.propagation.support import S0, S1, P, R, layouts
from tshard import Partial, Shard
from tshard.propagation import LayoutError, Spec, Topology
from tshard.propagation.regions import overlap
from tshard.tools.shards import region_of


def held(spec, here):
    return region_of(torch.arange(spec.numel).view(spec.shape), spec, here)


def everyone(mesh):
    return list(itertools.product(*map(range, mesh.shape)))


def chunked(tensor, count, index, dim):
    chunks = tensor.chunk(count, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2), (3, 2), (2, 1, 3)])
def test_a_shard_is_a_chunk_of_each_group_counted_in_units(shape):
    mesh = Topology(shape)
    for groups, count, unit in itertools.product((1, 2, 3), range(13), (1, 2, 4)):
        size = groups * count * unit
        spec = Spec(mesh, [size], [Shard(0, groups, unit)] * mesh.ndim)
        for here in everyone(mesh):
            expected = torch.arange(size).view(groups, count, unit)
            for ranks, index in zip(shape, here, strict=True):
                expected = chunked(expected, ranks, index, 1)
            assert held(spec, here).tolist() == expected.flatten().tolist(), (spec, here)
            assert spec.local_shape(here) == (expected.numel(),)
            assert spec.local_shape(here) <= spec.largest_shard


def test_equal_layouts_are_one_object():
    mesh = Topology(2)
    assert Spec(mesh, (8, 4), [Shard(-2, unit=2)]) is Spec(mesh, (8, 4), [S0])
    assert Spec(mesh, (6, 4), [Shard(0, unit=2)]) is not Spec(mesh, (6, 4), [S0])


def test_norm_partials_are_equal_only_for_the_same_p():
    assert Partial("norm") == Partial("norm", p=2) == Partial("norm", p=2.0)
    assert len({Partial("norm", p=p) for p in (1, 2, 2.0, 3)} | {P}) == 4


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ([S0], "one per mesh axis"),
        ([Shard(2), R], "out of range"),
        ([Shard(0, groups=4), R], "needs a size that 4 divides"),
        ([P, Partial("max")], "mixes reductions"),
    ],
)
def test_a_bad_layout_is_explained(placements, message):
    with pytest.raises(LayoutError, match=message):
        Spec(Topology((2, 2)), (6, 4), placements)


@pytest.mark.parametrize("shape", [(3,), (2, 2), (2, 3)])
def test_overlaps_are_exactly_the_common_elements(shape):
    mesh, rng = Topology(shape), random.Random(0)
    cuts = [R, S0, S1, Shard(0, groups=2), Shard(0, groups=3), Shard(0, unit=4), Shard(0, 6, 2)]
    specs = layouts(mesh, (24, 5), cuts)
    for _ in range(150):
        source, target = rng.choices(specs, k=2)
        sender, receiver = rng.choices(everyone(mesh), k=2)
        offered, wanted = held(source, sender), held(target, receiver)
        moved = []
        for block in overlap(source, sender, target, receiver):
            read, written = offered, wanted
            for dim, piece in enumerate(block):
                runs, within = torch.arange(piece.repeats)[:, None], torch.arange(piece.length)
                at = (piece.source_start + runs * piece.source_step + within).flatten()
                to = (piece.target_start + runs * piece.target_step + within).flatten()
                read, written = read.index_select(dim, at), written.index_select(dim, to)
            assert torch.equal(read, written)
            moved += read.flatten().tolist()
        assert sorted(moved) == sorted({*offered.flatten().tolist()} & {*wanted.flatten().tolist()})
