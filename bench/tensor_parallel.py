"""How much of tensor parallel's communication hides behind its products, on a modelled link.

A step of Llama-3-70B's layers on 8,192 tokens; see paper_gpu.py. The peer is Megatron, whose
all-reduces all block. What is hidden is the share of their time that tshard does not wait.
"""

import sys

import paper_gpu
import torch
from paper_gpu import LINK, RANKS, SCALE
from run import MISSED

import tshard

LAYERS, SPEED = 12, 1.15
# The options, Megatron's all-reduces for a layer's backward, and the least to hide in each pass.
WAYS = {
    "tensor parallel": ({}, 2, (0.40, 0.80)),
    "the same, between the engine's ops": ({"plain_blocks": False}, 2, (0.40, 0.80)),
    "sequence parallel": ({"sequence_parallel": True}, 2, (0.40, 0.65)),
    "sequence parallel, checkpointed": ({"sequence_parallel": True}, 3.5, (0.40, 0.50)),
}


def passes(mesh, clock, way, pieces):
    """For forward and backward: their time, and how much of it they wait."""
    model, ids = paper_gpu.llama("70B", LAYERS), torch.zeros(2, 4096 // SCALE, dtype=torch.long)
    link = LINK if pieces else tshard.Link(1.0, LINK.bandwidth)  # No piece is worth that latency.
    tshard.set_profile(mesh, tshard.CostProfile(link, link))
    plan = {pattern: style for pattern, style in model.tp_plan.items() if "layers" in pattern}
    tshard.shard_module(model, mesh, plan, src_data_rank=None, **WAYS[way][0] if pieces else {})
    if "checkpointed" in way:
        model.gradient_checkpointing_enable()
    for _ in range(2):
        marks = [(clock.now, clock.waited)]
        loss = model(input_ids=ids, labels=ids).loss
        marks.append((clock.now, clock.waited))
        loss.backward()
        marks.append((clock.now, clock.waited))
    return torch.tensor(marks, dtype=torch.float64).diff(dim=0).T


def main():
    each = LINK.seconds(2 * (RANKS - 1) / RANKS * 8192 * 8192 * 2 / SCALE**2)
    print("| Way | Hidden in forward | In backward | Speed, against blocking Megatron |")
    print("|---" * 4 + "|")
    misses = False
    with paper_gpu.machine() as (mesh, clock):
        for way, (_, in_backward, least) in WAYS.items():
            ours, _ = passes(mesh, clock, way, pieces=True)
            time, waited = passes(mesh, clock, way, pieces=False)
            compute, blocking = time - waited, LAYERS * each * torch.tensor([2, in_backward])
            hidden, speed = 1 - (ours - compute) / blocking, (compute + blocking).sum() / ours.sum()
            print(f"| {way} | {hidden[0]:.0%} | {hidden[1]:.0%} | {speed:.2f}x |", flush=True)
            misses |= bool((hidden < torch.tensor(least)).any() or speed < SPEED)
    return MISSED if misses else 0


if __name__ == "__main__":
    sys.exit(main())
