"""A rank's peak memory, work and bytes in a step of Llama-3-8B on 8 ranks, each beside its floor.

All is counted; see paper_gpu.py. A peak is what a step holds beyond the weights and their
gradients.
"""

import sys

import paper_gpu
import torch
from paper_gpu import RANKS, SCALE, peak_and_flops
from run import MISSED

import tshard

VOCABULARY = 128256


def stepper(model, samples, length, **more):
    ids = torch.zeros(samples, length // SCALE, dtype=torch.long)
    given = {"input_ids": ids} | ({} if "logits_to_keep" in more else {"labels": ids}) | more

    def step():
        output = model(**given)
        (output.loss if "labels" in given else output.logits.sum()).backward()

    return step


def loss(mesh, clock, samples, **options):
    """Against the same step with one token's logits."""
    found = []
    for is_fused in (True, False):
        model = paper_gpu.llama("8B", 32, VOCABULARY)
        plan = {} if "local_batch" in options else model.tp_plan
        tshard.shard_module(model, mesh, plan, src_data_rank=None, fused_loss=is_fused, **options)
        model.gradient_checkpointing_enable()
        more = {} if is_fused else {"logits_to_keep": 1}
        found.append(peak_and_flops(clock, stepper(model, samples, 8192, **more))[0])
    return {"peak": found[0] / found[1]}


def sequence(mesh, clock):
    """Against an eighth of one device's."""
    model = paper_gpu.llama("8B", 32)
    alone, _ = peak_and_flops(clock, stepper(model, 1, 8192))
    tshard.shard_module(model, mesh, model.tp_plan, src_data_rank=None, sequence_parallel=True)
    return {"peak": peak_and_flops(clock, stepper(model, 1, 8192))[0] * RANKS / alone}


def packed(mesh, clock):
    """Eight documents in 64k tokens, against one unmasked text."""
    model, sizes = paper_gpu.llama("8B", 8), [20, 3, 9, 1, 14, 6, 4, 7]
    pins = {"*.embed_tokens": tshard.Shard(1)}
    tshard.shard_module(model, mesh, {}, src_data_rank=None, outputs=pins)
    positions = torch.cat([torch.arange(size * 1024 // SCALE) for size in sizes])[None]
    floor = peak_and_flops(clock, stepper(model, 1, 65536))
    ours = peak_and_flops(clock, stepper(model, 1, 65536, position_ids=positions))
    return {"peak": ours[0] / floor[0], "work": ours[1] / floor[1]}


def prompt(mesh, clock):
    """The first rank's work with 16 tokens in front of 4,096, in fair shares."""
    layer, found = torch.nn.Linear(64, 3 * 64, bias=False), []
    whole = torch.zeros(1, 4096, 64)
    for image in (
        tshard.distribute_tensor(whole, mesh, [tshard.Shard(1)], src_data_rank=None),
        whole,
    ):
        before = clock.flops
        tokens = layer(torch.cat([torch.zeros(1, 16, 64), image], 1))
        qkv = tokens.unflatten(-1, (3, 8, 8)).permute(2, 0, 3, 1, 4)
        torch.nn.functional.scaled_dot_product_attention(*qkv)[:, :, 16:].sum().backward()
        found.append(clock.flops - before)
    return {"work": found[0] * RANKS / found[1]}


def float8(mesh, clock):
    """Against the same step in bf16."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    found = []
    for is_narrow in (True, False):
        model = paper_gpu.llama("8B", 4)
        if is_narrow:
            config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
            convert_to_float8_training(model.model.layers, config=config)
        tshard.shard_module(model, mesh, local_batch=0, fully_shard=0, src_data_rank=None)
        before = clock.sent
        stepper(model, 2, 512)()
        found.append(clock.sent - before)
    return {"bytes": found[0] / found[1]}


CASES = {
    "the fused loss, local batches": (
        lambda *machine: loss(*machine, 2, local_batch=0, fully_shard=0),
        {"peak": 1.25},
    ),
    "the fused loss, tensor parallel": (
        lambda *machine: loss(*machine, 8, sequence_parallel=True),
        {"peak": 1.25},
    ),
    "sequence parallel": (sequence, {"peak": 1.1}),
    "packed documents": (packed, {"peak": 1.15, "work": 0.65}),
    "a prompt in front": (prompt, {"work": 1.5}),
    "float8": (float8, {"bytes": 0.7}),
}


def main():
    print("| Case | Counted | Times the floor | Target |\n|---|---|---|---|")
    misses = False
    with paper_gpu.machine() as machine:
        for case, (measure, targets) in CASES.items():
            for name, ratio in measure(*machine).items():
                print(f"| {case} | {name} | {ratio:.2f} | {targets[name]} |", flush=True)
                misses |= ratio > targets[name]
    return MISSED if misses else 0


if __name__ == "__main__":
    sys.exit(main())
