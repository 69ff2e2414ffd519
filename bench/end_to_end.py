"""A Llama training step and token decoding on 2 ranks: tshard, DTensor and Megatron by hand.

All three run the same transformers model from the same weights, and must give the same losses and
tokens. A training step is forward, backward and AdamW. Decoding keeps extending one key/value
cache, so every token meets new shapes. Figures are one rank's, for one step or one token.
"""

import argparse
import copy
import itertools
import warnings
from functools import partial
from pathlib import Path

import llamas
import steps
import torch
from transformers import DynamicCache

import tshard

PROMPT = 16


class Training:
    def __init__(self, contestant, ids, targets):
        self.contestant, self.batch = contestant, (ids, targets)
        groups = {}  # DTensor's route leaves some parameters plain; foreach ops cannot mix them.
        for parameter in contestant.model.parameters():
            groups.setdefault(type(parameter), []).append(parameter)
        self.optimizer = torch.optim.AdamW([{"params": g} for g in groups.values()], lr=1e-4)

    def __call__(self):
        loss = self.contestant.forward_backward(*self.batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def state(self):
        return [tensor for state in self.optimizer.state.values() for tensor in state.values()]


class Decoding:
    def __init__(self, contestant, ids, targets):
        self.contestant, self.ids = contestant, ids[:1, :PROMPT]
        self.cache = DynamicCache(config=contestant.model.config)

    @torch.no_grad()
    def __call__(self):
        output = self.contestant.model(self.ids, past_key_values=self.cache, logits_to_keep=1)
        self.ids = self.contestant.greedy(output.logits)
        return self.ids

    def state(self):
        return [tensor for layer in self.cache.layers for tensor in (layer.keys, layer.values)]


TASKS = {"decoding": Decoding, "training": Training}


def measure(size_name, task, seconds, mesh):
    steps.share_cores(mesh)
    warnings.filterwarnings("ignore", "`past_key_values`")  # Its new name is not in all 5.x.
    size = llamas.SIZES[size_name]
    model, data = llamas.build(size, mesh.device_type), llamas.batch(size, mesh.device_type)
    contestants = {
        name: kind(copy.deepcopy(model), mesh) for name, kind in llamas.CONTESTANTS.items()
    }
    del model
    runs = {name: TASKS[task](contestant, *data) for name, contestant in contestants.items()}
    for _ in range(2):
        steps.require_agreement({name: run() for name, run in runs.items()}, task)
    observed = {}
    for name, run in runs.items():
        kept = [*contestants[name].model.parameters(), *run.state()]
        resident = sum(steps.local(tensor.detach()).nbytes for tensor in kept)
        del kept
        observed[name] = steps.observe(run, mesh)
        observed[name]["peak_bytes"] += resident
    return steps.machine(mesh), [
        {"size": size_name, "task": task, "by": name, **times, **observed[name]}
        for name, times in steps.race(runs, mesh, seconds).items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=llamas.SIZES, default=list(llamas.SIZES))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seconds", type=float, help="of timing per task (small: 8, 135M: 40)")
    parser.add_argument("--out", type=Path, default=Path("reports/end_to_end"), help="a stem")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="cuda, if there is any GPU")
    args = parser.parse_args()
    device, rows = args.device or ("cuda" if torch.cuda.device_count() else "cpu"), []
    for size, task in itertools.product(args.sizes, args.tasks):
        job = partial(measure, size, task, args.seconds or (8 if size == "small" else 40))
        where, found = tshard.simulate(job, 2, timeout=1800, device_type=device)[0]
        rows += found
        table = write(args.out, where, rows)
    print(table)


def write(stem, where, rows):
    by_hand = {(row["size"], row["task"]): row["ms"] for row in rows if row["by"] == "by hand"}
    header = ["Size", "Task", "", "Median ms", "x by hand", "Collectives", "KiB in", "Peak MiB"]
    lines = [
        [
            *(row["size"], row["task"], row["by"], f"{row['ms']:,.1f}"),
            f"{row['ms'] / by_hand[row['size'], row['task']]:.2f}",
            *(row["collectives"], f"{row['bytes'] / 2**10:,.1f}"),
            f"{row['peak_bytes'] / 2**20:,.1f}",
        ]
        for row in rows
    ]
    return steps.report(stem, where, rows, header, lines)


if __name__ == "__main__":
    main()
