"""What only a GPU can get wrong in a job: the order of streams, and its own attention kernels."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import tshard
from tests.oracle import assert_same, data, place, with_gradients
from tests.parallel.fsdp import own_batches
from tshard import Shard
from tshard.parallel.context import attention
from tshard.propagation.context import ContextParallelMethod, attention_strategies

pytestmark = [pytest.mark.distributed(2), pytest.mark.filterwarnings("ignore")]


def stall(*_):
    """Holds the stream for milliseconds, so that the host and the collectives run ahead of it."""
    torch.cuda._sleep(10**7)


def late(layer, x):
    stall()
    result = layer.plainly(x)
    result.register_hook(stall)
    return result


@pytest.mark.parametrize("split", [None, 0], ids=["replicated", "fully-sharded"])
def test_local_batches_when_the_compute_is_late(mesh, split):
    own_batches.compare(mesh, own_batches.stack(late), own_batches.square_loss, fully_shard=split)


@pytest.mark.parametrize("split", [None, 0], ids=["replicated", "fully-sharded"])
def test_a_joined_batch_when_the_compute_is_late(mesh, split):
    single = own_batches.stack(late).to("cuda", torch.float64)
    sharded, x = (
        tshard.shard_module(copy.deepcopy(single), mesh, {}, fully_shard=split),
        data(mesh, 5, 5),
    )
    for model, batch in [(single, x), (sharded, place(x, mesh, [Shard(0)]))]:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same([*sharded.parameters()], [*single.parameters()])


@pytest.mark.parametrize("back_end", ["FLASH", "EFFICIENT", "CUDNN"])
@pytest.mark.parametrize(
    "method", [ContextParallelMethod.CHUNKED_ALL_GATHER, ContextParallelMethod.ULYSSES]
)
@pytest.mark.parametrize(("length", "mask"), [(256, "causal"), (203, "none"), (203, "padded")])
def test_attention_by_position(mesh, monkeypatch, back_end, method, length, mask):
    def choose(*args):
        return next(
            d
            for d in attention_strategies(*args)
            if (d.method is ContextParallelMethod.ULYSSES)
            == (method is ContextParallelMethod.ULYSSES)
        )

    monkeypatch.setattr(attention, "choose_strategy", choose)
    options = {"is_causal": mask == "causal"}
    if mask == "padded":
        options["attn_mask"] = (torch.arange(length, device="cuda") < 70).view(1, 1, 1, -1)
    attend = with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, **options))
    qkv = [data(mesh, 2, 4, length, 64, seed=i, dtype=torch.bfloat16) for i in range(3)]
    expected = attend(*(tensor.double() for tensor in qkv))
    back_ends = [getattr(SDPBackend, f"{back_end}_ATTENTION"), SDPBackend.MATH]
    with sdpa_kernel(back_ends, set_priority=True):
        found = attend(*(place(tensor, mesh, [Shard(2)]) for tensor in qkv))
    assert_same(found, expected, atol=0.03, rtol=0.03, check_dtype=False)


def test_the_demo_at_full_size(mesh):
    """With random weights, since a GPU host need not reach the hub."""
    demo = runpy.run_path("examples/gpt2.py")
    with torch.device("cuda"):
        single = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    sharded = tshard.shard_module(copy.deepcopy(single), mesh, demo["PLAN"], src_data_rank=None)
    text = torch.arange(100, 1700, 100, device="cuda")[None]
    tokens = [torch.tensor(demo["generate"](model, text, 4)) for model in (sharded, single)]
    losses = [torch.tensor(demo["fine_tune"](model, text)[0]) for model in (sharded, single)]
    assert_same(*tokens)
    assert_same(*losses, atol=1e-3, rtol=1e-3)
