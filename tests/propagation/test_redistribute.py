"""Tensors move between all pairs of layouts on real ranks, and exactly as planned."""

import itertools
import math
import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.propagation.support import (
    PARTIALS,
    S0,
    S1,
    P,
    R,
    assert_holds,
    layouts,
    names,
    randn,
    sharded,
)
from tshard import Partial, Shard, ShardedTensor, events
from tshard.comm.mesh import mesh_of
from tshard.kernels import backend
from tshard.propagation import Link, plan_transfer, transfer_cost

TRITON = {"TRITON_INTERPRET": "1", "TSHARD_KERNELS": "triton"}
CUTS = [R, S0, S1, Shard(0, groups=2), Shard(0, unit=2)]
SHAPES = [(12, 6), (10, 5), (4, 1), (2, 7, 3), (6, 0)]  # Even, uneven, with empty shards, empty.
FLOATS = [torch.float32, torch.bfloat16, torch.float16]  # What the Triton kernels take.
DTYPES = [*FLOATS, torch.float64, torch.complex64, torch.bool, torch.int16, torch.int64]
CASTS = {torch.float32: torch.bfloat16, torch.bfloat16: torch.float32, torch.int16: torch.int64}


class Wiretap(TorchDispatchMode):
    """Counts the bytes for other ranks in the buffers that reach torch's own collectives."""

    def __init__(self):
        super().__init__()
        self.sent, self.calls, self.largest = 0, [], 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Which spares each rank importing it.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            name = op.__name__.partition(".")[0].strip("_")
            buffers = args[0] if name == "allreduce" else args[:2]
            group = dist.ProcessGroup.unbox(args[len(buffers)])
            ranks, given = group.size(), buffers[-1]
            if name == "alltoall_base":
                self.sent += (sum(args[4]) - args[4][group.rank()]) * given.itemsize
            elif name == "allreduce":  # As a ring.
                self.sent += 2 * given.nbytes * (ranks - 1) // ranks
            else:
                shares = {"allgather_base": 1, "reduce_scatter_base": ranks}[name]
                self.sent += given.nbytes // shares * (ranks - 1)
            self.calls.append(name)
            self.largest = max(self.largest, *(buffer.nbytes for buffer in buffers))
        return op(*args, **(kwargs or {}))


def values(shape, dtype, rng):
    """Small integers, whose terms add up exactly in any order and in any dtype."""
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    numbers = torch.randint(-3, 4, (2, *shape), generator=generator)
    if dtype.is_complex:
        return torch.complex(*numbers.float())
    return numbers[0] > 0 if dtype == torch.bool else numbers[0].to(dtype)


def with_gaps(tensor):
    """The same tensor, as every second element of a wider one."""
    wide = torch.stack([tensor.to_local()] * 2, -1)
    shape = (*tensor.shape, 2)
    return ShardedTensor.from_local(wide, tensor.device_mesh, tensor.placements, shape=shape)[
        ..., 1
    ]


def check_move(mesh, shape, dtype, old, new, rng):
    whole = values(shape, dtype, rng)
    form = rng.choice(["dense", "transposed", "with gaps"])
    if form == "transposed":
        whole = whole.transpose(0, -1).contiguous().transpose(0, -1)
    tensor = sharded(whole, mesh, old)
    tensor = with_gaps(tensor) if form == "with gaps" and whole.numel() else tensor
    before, is_async = tensor.to_local().clone(), rng.random() < 0.3
    cast = CASTS.get(dtype) if rng.random() < 0.4 else None
    case = f"{form} {dtype}{list(shape)}, {old} -> {new}, cast to {cast}, async {is_async}"

    with Wiretap() as wire, backend.record() as launches:
        moved = tensor.redistribute(mesh, new, forward_dtype=cast, async_op=is_async)
        moved.to_local()
    try:
        assert (moved.placements, tensor.placements) == (new, old)
        assert torch.equal(tensor.to_local(), before)
        # Roots and thirds are rounded, to the narrower of the two dtypes.
        is_rounded = any(p.is_partial("norm") or p.is_partial("avg") for p in old)
        rtol = 4 * max(torch.finfo(d).eps for d in (dtype, cast or dtype)) if is_rounded else 0
        assert_holds(moved, whole.to(cast or dtype), rtol=rtol, atol=0)
        source, target = tensor._value.spec, moved._value.spec
        if transfer_cost(source, target) < math.inf:  # Else a shard became a term, in two moves.
            plan = plan_transfer(source, target)
            assert wire.sent == plan.bytes_sent(mesh_of(mesh).coordinate)
            assert len(wire.calls) == sum(bool(step.axes) for step in plan.steps)
        assert len(launches) <= max(2 * len(wire.calls), 1)
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from error
    return launches


def sweep(mesh, dtypes, count=None, rounds=1):
    """Each pair of layouts, or `count` of them, with a random shape and dtype that suit both."""
    rng, topology, backends = random.Random(0), mesh_of(mesh), Counter()
    fitting = {
        (shape, dtype): {s.placements for s in layouts(topology, shape, CUTS + PARTIALS, dtype)}
        for shape in SHAPES
        for dtype in dtypes
    }
    every = sorted(set().union(*fitting.values()), key=str)
    pairs = list(itertools.product(every, repeat=2)) * rounds
    for old, new in rng.sample(pairs, min(count or len(pairs), len(pairs))):
        if suited := [key for key, fits in fitting.items() if old in fits and new in fits]:
            launches = check_move(mesh, *rng.choice(suited), old, new, rng)
            backends.update(launch.backend for launch in launches if launch.name != "clone")
    return backends


