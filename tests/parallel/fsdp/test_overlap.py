"""What travels when, and what stays in memory. Times are in bench/data_parallel.py."""

import weakref

import pytest
import torch
from torch import nn

import tshard
from tests.models import LENGTH, batches_for, kinds, llama, whole
from tests.parallel.fsdp.own_batches import samples, stack
from tshard import events


def sharded(mesh, is_local, run=None, **options):
    model = stack(run, depth=4).to(mesh.device_type, torch.float64)
    tshard.shard_module(model, mesh, {}, local_batch=0 if is_local else None, **options)
    x = samples(model, 1, 0)
    return model, x if is_local else tshard.shard_batch(x, mesh)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("reshards", [False, True])
def test_a_block_is_gathered_one_ahead_and_summed_once(mesh, is_local, reshards):
    log = []

    def run(layer, x):
        log.append("f")
        result = layer.plainly(x)
        result.register_hook(lambda _: log.append("b"))
        return result

    model, x = sharded(mesh, is_local, run, fully_shard=0, reshard_after_forward=reshards)
    model(x).sum().backward()
    model.zero_grad()
    log.clear()
    letters = {"gathering a block's parameters": "G", "summing a block's gradients": "R"}
    events.observers.append(lambda sent: log.append(letters.get(sent.cause, "")))
    try:
        model(x).sum().backward()
    finally:
        events.observers.pop()
    assert "".join(log) == "GGGfGfGff" + ("GGbRGbRGbRbRR" if reshards else "bRbRbRbRR")


@pytest.mark.distributed(2)
@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_gathered_weights_are_freed_after_forward(mesh, is_local, compiles):
    model, x = sharded(mesh, is_local, fully_shard=0)
    memory = []

    @torch.compiler.disable
    def note(layer, args):
        weight = layer.first.weight
        shard = weight.to_local() if isinstance(weight, tshard.ShardedTensor) else weight
        assert shard.shape == weight.shape
        memory.append(weakref.ref(shard.untyped_storage()))

    torch.compiler.reset()
    for layer in model[1]:
        layer.register_forward_pre_hook(note)
        if compiles:
            layer.compile(backend="aot_eager")
    loss = model(x).sum()
    assert [reference() for reference in memory] == [None] * 4
    loss.backward()


@pytest.mark.distributed(2)
@pytest.mark.parametrize("is_local", [False, True])
def test_no_sync_sends_no_gradient(mesh, is_local):
    model, x = sharded(mesh, is_local, fully_shard=0)
    model(x).sum().backward()
    once = [whole(p.grad) for p in model.parameters()]
    model.zero_grad()
    with events.watch() as seen, tshard.no_sync(model):
        for _ in range(2):
            model(x).sum().backward()
    assert set(kinds([each for each in seen if "a scalar" not in str(each.cause)])) == {
        "all_gather"
    }
    torch.testing.assert_close([whole(p.grad) / 2 for p in model.parameters()], once)


@pytest.mark.distributed(2)
def test_joined_gradients_leave_during_the_pass_after_which_they_were_read(mesh):
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))).to(mesh.device_type)
    tshard.shard_module(model, mesh, {})
    x = tshard.shard_batch(torch.randn(2, 600, device=mesh.device_type), mesh)

    def step(passes):
        counts = []
        for _ in range(passes):
            loss = model(x).sum()
            with events.watch() as seen:
                loss.backward()
            counts.append(len(seen))
        gradients = [whole(p.grad.abs()) / passes for p in model.parameters()]
        model.zero_grad()
        return counts, gradients

    counts, expected = step(2)
    assert counts == [0, 0]
    for passes, sent in [(2, [0, 3]), (3, [0, 3, 0]), (3, [0, 0, 3]), (1, [0]), (1, [3])]:
        counts, gradients = step(passes)
        assert counts == sent
        torch.testing.assert_close(gradients, expected)


@pytest.mark.distributed(3)
@pytest.mark.parametrize("split", [None, 0])
def test_reduce_dtype_with_a_joined_batch(mesh, split):
    """In bf16 the 1 would be lost."""
    model = nn.Linear(6, 3, bias=False).to(mesh.device_type, torch.bfloat16)
    tshard.shard_module(model, mesh, {}, fully_shard=split, reduce_dtype=torch.float32)
    own = torch.full((1, 6), [4096, 1, -4096][mesh.get_rank()], dtype=torch.bfloat16)
    for _ in range(2):
        model(tshard.shard_batch(own, mesh)).sum().backward()
        assert whole(model.weight.grad.abs()).tolist() == [[1] * 6] * 3
        model.zero_grad()


@pytest.mark.distributed(3)
def test_a_padded_mask_is_split_by_sample(mesh):
    model, masks = tshard.shard_module(llama().to(mesh.device_type), mesh, {}), []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(**tshard.shard_batch(next(batches_for(llama, size=2)), mesh))
    assert masks[0].to_local().untyped_storage().nbytes() == 2 * LENGTH * LENGTH
