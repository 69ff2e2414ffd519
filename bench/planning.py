"""Whole-model plans: a lowered step against Megatron by hand, and planning Llama-3-70B.

`lowered` trains on 2 real ranks and compares time, bytes and peak memory with the predictions.
`70b` needs no ranks. Its step times are the cost model's, for H100s, and are not measurements.
"""

import argparse
import copy
import resource
import time
from functools import partial
from pathlib import Path

import llamas
import steps
import torch
import torch.nn.functional as F
import transformers
from end_to_end import Training
from megatron import Megatron

import tshard
from tshard import events

SIZES = {
    "small": llamas.SIZES["small"],
    "medium": llamas.Size(384, 1024, 4, 6, 2, 4096, batch=4, length=128),
    "135M": llamas.SIZES["135M"],
}


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, targets):
        return F.cross_entropy(self.model(ids).logits.flatten(0, 1), targets.flatten())


class Lowered:
    def __init__(self, model, plan):
        self.model = plan.lower(copy.deepcopy(model))

    def forward_backward(self, ids, targets):
        loss = self.model(ids, targets)
        loss.backward()
        return loss.detach()


def measure(size_name, seconds, mesh):
    steps.share_cores(mesh)
    size = SIZES[size_name]
    model, data = (
        WithLoss(llamas.build(size, mesh.device_type)),
        llamas.batch(size, mesh.device_type),
    )
    columns = {"*.[qkv]_proj.*": tshard.Shard(0), "*.up_proj.*": tshard.Shard(0)}
    completed = tshard.complete_plan(model, mesh, data, columns | {"*.lm_head.*": tshard.Shard(0)})
    plans = {
        "completed": completed,
        "searched, same memory": tshard.make_plan(model, mesh, data, None, completed.peak_memory),
        "searched, no budget": tshard.make_plan(model, mesh, data),
    }
    contestants = {name: Lowered(model, plan) for name, plan in plans.items()}
    contestants["by hand"] = Megatron(model.model, mesh)
    runs = {name: Training(contestant, *data) for name, contestant in contestants.items()}
    for _ in range(2):
        steps.require_agreement({name: run() for name, run in runs.items()}, "the loss")
    rows = {}
    for name, run in runs.items():
        kept = [*contestants[name].model.parameters(), *run.state()]
        with events.watch() as seen:
            peak = steps.observe(run, mesh)["peak_bytes"]
        peak += sum(steps.local(tensor.detach()).nbytes for tensor in kept)
        rows[name] = {"size": size_name, "by": name, "peak_bytes": peak}
        if name in plans:
            rows[name]["bytes"] = sum(each.nbytes for each in seen)
            rows[name]["predicted_bytes"] = plans[name].bytes_sent
            rows[name]["predicted_peak"] = plans[name].peak_memory
    # The optimizer is not part of a plan, so the race is over forward and backward.
    passes = {name: partial(forward_backward, each, data) for name, each in contestants.items()}
    times = steps.race(passes, mesh, seconds)
    return steps.machine(mesh), [row | times[name] for name, row in rows.items()]


def forward_backward(contestant, data):
    contestant.forward_backward(*data)
    contestant.model.zero_grad()


def lowered(args):
    rows, lines = [], []
    for size in args.sizes:
        where, found = tshard.simulate(partial(measure, size, args.seconds), 2, timeout=1800)[0]
        rows += found
        for row in found:
            line = [size, row["by"], f"{row['ms']:,.1f}", f"{row['ms'] / found[-1]['ms']:.2f}"]
            line.append(f"{row['peak_bytes'] / 2**20:,.1f}")
            if "bytes" in row:
                line.append(f"{row['predicted_peak'] / row['peak_bytes']:.2f}")
                line += [f"{row['bytes']:,}", f"{row['predicted_bytes']:,}"]
            lines.append(line + [""] * (8 - len(line)))
    header = ["Size", "Plan", "Median ms", "x by hand", "Peak MiB", "Predicted / measured"]
    print(steps.report(args.out, where, rows, [*header, "Bytes sent", "Predicted"], lines))


def large(args):
    start, cpu_start = time.perf_counter(), time.process_time()
    config = transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        ids = torch.empty(args.batch, args.sequence, dtype=torch.int64)
    inputs = {"input_ids": ids, "labels": ids}
    print(tshard.make_plan(model, (8, 8), inputs, None, 80 << 30, time_limit=args.time_limit))
    print(
        f"Planned in {time.perf_counter() - start:.0f} s, {time.process_time() - cpu_start:.0f} s "
        f"of CPU and {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("lowered"), commands.add_parser("70b")
    first.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "medium"])
    first.add_argument("--seconds", type=float, default=20, help="of timing per size")
    first.add_argument("--out", type=Path, default=Path("reports/planning"), help="a stem")
    first.set_defaults(run=lowered)
    second.add_argument("--batch", type=int, default=8)
    second.add_argument("--sequence", type=int, default=8192)
    second.add_argument("--time-limit", type=float, default=40)
    second.set_defaults(run=large)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
