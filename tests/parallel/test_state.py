"""A model's settings belong to the model: they survive new parameters, copies and pickles."""

import copy
import gc
import io
import logging
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tshard
from tests.models import VOCAB, llama, mixtral
from tests.oracle import assert_same, data, place
from tshard import Replicate, Shard

pytestmark = pytest.mark.distributed(2)


def pickled(model, weights):
    with tshard.pickle_shards():
        torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(model, weights):
    model.load_state_dict(weights, assign=True)
    return model


def copied(model, weights):
    return copy.deepcopy(model)


every_change = pytest.mark.parametrize("change", [pickled, assigned, copied])


def steady_collectives(run):
    for _ in range(3):
        run()
    with tshard.explain() as report:
        run()
    return [entry.kind for entry in report.collectives]


@every_change
def test_experts_stay_routed(mesh, change):
    plain = mixtral(num_hidden_layers=1).to(mesh.device_type)
    model, plan = copy.deepcopy(plain), {"*.experts.*": Shard(0)}
    tshard.shard_module(model, mesh, plan, local_batch=0, fully_shard=0)
    model = change(model, copy.deepcopy(plain.state_dict()))
    ids = (torch.arange(5, device=mesh.device_type)[None] + 7 * mesh.get_rank()) % VOCAB
    assert_same(model(ids).logits, plain(ids).logits)
    assert "all_to_all" in steady_collectives(lambda: model(ids))


@every_change
def test_reduce_dtype_stays(mesh, change):
    plain = nn.Linear(6, 4, bias=False).to(mesh.device_type, torch.bfloat16)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, {}, reduce_dtype=torch.float32)
    model = change(model, plain.state_dict())
    with tshard.explain() as report:
        model(place(data(mesh, 2, 6, dtype=torch.bfloat16), mesh, [Shard(0)])).sum().backward()
        model.weight.grad.full_tensor()
    assert report.collectives[-1].nbytes == 4 * 6 * torch.float32.itemsize


def test_a_copy_of_one_layer_is_no_copy_of_the_model(mesh):
    plain = llama().to(mesh.device_type)
    model = tshard.shard_module(copy.deepcopy(plain), mesh, {}, local_batch=0, fully_shard=0)
    memo = {}
    head = copy.deepcopy(model.lm_head, memo)
    assert id(model.model) not in memo
    hidden = torch.ones(2, plain.config.hidden_size, dtype=plain.dtype, device=mesh.device_type)
    assert_same(head(hidden), plain.lm_head(hidden))

    model.lm_head, ids = head, torch.arange(6, device=mesh.device_type)[None]
    for each in (plain, model):
        each(ids, labels=ids).loss.backward()
    assert_same(head.weight.grad, plain.lm_head.weight.grad)


@pytest.mark.parametrize("options", [{}, {"fully_shard": 0}], ids=["ddp", "fsdp"])
def test_a_steps_results_go_without_the_garbage_collector(mesh, options):
    model = tshard.shard_module(llama().to(mesh.device_type), mesh, {}, local_batch=0, **options)
    ids = torch.arange(6, device=mesh.device_type)[None]
    gc.disable()
    try:
        output = model(ids, labels=ids, use_cache=True)
        output.loss.backward()
        left = [weakref.ref(each) for each in (output.logits, output.past_key_values)]
        del output
        assert [reference() for reference in left] == [None, None]
        # An old graph would hold the weights' old shapes.
        model.zero_grad()
        model.resize_token_embeddings(VOCAB - 1)
        model(ids, labels=ids).loss.backward()
    finally:
        gc.enable()


def test_a_second_call_replaces_the_pins(mesh):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(mesh.device_type, torch.float64)
    tshard.shard_module(model, mesh, {"0.*": Shard(0)}, outputs={"0": Replicate()})
    tshard.shard_module(model, mesh, {"0.*": Shard(0)})
    assert steady_collectives(lambda: model(data(mesh, 2, 4))) == []


class LayerDrop(nn.ModuleList):
    def forward(self, x, step):
        for index in sorted(random.Random(step).sample(range(len(self)), 4)):
            x = self[index](x)
        return x


def test_the_store_does_not_grow_with_the_steps(mesh):
    model = LayerDrop(nn.Linear(4, 4) for _ in range(8)).to(mesh.device_type, torch.float64)
    tshard.shard_module(model, mesh, local_batch=0, fully_shard=0)
    counts = []
    for step in range(24):
        model(data(mesh, 2, 4), step).sum().backward()
        dist.barrier()
        counts.append(dist.distributed_c10d._get_default_store().num_keys())
        dist.barrier()
    assert counts[-1] <= max(counts[:4]) + 4


def test_the_logger_says_what_was_decided(mesh):
    said, logger, handler = [], logging.getLogger("tshard"), logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(mesh.device_type)
        tshard.shard_module(model, mesh, local_batch=0, fully_shard=0)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert ["FSDP over 2 blocks" in line for line in said] == [True] * (mesh.get_rank() == 0)