@pytest.mark.distributed(2, 3, (2, 2))
def test_moves_between_layouts(mesh):
    assert sweep(mesh, DTYPES, count=300, rounds=2).total() > 100


@pytest.mark.distributed(3, (2, 2), env=TRITON)
@pytest.mark.parametrize("count", [30, pytest.param(144, marks=pytest.mark.slow)])
def test_moves_between_layouts_on_triton(mesh, count):
    assert set(sweep(mesh, FLOATS, count=count)) == {"triton"}


@pytest.mark.slow
@pytest.mark.distributed(3, (2, 2), timeout=1800)
@pytest.mark.distributed(3, (2, 2), timeout=1800, env=TRITON)
def test_moves_between_every_pair_of_layouts(mesh):
    dtypes = FLOATS if backend.interpreting() else DTYPES
    # Two axes have 10,000 pairs, which take the interpreter nearly the whole time-out.
    count = 2500 if backend.interpreting() and mesh.ndim > 1 else None
    assert sweep(mesh, dtypes, count, rounds=5 if mesh.ndim == 1 else 1).total() > 500


@pytest.mark.distributed((2, 2))
def test_plans_of_several_steps_send_what_they_say(mesh, monkeypatch):
    """Between hosts, with next to no latency, even small tensors go in stages."""
    topology, rng = mesh_of(mesh), random.Random(0)
    monkeypatch.setitem(vars(topology), "links", (Link(1e-12, 1e6), Link(1e-12, 1e8)))
    monkeypatch.setattr(topology, "_joint_links", {})
    shape = (14, 9)  # Plans are cached, so no other test may use this shape.
    specs = layouts(topology, shape, [*CUTS[:4], P, Partial("max")])
    staged = [
        (source.placements, target.placements)
        for source, target in itertools.product(specs, repeat=2)
        if transfer_cost(source, target) < math.inf
        and sum(bool(step.axes) for step in plan_transfer(source, target).steps) > 1
    ]
    for old, new in rng.sample(staged, 40):
        check_move(mesh, shape, torch.float32, old, new, rng)


@pytest.mark.distributed(2, 3)
@pytest.mark.distributed(2, env=TRITON)
def test_a_move_launches_only_the_copies_that_it_needs(mesh):
    whole = randn(6, 12)
    needs = {
        (S0, S0): [],
        (S0, R): [],
        (S1, R): ["copy"],
        (S0, S1): ["copy"],
        (S1, S0): ["copy"],
        (P, R): ["clone"],  # The source must stay as it is.
        (R, S1): ["copy"],
    }
    if mesh.device_type == "cpu":
        needs |= {(P, S0): ["reduce"], (P, S1): ["copy", "reduce"]}
    for (old, new), expected in needs.items():
        tensor = sharded(whole, mesh, [old])
        with backend.record() as launches:
            tensor.redistribute(mesh, [new])
        assert [launch.name for launch in launches] == expected, (old, new)


@pytest.mark.distributed(3, (2, 2))
def test_shard_to_shard_is_an_all_to_all_that_never_holds_the_whole(mesh):
    whole = randn(12, 12)
    if mesh.ndim == 1:
        moves = [([S0], [S1]), ([S1], [S0]), ([S0], [Shard(0, groups=2)])]
    else:
        moves = [
            ([S0, S0], [S1, S1]),
            ([S0, S1], [S1, S0]),
            ([S0, R], [R, S1]),
            ([R, S0], [S0, S0]),
        ]
    for old, new in moves:
        tensor = sharded(whole, mesh, old)
        with Wiretap() as wire:
            moved = tensor.redistribute(mesh, new)
        assert_holds(moved, whole)
        assert wire.largest < whole.nbytes
        assert wire.sent <= tensor.to_local().nbytes
        assert wire.calls == ["alltoall_base"] or old == [S0, R]


def check_sums_in_rank_order(mesh):
    terms = [randn(7, 50, seed=rank) * 10.0**rank for rank in range(mesh.size())]
    own = terms[mesh.get_rank()].to(mesh.device_type)
    tensor = ShardedTensor.from_local(own, mesh, [P] * mesh.ndim)
    assert not torch.equal(sum(terms), sum(reversed(terms)))
    for placement in (R, S0, S1):
        with events.watch() as seen:
            moved = tensor.redistribute(mesh, [placement] * mesh.ndim)
        assert_holds(moved, sum(terms), rtol=0, atol=0)
        assert "all_reduce" not in names(seen)


@pytest.mark.distributed(3, (2, 2))
def test_torchs_deterministic_flag_sums_in_rank_order(mesh):
    torch.use_deterministic_algorithms(True)
    try:
        check_sums_in_rank_order(mesh)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.distributed(3, env={"TSHARD_DETERMINISTIC": "1"})
def test_the_deterministic_variable_sums_in_rank_order(mesh):
    check_sums_in_rank_order(mesh)
