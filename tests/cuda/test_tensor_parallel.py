"""Products in pieces and the fused loss, on CUDA's code paths with a device that lags."""

import pytest
import torch

import tshard
from tests.cuda.support import logged
from tests.models import VOCAB, llama
from tshard.parallel.tensor import trial


def stepper(mesh, **options):
    slow = tshard.Link(1e-9, 1e6)
    tshard.set_profile(mesh, tshard.CostProfile(slow, slow))
    heads = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 8}
    model = llama(**heads, intermediate_size=64).to("cuda", torch.bfloat16)
    tshard.shard_module(model, mesh, model.tp_plan, fused_loss=True, **options)
    ids = torch.zeros(2, 64, dtype=torch.long, device="cuda") % VOCAB
    mask = torch.ones(2, 1, 64, 64, dtype=torch.bool, device="cuda")

    def step():
        model(input_ids=ids, labels=ids, attention_mask=mask, use_cache=False).loss.backward()

    for _ in range(3):
        step()
    return step


@pytest.fixture(autouse=True)
def set_up(mesh, monkeypatch):
    monkeypatch.setattr(trial, "_is_close", lambda *_: True)  # The double has no values.
    yield
    tshard.set_profile(mesh, "h100-nvlink")


@pytest.mark.parametrize("options", [{}, {"sequence_parallel": True}, {"plain_blocks": False}])
def test_pieces_run_on_a_side_stream_and_a_step_can_be_captured(mesh, options):
    step = stepper(mesh, **options)
    with tshard.explain() as report:
        step()
    assert "4 pieces" in str(report) and "engine" not in " ".join(report.blocks)
    assert not logged(step, "sync", "copy pageable", "copy device->pageable")
    assert sum(line.endswith("side") for line in logged(step, "nccl ")) >= 2 * 2 * 4
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()
