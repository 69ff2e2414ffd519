"""One job of each technique under the collectives of unkind.py, and races that those must catch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tshard
from tests import models
from tests.oracle import assert_same, data, place, with_gradients
from tests.parallel.expert import test_moe
from tests.parallel.fsdp import own_batches
from tests.parallel.tensor import test_plain_blocks
from tests.unkind import MODES, unkind
from tshard import Partial, Shard, ShardedTensor

pytestmark = pytest.mark.distributed(3)
ONE_LAYER = {"num_hidden_layers": 1}


def ddp(mesh):
    own_batches.compare(mesh, own_batches.stack(), own_batches.square_loss, parts=2)


def fsdp(mesh):
    own_batches.compare(mesh, own_batches.stack(), own_batches.square_loss, fully_shard=0)


def joined_batch(mesh):
    """Wide enough that a bucket of gradients leaves during backward, from the second step on."""
    plain = nn.Sequential(*(nn.Linear(384, 384) for _ in range(3))).double()
    model, x = tshard.shard_module(copy.deepcopy(plain), mesh, {}), data(mesh, 5, 384)
    for _ in range(3):
        for side, batch in [(plain, x), (model, place(x, mesh, [Shard(0)]))]:
            side.zero_grad()
            side(batch).square().mean().backward()
        assert_same(*([p.grad * 1 for p in side.parameters()] for side in (model, plain)))


def tensor_parallel(mesh):
    models.compare(models.smollm, mesh, ["sp"], config=ONE_LAYER)


def products_in_pieces(mesh):
    """On plain shards with and without sequence parallel, and between the engine's ops."""
    heads = {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3}
    for options in ({}, {"sequence_parallel": True}, {"plain_blocks": False}):
        with test_plain_blocks.link(mesh):
            sides = test_plain_blocks.twins(
                mesh,
                lambda: models.llama(**heads, intermediate_size=12),
                fused_loss=True,
                **options,
            )
            test_plain_blocks.steps_alike(mesh, *sides, [12], rtol=1e-4, atol=1e-6)


def context_parallel(mesh):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=True)

    for heads in (1, 3):  # Keys and values are gathered in chunks, and then Ulysses.
        qkv = [data(mesh, 1, heads, 1000, 8, seed=seed) for seed in range(3)]
        sharded = [place(tensor, mesh, [Shard(2)]) for tensor in qkv]
        assert_same(with_gradients(attend)(*sharded), with_gradients(attend)(*qkv))


def expert_parallel(mesh):
    test_moe.compare(mesh, test_moe.qwen, test_moe.BY_EXPERT, [Shard(0)])


def spatial_parallel(mesh):
    image, weight = data(mesh, 1, 2, 32, 8), data(mesh, 2, 2, 3, 3)
    convolve = with_gradients(lambda x, w: F.conv2d(x, w, padding=1))
    assert_same(convolve(place(image, mesh, [Shard(2)]), weight), convolve(image, weight))


def source_changed_in_flight(mesh):
    x = place(data(mesh, 6, 4), mesh, [Shard(0)])
    whole = x.redistribute(mesh, [tshard.Replicate()], async_op=True)
    x.zero_()
    assert_same(whole, data(mesh, 6, 4))


def uneven_reduce_scatter(mesh):
    """Eager and compiled. With two rows, one rank gets none."""
    for shape, dim in [((7, 3), 0), ((3, 7), 1), ((2, 3), 0)]:

        def scatter(term, dim=dim):
            total = ShardedTensor.from_local(term, mesh, [Partial()])
            return total.redistribute(mesh, [Shard(dim)])

        torch.compiler.reset()
        terms = [data(mesh, *shape, seed=rank) for rank in range(mesh.size())]
        for run in (scatter, torch.compile(scatter, backend="aot_eager", fullgraph=True)):
            assert_same(run(terms[mesh.get_rank()]), sum(terms))


JOBS = [
    *(ddp, fsdp, joined_batch, tensor_parallel, context_parallel, expert_parallel),
    *(spatial_parallel, source_changed_in_flight, uneven_reduce_scatter, products_in_pieces),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("job", JOBS)
def test_a_job_gives_one_devices_answer(mesh, mode, job):
    with unkind(mode) as network:
        job(mesh)
    assert network.started


def start_sum(terms):
    return dist.all_reduce(terms, async_op=True)


def reads_before_waiting():
    work = start_sum(total := torch.ones(2))
    seen = total.clone()
    work.wait()
    assert seen.tolist() == [3, 3]


def reuses_its_input():
    arrived, sent = torch.empty(3), torch.ones(3)
    work = dist.all_to_all_single(arrived, sent, async_op=True)
    sent.zero_()
    work.wait()
    assert arrived.tolist() == [1, 1, 1]


def never_waits():
    start_sum(torch.ones(2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("race", [reads_before_waiting, reuses_its_input, never_waits])
def test_a_race_is_caught(mode, race):
    with pytest.raises(AssertionError), unkind(mode):
        race()


def test_groups_in_other_orders_are_caught():
    groups = [dist.group.WORLD, dist.new_group()]
    with pytest.raises(AssertionError, match="other orders"), unkind("early"):
        order = groups[:: 1 if dist.get_rank() else -1]
        for work in [dist.all_reduce(torch.ones(2), group=g, async_op=True) for g in order]:
            work.wait()


def test_padding_holds_no_nan(mesh, monkeypatch):
    """`TORCH_NCCL_NAN_CHECK=1` would report it."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    x = place(data(mesh, 7, 2), mesh, [Shard(0)])
    torch.use_deterministic_algorithms(True)  # New memory then holds NaN.
    try:
        with unkind("early") as network:
            pending = place(x.full_tensor(), mesh, [Shard(0)]).redistribute(
                mesh, [tshard.Replicate()], async_op=True
            )
            (gather,) = network.in_flight.values()
            assert not gather.input.isnan().any()
            pending.to_local()
    finally:
        torch.use_deterministic_algorithms(False)
