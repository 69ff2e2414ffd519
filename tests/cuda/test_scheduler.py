"""Streams, launches and host waits of data parallel and fully sharded steps."""

import weakref

import pytest
import torch

import tshard
from tests.cuda.support import BF16, llama, logged, tokens
from tshard.comm.collectives import Channel
from tshard.kernels import backend


def stepper(mesh, is_local=True, **options):
    model, ids = llama(torch.float32, layers=3), tokens(16)
    tshard.shard_module(model, mesh, {}, local_batch=0 if is_local else None, **options)
    ids = ids if is_local else tshard.shard_batch(ids, mesh, run_check=False)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(input_ids=ids, labels=ids, attention_mask=None, use_cache=True).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    return model, optimizer, step


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("split", [None, 0])
def test_a_steady_step_never_waits_on_the_host(mesh, is_local, split):
    *_, step = stepper(mesh, is_local, fully_shard=split)
    assert not logged(step, "sync", "copy pageable", "copy device->pageable")
    large = [line for line in logged(step, "nccl ") if int(line.split()[2]) > 10**5]
    assert large and all(line.endswith("side") for line in large)


def test_a_block_is_cast_and_packed_by_one_launch(mesh):
    *_, step = stepper(mesh, fully_shard=0, param_dtype=BF16, reduce_dtype=torch.float32)
    with backend.record() as launches:
        names = [line.split()[1] for line in logged(step, "nccl ")]
    gathers, scatters = 1 + 2 * 3, 1 + 3
    assert (names.count("all_gather"), names.count("reduce_scatter")) == (gathers + 1, scatters)
    assert len(launches) <= 2 * (gathers + scatters) and {each.backend for each in launches} == {
        "triton"
    }


def test_buffers_outlive_their_collectives(mesh, monkeypatch):
    *_, step = stepper(mesh, fully_shard=0)
    usual, unawaited = Channel._run, []

    class Watched:
        def __init__(self, work, *buffers):
            self.work, self.buffers = work, [weakref.ref(b.untyped_storage()) for b in buffers]
            unawaited.append(self)

        def wait(self):
            assert all(buffer() is not None for buffer in self.buffers)
            self.work.wait()
            unawaited.remove(self)

    def run(channel, start, received, sent, *args):
        work = usual(channel, start, received, sent, *args)
        return Watched(work, received, sent) if channel.overlaps else work

    monkeypatch.setattr(Channel, "_run", run)
    step()
    assert not unawaited


@pytest.mark.parametrize("is_local", [False, True])
def test_offload_keeps_all_state_on_the_host(mesh, is_local):
    model, optimizer, step = stepper(mesh, is_local, fully_shard=0, offload=True)
    assert not logged(step, "sync stream", "copy pageable", "copy device->pageable")
    ids = tokens(16) if is_local else tshard.shard_batch(tokens(16), mesh, run_check=False)
    model(input_ids=ids, labels=ids).loss.backward()
    for parameter in model.parameters():
        assert parameter.to_local().is_pinned() and parameter.grad.is_cpu
        assert optimizer.state[parameter]["exp_avg"].to_local().is_cpu
